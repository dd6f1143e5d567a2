"""Decides whether an experiment is still the one that a run folder began with."""

from typing import Any

from dbx_lib.config.schema import flatten
from dbx_lib.experiment.definition import SPLIT_KEYS, load_experiment, to_record
from dbx_lib.runs.records import EDITION, RunDescription

# These do not alter the steps that a run has already made.
FREE_KEYS = (
    *("name", "epochs", "early_stopping", "evaluation", "checkpoint", "reports", "mlflow"),
    *("deterministic", "accumulation_steps", "steps_per_call", "compress_gradients"),
    *("xla", "eager", "loader"),
)
# Data is known by its fingerprint, so that it can be moved.
_SOURCE_KEYS = ("type", "label_offset", "label_map", "colors", "snap", "shape", "pixel_range")


def fixed_settings(record: dict[str, Any], edition: int = EDITION) -> dict[str, Any]:
    """By dotted key, the settings of a stored experiment that a resume may not change."""
    # Parsing fills in keys that are newer than the record.
    plain = to_record(load_experiment(record, edition=edition))
    for key in (*FREE_KEYS, "test_data", "leave_out"):  # a list is known by its fingerprint too
        del plain[key]
    for key in SPLIT_KEYS:
        if source := plain.get(key):
            plain[key] = {name: source[name] for name in _SOURCE_KEYS if name in source}
    # Code may move too, and own_code.py recognises it.
    if "builder" in plain["model"]:
        plain["model"]["builder"] = "custom"
    plain["augment"] = ["function" if "function" in step else step for step in plain["augment"]]
    plain["loss"] = [
        loss | {"function": "own"} if "function" in loss else loss for loss in plain["loss"]
    ]
    return flatten(plain)


def describe_changes(before: RunDescription, after: RunDescription) -> list[str]:
    return list_differences(
        *(fixed_settings(d.experiment, d.edition) | flatten(d.data) for d in (before, after))
    )


def list_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [f"{k}: {old.get(k)} -> {new.get(k)}" for k in old | new if old.get(k) != new.get(k)]
