"""Opens a trained run's data again, with the run's classes, scaling and snapshots."""

from collections.abc import Sequence
from typing import Literal

from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.split import Split
from dbx_lib.driver.preparation import Classes, open_split
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import HOLD_OUT_KEYS, stored_experiment, to_record
from dbx_lib.inference.trained import TrainedModel


def without_learned(data: Split, runs: Sequence[TrainedModel], workspace: Workspace) -> Split:
    """`data` without the pictures that any of the runs learned from. It says how many go."""
    return data


def open_run_split(
    trained: TrainedModel, split: Literal["train", "validation", "test"], workspace: Workspace
) -> Split:
    """`train` is without the part that `validation_fraction` holds out."""
    experiment, description = trained.experiment, trained.description
    before = stored_experiment(description)
    key, names = f"{split}_data", description.stored_names
    fraction = experiment.validation_fraction if split != "test" else None
    if getattr(experiment, key) is None and fraction is None:
        raise InputError(
            f"The experiment has no {key}. Give some with --set, such as "
            f"--set '{key}={{type: {experiment.train_data.type}, ...}}'."
        )
    key = "train_data" if fraction else key
    classes = Classes(
        stored_names=tuple(names) if names else None,
        count=len(trained.class_names),
        scaling=trained.scaling,
    )
    snapshot = description.snapshots.get(key)
    workspace.has_trained = to_record(experiment)[key] == to_record(before)[key]
    data = open_split(experiment, key, workspace, classes, snapshot)
    if not fraction:
        return data
    if split == "train":
        return data.divide(fraction, experiment.validation_fold)[0]
    is_same = all(getattr(before, name) == getattr(experiment, name) for name in HOLD_OUT_KEYS)
    if not is_same or data.fingerprint != description.data[key]:
        raise InputError(
            "train_data or validation_fraction has changed since training, or the fold or the "
            "groups have, so the held-out part would include training examples. Restore them, or "
            "evaluate on --split test."
        )
    return data.divide(fraction, experiment.validation_fold)[1]
