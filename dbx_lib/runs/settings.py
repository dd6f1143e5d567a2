"""What an experiment can say under `checkpoint`, `reports` and `mlflow`."""

import re
from dataclasses import dataclass
from typing import Annotated

from dbx_lib import storage
from dbx_lib.config.document import ShellText
from dbx_lib.config.schema import Anchor, Count, Positive, Settings
from dbx_lib.errors import InputError


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings(Settings):
    every_steps: Count | None = None  # also save after every this many steps
    every_minutes: Positive | None = None  # also save when the last checkpoint is this old
    every_epochs: Count = 1  # save after every this many epochs, and after any best epoch
    keep: Count = 3  # how many of the newest checkpoints to keep, beside the best one


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    tensorboard: bool = True  # write the metrics to the run folder's `tensorboard/`
    histograms: bool = False  # add a histogram of each weight there, after every epoch
    pictures: bool = True  # draw curves, samples and a confusion matrix when the run ends

    def check(self) -> None:
        if self.histograms and not self.tensorboard:
            raise InputError("histograms go to TensorBoard. Set tensorboard: true.")


def _anchor_tracking_uri(uri: str, base: str | None) -> str:
    if isinstance(uri, ShellText) or base is None or (base := storage.local_path(base)) is None:
        base = None
    if match := re.fullmatch(r"sqlite:///([^/:][^?]*)(.*)", uri):
        return f"sqlite:///{storage.absolute(match[1], base)}{match[2]}"
    is_folder = ":" not in uri and not uri.startswith("databricks")
    return storage.absolute(uri, base) if is_folder else uri


@dataclass(frozen=True, kw_only=True)
class MlflowSettings(Settings):
    # the MLflow experiment to log to; without it, that of `mlflow.set_experiment`, or else `name`
    experiment: str | None = None
    # the store to log to; without it, MLflow's own setting is used, or else `sqlite:///mlflow.db`
    tracking_uri: Annotated[str, Anchor(_anchor_tracking_uri)] | None = None
    # also send the files that show your pictures: `samples.png` and `report.html`
    pictures: bool = False
