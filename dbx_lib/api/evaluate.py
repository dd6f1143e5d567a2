"""`dbx-lib evaluate`."""

import functools
import os
from collections.abc import Sequence

from dbx_lib import storage
from dbx_lib.config.schema import convert
from dbx_lib.driver.addresses import find_run
from dbx_lib.driver.run_data import SplitName
from dbx_lib.inference.trained import find_trained
from dbx_lib.inference.tta import TtaSettings
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result
from dbx_lib.tools.evaluate.evaluating import evaluate_run


def evaluate(
    run_dir: str | os.PathLike[str] | Result,
    *,
    checkpoint: str = "best",
    split: SplitName = "validation",
    sliding_window: bool = False,
    flip: bool = False,
    scales: Sequence[float] = (1.0,),
    full_resolution: bool = True,
    output: str | os.PathLike[str] | None = None,
    mlflow: bool = False,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    overrides: Sequence[str] = (),
    builder: str | Builder | None = None,
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> Result:
    """Score a checkpoint on validation or test data. The run itself does not change.

    Example:
        result = dbx_lib.evaluate("runs/pets", split="test", output="runs/report")

    Args:
        run_dir: The run's folder, the result of `train`, or an address such as
            `models:/pets@champion`.
        checkpoint: `best`, `last`, or a checkpoint's name.
        split: Which of the experiment's data to score.
        sliding_window: Segment each picture at its own resolution, in overlapping windows.
        flip: Average each prediction with that of the mirror image.
        scales: Average the predictions at these zoom factors.
        full_resolution: Score masks at their stored size. If it is false, they are resized to
            `image_size`, which can hide a thin class.
        output: A folder for a report: a page, and a row for each class and example.
        mlflow: Log that report to MLflow, as a child of the run. The files that show your
            pictures go there only with the key `mlflow.pictures`.
        overrides: Changes to the experiment, such as other data to score.
        builder: The function that built the model, if it has layers of your own.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        A result whose `metrics` are the scores. A notebook shows a report's page.

    Raises:
        InputError: The run has no such checkpoint or split, or the data is wrong.
        RunError: A rank failed, or MLflow did not take the report.
    """
    options, tta = LaunchOptions.from_arguments(locals()), TtaSettings.from_arguments(locals())
    split = convert(split, SplitName, "split")
    folder, checkpoint = find_run(run_dir, checkpoint, overrides)
    find = functools.partial(find_trained, folder, checkpoint, overrides, builder)
    report_folder = storage.absolute(output) if output else None
    return evaluate_run(folder, find, split, tta, options, report_folder, mlflow=mlflow)
