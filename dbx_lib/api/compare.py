"""`dbx-lib compare`."""

import os
from collections.abc import Sequence

from dbx_lib import storage
from dbx_lib.config.schema import convert
from dbx_lib.driver.addresses import Run, find_run
from dbx_lib.driver.run_data import SplitName
from dbx_lib.errors import InputError
from dbx_lib.inference.trained import TrainedModel, find_trained
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result, folder_of
from dbx_lib.runs.registry import is_address
from dbx_lib.tools.compare.comparing import compare_runs
from dbx_lib.tools.compare.result import Comparison, short_names


def compare(
    run_dirs: Run | Sequence[Run],
    *more: Run,
    checkpoint: str = "best",
    split: SplitName = "validation",
    metric: str | None = None,
    output: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    overrides: Sequence[str] = (),
    builder: str | Builder | None = None,
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> Comparison:
    """Score runs on the same data, and say whether their differences are more than noise.

    Example:
        print(dbx_lib.compare("runs/small", "runs/large", output="runs/compared").verdict)

    Args:
        run_dirs: The runs' folders, results of `train` or `models:/` addresses: a list, or the
            first of them.
        more: The other runs.
        checkpoint: `best` or `last`, of each run that is not given by an address.
        split: Which of the experiments' data to score.
        metric: Any metric of the task, to rank the runs by. By default it is `val_accuracy` for
            classification, `val_f1` for `multilabel`, and `val_miou` for segmentation.
        output: A folder for the page, and for the result as JSON.
        overrides: Changes to every experiment, such as other data to score.
        builder: The function that built the models, if they have layers of your own.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        A comparison with the `verdict`, and the `best` run's folder if one is clearly ahead.
        A notebook shows it as a page.

    Raises:
        InputError: The runs share too few classes, or too few pictures that none has learned from.
        RunError: A rank failed.
    """
    options, split = LaunchOptions.from_arguments(locals()), convert(split, SplitName, "split")
    first = [run_dirs] if isinstance(run_dirs, str | os.PathLike | Result) else run_dirs
    if len(runs := [*first, *more]) < 2:
        raise InputError("compare needs two or more runs. To score one, use evaluate.")
    folders = {n: folder_of(run) for n, run in enumerate(runs) if not is_address(run)}
    names = dict(zip(folders, short_names([*folders.values()]), strict=True))

    def find() -> list[TrainedModel]:
        found = {n: find_trained(own, checkpoint, overrides, builder) for n, own in folders.items()}
        beside = next(iter(found.values()), None)
        return [
            found.get(n)
            or find_trained(*find_run(run, "best", overrides, beside), overrides, builder)
            for n, run in enumerate(runs)
        ]

    return compare_runs(
        [names.get(n, str(run)) for n, run in enumerate(runs)],
        find,
        split,
        convert(metric, str | None, "metric"),
        options,
        storage.absolute(output) if output else None,
    )
