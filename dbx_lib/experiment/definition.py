"""The Experiment, and the ways to get one: a YAML file, a dict, or the dataclass itself."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from dbx_lib import storage
from dbx_lib.config import document
from dbx_lib.config.schema import (
    Count,
    Fraction,
    Must,
    ProperShare,
    Settings,
    convert,
    suggest,
    to_plain,
)
from dbx_lib.data.augment import Augmentation
from dbx_lib.data.loading.settings import LoaderSettings
from dbx_lib.data.sources import AnySource
from dbx_lib.errors import InputError
from dbx_lib.experiment.class_weights import ClassWeights
from dbx_lib.experiment.optimization import (
    AnyOptimizer,
    EarlyStopping,
    MovingAverage,
    ReduceOnPlateau,
)
from dbx_lib.experiment.recipes import find_recipe
from dbx_lib.models.settings import AnyModel, Custom, PSPNet
from dbx_lib.redaction import redact_setting
from dbx_lib.runs.settings import CheckpointSettings, MlflowSettings, ReportSettings
from dbx_lib.tasks import Task

SPLIT_KEYS = ("train_data", "validation_data", "test_data")

Seed = Annotated[int, Must("between 0 and 4294967295", lambda value: 0 <= value < 2**32)]


def check_source_fits(source: AnySource, key: str, task: Task) -> None:
    if source.has_masks not in (None, task.has_masks):
        raise InputError(
            f"{key} is of type {source.type}, which has no labels for {task.type}. "
            "Use mask_folder for segmentation and image_folder for classification."
        )


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(Settings):
    every_epochs: Count = 1
    global_batch_size: Count | None = None  # by default, that of one training pass


@dataclass(frozen=True, kw_only=True)
class Experiment(Settings):
    """What to train, on what, and how. Each part may be given as a dict of its YAML keys."""

    name: str = "dbx-lib"
    task: Task
    model: AnyModel
    image_size: Count | tuple[Count, Count]
    train_data: AnySource
    validation_data: AnySource | None = None
    validation_fraction: ProperShare | None = None
    test_data: AnySource | None = None
    augment: tuple[Augmentation, ...] = ()
    loader: LoaderSettings = field(default_factory=LoaderSettings)
    optimizer: AnyOptimizer
    global_batch_size: Count
    epochs: Count
    steps_per_epoch: Count | None = None
    label_smoothing: Fraction = 0.0
    class_weights: ClassWeights | None = None
    ema: MovingAverage | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    accumulation_steps: Count = 1
    steps_per_call: Count = 1
    compress_gradients: bool = False
    xla: bool = False
    eager: bool = False
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    seed: Seed = 0
    deterministic: bool = False
    monitor: str = "val_loss"
    early_stopping: EarlyStopping | None = None
    reduce_on_plateau: ReduceOnPlateau | None = None
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    reports: ReportSettings = field(default_factory=ReportSettings)
    mlflow: MlflowSettings = field(default_factory=MlflowSettings)

    @property
    def height_width(self) -> tuple[int, int]:
        size = self.image_size
        return (size, size) if isinstance(size, int) else size

    def check(self) -> None:
        object.__setattr__(self, "image_size", self.height_width)
        for key in SPLIT_KEYS:
            if source := getattr(self, key):
                check_source_fits(source, key, self.task)
        is_segmenter = isinstance(self.model, PSPNet)
        if not isinstance(self.model, Custom) and is_segmenter != self.task.has_masks:
            raise InputError(
                f"The model {self.model.name} is not for {self.task.type}. "
                "Use pspnet for segmentation and another model for classification."
            )
        if self.validation_data and self.validation_fraction:
            raise InputError("Give validation_data or validation_fraction, and set the other null.")
        metrics = [f"val_{name}" for name in ("loss", *self.task.metric_names())]
        if self.monitor not in metrics:
            raise InputError(
                f"monitor cannot be '{self.monitor}'. {suggest(self.monitor, metrics)}"
            )
        for key in ("early_stopping", "reduce_on_plateau"):
            if getattr(self, key) and not (self.validation_data or self.validation_fraction):
                raise InputError(f"{key} needs validation_data or validation_fraction. Add one.")
        if self.xla and self.eager:
            raise InputError("xla compiles the step and eager does not. Set one of them false.")
        if self.class_weights == "balanced" and self.task.has_masks:
            raise InputError(
                "class_weights cannot be balanced for masks, whose pixels are not indexed. List "
                "the weights; `dbx-lib check` gives each class's share."
            )
        if isinstance(self.model, Custom) and self.optimizer.backbone_rate_factor != 1:
            raise InputError(
                "optimizer.backbone_rate_factor needs a built-in model, whose backbone is known. "
                "Remove it."
            )


ExperimentLike = Experiment | Mapping[str, Any] | str | os.PathLike[str]


def load_experiment(experiment: ExperimentLike, overrides: Sequence[str] = ()) -> Experiment:
    base = None
    if recipe := find_recipe(experiment):
        plain = document.read_document(recipe)
    elif isinstance(experiment, str | os.PathLike):
        path = storage.absolute(experiment)
        plain, base = document.read_document(path), posixpath.dirname(path)
    elif isinstance(experiment, Experiment | Mapping):
        plain = to_plain(experiment)
    else:
        raise InputError(f"Give the experiment as a path, dict or Experiment, not {experiment!r}.")
    document.apply_overrides(plain, overrides)
    return convert(document.expand_variables(plain), Experiment, "", base)


def without_data_objects(experiment: Experiment) -> Experiment:
    """With text in place of arrays and DataFrames, whose data is in the run's snapshots."""
    sources = {key: getattr(experiment, key) for key in SPLIT_KEYS}
    return replace(experiment, **{k: s.without_objects() for k, s in sources.items() if s})


def to_record(experiment: Experiment) -> dict[str, Any]:
    """The experiment as it is stored and logged: plain values, no code, no credentials."""
    plain = to_plain(without_data_objects(experiment))
    for holder, key in [(plain["model"], "builder"), *((s, "function") for s in plain["augment"])]:
        if callable(code := holder.get(key)):
            holder[key] = f"<{getattr(code, '__name__', type(code).__name__)}>"
    return document.map_text(plain, redact_setting)
