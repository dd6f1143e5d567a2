"""`dbx-lib train`."""

import os
import time
from collections.abc import Sequence
from typing import Any

from dbx_lib import extras
from dbx_lib.config.schema import Location, convert
from dbx_lib.driver.launching import check_worker_count, train_in_group
from dbx_lib.driver.preparation import check_callbacks
from dbx_lib.driver.restarts import Limits, train_with_restarts
from dbx_lib.driver.run_manager import RunManager
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import ExperimentLike, load_experiment
from dbx_lib.launch import membership
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.reports.result import Result
from dbx_lib.runs.checkpoints import edition_of


def train(
    experiment: ExperimentLike,
    run_dir: str | os.PathLike[str],
    *,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    overrides: Sequence[str] = (),
    callbacks: Sequence[Any] = (),
    max_steps: int | None = None,
    max_minutes: float | None = None,
    max_restarts: int = 0,
    min_workers: int | None = None,
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> Result:
    """Train an experiment, or go on from the last checkpoint in `run_dir`.

    Inside a group that is running already, every rank calls this, and none launches anything.

    Example:
        result = dbx_lib.train("pets.yaml", "runs/pets", workers=2)

    Args:
        experiment: A YAML file, `recipe:NAME`, a dict or an `Experiment`.
        run_dir: The folder for checkpoints and metrics. Every worker must see it.
        workers: How many ranks to start. The default is one.
        launcher: What starts the ranks. `auto` chooses by the cluster.
        overrides: Changes to the experiment, each written as `key.sub=value`.
        callbacks: Keras callbacks. They run on rank 0, and all ranks follow what they decide.
        max_steps: Pause once the run has made this many steps since its start.
        max_minutes: Pause this many minutes after the call.
        max_restarts: How often to launch again after a worker is lost.
        min_workers: Go on with as few workers as this, if the cluster has shrunk.
        stall_timeout_seconds: Fail after this long without progress. The default is 600.
        network_interface: The interface on which the ranks talk, such as `eth0`.

    Returns:
        Whether the run is finished or paused, with its latest and best scores.

    Raises:
        InputError: The experiment, the data or an argument is wrong.
        RunError: The run could not go on. If a rank failed, this is a `WorkerError`.
    """
    began = time.time()
    extras.require("tensorflow")
    options, limits = LaunchOptions.from_arguments(locals()), Limits.from_arguments(locals())
    folder = convert(run_dir, Location, "run_dir")

    def make_manager(workers: int) -> RunManager:
        loaded = load_experiment(experiment, overrides, edition=edition_of(folder))
        check_worker_count(loaded, workers)
        deadline = limits.max_minutes and began + 60 * limits.max_minutes
        checked = check_callbacks(callbacks or ())
        return RunManager(loaded, folder, limits.max_steps, deadline, checked)

    if membership.in_group():
        return train_in_group(make_manager, options)
    wanted = options.workers or 1
    if (limits.min_workers or wanted) > wanted:
        raise InputError(f"min_workers ({min_workers}) is more than workers ({wanted}). Lower it.")
    return train_with_restarts(make_manager(wanted), options, limits)
