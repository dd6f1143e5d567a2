"""What the driver hands to the ranks, and what they send back. None of it needs TensorFlow."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dbx_lib.data.split import Split
from dbx_lib.experiment.definition import Experiment
from dbx_lib.runs.checkpoints import Checkpoint
from dbx_lib.runs.run_folder import Attempt
from dbx_lib.training.example_records import ExampleRecords
from dbx_lib.training.progress import Progress

PRETRAINED_FILE, MODEL_FILE = "pretrained.safetensors", "model.safetensors"

XLA_WITH_SYNC = (
    "XLA cannot hold the sums between workers that synchronised batch norm needs. Set xla or "
    "model.sync_batch_norm false."
)

# Why the ranks stopped: the run is over, a limit was reached, someone asked them to, or a
# search's trial fell behind.
Ending = Literal["finished", "limit", "asked", "pruned"]


class Sample(NamedTuple):
    """An evaluated example, made small."""

    name: str
    loss: float
    pixels: np.ndarray
    truth: np.ndarray
    prediction: np.ndarray
    position: int = 0  # in the split


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    metrics: dict[str, float]
    sums: dict[str, np.ndarray]  # pooled, by metric
    samples: list[Sample]  # from all over the data; for a report, those with the highest losses
    records: ExampleRecords | None = None  # if they were asked for


@dataclass(frozen=True, kw_only=True)
class Outcome:
    ending: Ending
    progress: Progress
    digests: list[str]
    evaluation: Evaluation | None


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    experiment: Experiment
    train: Split
    validation: Split | None
    steps_per_epoch: int
    class_weights: np.ndarray | None
    callbacks: tuple[Any, ...]
    attempt: Attempt
    resume_from: Checkpoint | None
    damaged: tuple[str, ...]
    has_pretrained: bool
    thresholds: dict[int, float]  # by epoch, the score below which a trial is pruned
    max_steps: int | None
    deadline: float | None  # seconds since the epoch
    chosen_passes: int | None = None  # set by the ranks, for `accumulation_steps: auto`


@dataclass(frozen=True, kw_only=True)
class StepDone:
    step: int
    loss: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class EpochDone:
    progress: Progress
    evaluated: bool
    is_learned: bool = False  # the validation data is the training data
