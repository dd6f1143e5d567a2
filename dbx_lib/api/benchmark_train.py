"""`dbx-lib benchmark train`."""

import os
from collections.abc import Sequence

from dbx_lib.config.schema import Count, convert
from dbx_lib.driver.launching import refuse_in_group
from dbx_lib.experiment.definition import ExperimentLike, load_experiment
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.tools.benchmark.train import TrainReport, time_steps


def benchmark_train(
    experiment: ExperimentLike,
    *,
    output: str | os.PathLike[str] = "runs/benchmark",
    steps: int | None = None,
    rounds: int = 3,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    overrides: Sequence[str] = (),
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> TrainReport:
    """Find out whether input, computing or communication limits an experiment's step.

    Example:
        print(dbx_lib.benchmark_train("pets.yaml", workers=2).limit)

    Args:
        output: The folder for the figures, as JSON and as a chart.
        steps: How many steps a round has. The default is about two seconds' worth.
        rounds: How often each of the four measurements is repeated.
        experiment, overrides: As in `train`.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        The limit, and the rates from which it follows.

    Raises:
        InputError: The experiment or the data is wrong.
    """
    refuse_in_group("benchmark_train")
    options = LaunchOptions.from_arguments(locals())
    steps, rounds = convert(steps, Count | None, "steps"), convert(rounds, Count, "rounds")
    return time_steps(load_experiment(experiment, overrides), output, steps, rounds, options)
