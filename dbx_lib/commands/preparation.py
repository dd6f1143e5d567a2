"""Opens and checks an experiment's data and model on the driver, before anything is launched."""

from dataclasses import dataclass, replace
from typing import Any

from dbx_lib.data.split import Split, survey
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment
from dbx_lib.models.builders import find_builder
from dbx_lib.models.settings import Custom, PSPNet


@dataclass(frozen=True, kw_only=True)
class Data:
    train: Split
    validation: Split | None
    fingerprints: dict[str, Any]


def open_split(
    experiment: Experiment,
    key: str,
    *,
    stored_names: tuple[str, ...] | None = None,
    num_classes: int | None = None,
) -> Split:
    """`key` is `train_data` or another split. The other two come from the training data."""
    settings = getattr(experiment, key)
    try:
        source = settings.open(stored_names)
        if (num_classes := num_classes or experiment.task.num_classes) is None:
            stored = range(len(source.class_names or ()))
            labels = [settings.label_map.get(n, n + settings.label_offset) for n in stored]
            num_classes = max(2, max(labels, default=0) + 1)
        return survey(
            source,
            settings,
            num_classes=num_classes,
            ignore_label=experiment.task.ignore_label,
            training=key == "train_data",
        )
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def open_data(experiment: Experiment) -> Data:
    train, validation = open_split(experiment, "train_data"), None
    fingerprints = {"train_data": train.fingerprint}
    if experiment.validation_data:
        validation = open_split(
            experiment,
            "validation_data",
            stored_names=train.source.class_names,
            num_classes=train.coding.num_classes,
        )
        fingerprints["validation_data"] = validation.fingerprint
    elif experiment.validation_fraction:
        train, validation = train.divide(experiment.validation_fraction)
    if len(train) < experiment.global_batch_size:
        held = " after validation_fraction" if experiment.validation_fraction else ""
        raise InputError(
            f"train_data has {len(train)} examples{held}, fewer than the global_batch_size of "
            f"{experiment.global_batch_size}. Lower global_batch_size, or add examples."
        )
    return Data(train=train, validation=validation, fingerprints=fingerprints)


def with_builder_loaded(experiment: Experiment) -> Experiment:
    """The builder as a function, which travels to ranks that lack its file."""
    if not isinstance(model := experiment.model, Custom):
        return experiment
    return replace(experiment, model=replace(model, builder=find_builder(model.builder)))


def check_worker_count(experiment: Experiment, workers: int) -> None:
    batch, model = experiment.global_batch_size, experiment.model
    if workers > batch:
        raise InputError(
            f"{workers} workers cannot share a global_batch_size of {batch}. "
            f"Use at most {batch} workers, or a larger batch."
        )
    normalised_together = batch if model.sync_batch_norm else batch // workers
    if isinstance(model, PSPNet) and 1 in model.bins and normalised_together < 2:
        fix = "Set model.sync_batch_norm: true, or raise" if batch > 1 else "Raise"
        raise InputError(
            f"With a global_batch_size of {batch} on {workers} worker(s), a worker has a single "
            "image. PSPNet's 1x1 pyramid branch then gives batch norm one value per channel, and "
            f"learns nothing. {fix} global_batch_size to {2 * workers}."
        )
