"""`dbx-lib tune`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dbx_lib import storage
from dbx_lib.config.schema import Count, Whole, convert
from dbx_lib.driver.launching import refuse_in_group
from dbx_lib.driver.restarts import Limits
from dbx_lib.experiment.definition import Experiment, ExperimentLike, load_experiment
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.tools.tune.report import Search
from dbx_lib.tools.tune.trials import run_search


def tune(
    experiment: ExperimentLike,
    run_dir: str | os.PathLike[str],
    *,
    search: Mapping[str, Any] | Sequence[str],
    trials: int = 20,
    prune_after: int | None = 1,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    overrides: Sequence[str] = (),
    max_restarts: int = 0,
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> Search:
    """Search an experiment's keys with Optuna, or go on with the search in `run_dir`.

    Example:
        dbx_lib.tune("pets.yaml", "runs/search", search={"global_batch_size": [8, 16]})

    Args:
        run_dir: The folder for each trial's run, and for the best settings as `best.yaml`.
        search: For each dotted key, a list of choices or a dict of `low`, `high` and `log`.
        trials: How many trials the search has in all. They run one after another.
        prune_after: From this epoch on, stop a trial that is behind the median. 0 stops none.
        experiment, overrides, max_restarts: As in `train`.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        Every trial's settings and score, and the best trial.

    Raises:
        InputError: There is no validation data, or `run_dir` holds another search.
        RunError: No trial has finished.
    """
    refuse_in_group("tune")
    options, limits = LaunchOptions.from_arguments(locals()), Limits.from_arguments(locals())
    trials = convert(trials, Count, "trials")
    prune_after = convert(prune_after, Whole | None, "prune_after")

    def load(edition: int, more: Sequence[str]) -> Experiment:
        return load_experiment(experiment, [*overrides, *more], edition=edition)

    return run_search(load, storage.absolute(run_dir), search, trials, prune_after, options, limits)
