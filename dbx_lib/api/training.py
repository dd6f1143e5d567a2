"""Training on several ranks: one experiment, a search over its keys, or a function of your own."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from dbx_lib import extras, storage
from dbx_lib.api.arguments import PYTHON_ONLY, AnyPath, Flag, Overrides
from dbx_lib.config.schema import Count, Location, Whole, convert
from dbx_lib.errors import InputError
from dbx_lib.launch import membership
from dbx_lib.launch.options import LauncherName, LaunchOptions

if TYPE_CHECKING:
    import keras

    from dbx_lib.experiment.definition import ExperimentLike
    from dbx_lib.reports.result import Result
    from dbx_lib.tools.tune.report import Search

T = TypeVar("T")
SearchSpace = Annotated[
    Mapping[str, Any] | Sequence[str], Flag(placeholder="KEY=VALUES", form="repeated")
]


def train(
    experiment: "ExperimentLike",
    run_dir: AnyPath,
    *,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    overrides: Overrides = (),
    callbacks: Annotated[Sequence["keras.callbacks.Callback"], PYTHON_ONLY] = (),
    max_steps: int | None = None,
    max_minutes: float | None = None,
    max_restarts: int = 0,
    min_workers: int | None = None,
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> "Result":
    """Train an experiment, or go on from its last checkpoint.

    Inside a group that is running already, every rank calls this, and none launches anything.

    Example:
        result = dbx_lib.train("pets.yaml", "runs/pets", workers=2)

    Args:
        experiment: The experiment's YAML file, or `recipe:NAME`. In Python it may also be a dict
            or an `Experiment`.
        run_dir: The run's folder, for checkpoints and metrics. Every worker must see it.
        workers: How many ranks to start. The default is 1.
        launcher: What starts the ranks. With `auto`, one is chosen to suit the cluster.
        overrides: Changes to the experiment's keys, such as `optimizer.learning_rate=0.1`.
        callbacks: Keras callbacks. They run on rank 0, and all ranks follow what they decide.
        max_steps: Pause once the run has made this many steps since its start.
        max_minutes: Pause this many minutes from now.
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
    from dbx_lib.driver.launching import check_worker_count, train_in_group
    from dbx_lib.driver.preparation import check_callbacks
    from dbx_lib.driver.restarts import Limits, train_with_restarts
    from dbx_lib.driver.run_manager import RunManager
    from dbx_lib.experiment.definition import load_experiment
    from dbx_lib.runs.checkpoints import edition_of

    began = time.time()
    extras.require("tensorflow")
    options = LaunchOptions.checked(workers, launcher, stall_timeout_seconds, network_interface)
    limits = Limits(
        max_steps=max_steps,
        max_minutes=max_minutes,
        max_restarts=max_restarts,
        min_workers=min_workers,
    )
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


def tune(
    experiment: "ExperimentLike",
    run_dir: AnyPath,
    *,
    search: SearchSpace,
    trials: int = 20,
    prune_after: int | None = 1,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    overrides: Overrides = (),
    max_restarts: int = 0,
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> "Search":
    """Search an experiment's keys with Optuna, or go on with a search.

    Example:
        dbx_lib.tune("pets.yaml", "runs/search", search={"global_batch_size": [8, 16]})

    Args:
        run_dir: The folder for each trial's run, and for the best settings as `best.yaml`.
        search: Dotted keys, each with choices such as `[16, 32]` or a range such as
            `{low: 1e-4, high: 0.1, log: true}`. In Python they are a dict of lists and dicts.
        trials: How many trials the search has in all. They run one after another.
        prune_after: From this epoch on, stop a trial that is behind the median. With 0, none is
            stopped.
        experiment, overrides, max_restarts: As in `train`.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        Every trial's settings and score, and the best trial.

    Raises:
        InputError: There is no validation data, or `run_dir` holds another search.
        RunError: No trial has finished.
    """
    from dbx_lib.driver.launching import refuse_in_group
    from dbx_lib.driver.restarts import Limits
    from dbx_lib.experiment.definition import Experiment, load_experiment
    from dbx_lib.tools.tune.trials import run_search

    refuse_in_group("tune")
    options = LaunchOptions.checked(workers, launcher, stall_timeout_seconds, network_interface)
    limits = Limits(max_restarts=max_restarts)
    trials = convert(trials, Count, "trials")
    prune_after = convert(prune_after, Whole | None, "prune_after")

    def load(edition: int, more: Sequence[str]) -> Experiment:
        return load_experiment(experiment, [*overrides, *more], edition=edition)

    return run_search(load, storage.absolute(run_dir), search, trials, prune_after, options, limits)


def run(
    function: Callable[..., T],
    /,
    *,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
    **arguments: object,
) -> list[T]:
    """Call a function of your own on every rank, each in a fresh process.

    Example:
        ranks = dbx_lib.run(lambda: dbx_lib.current_worker().rank, workers=2)

    Args:
        function: What each rank calls. It is sent by value, so it cannot use the SparkSession.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.
        arguments: Keyword arguments for the function.

    Returns:
        What the function returned, in the order of the ranks.

    Raises:
        InputError: The function cannot be sent, or the cluster has too few task slots.
        WorkerError: A rank raised an exception, or was lost.
    """
    from dbx_lib.driver import launching

    if not callable(function):
        raise InputError(f"run needs a function, not {function!r}. Pass it without calling it.")
    options = LaunchOptions.checked(workers, launcher, stall_timeout_seconds, network_interface)
    if membership.in_group():
        return launching.join(options).gather(function(**arguments))
    return launching.launch(functools.partial(function, **arguments), options)
