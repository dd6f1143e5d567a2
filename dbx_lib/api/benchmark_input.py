"""`dbx-lib benchmark input`."""

import os
from collections.abc import Sequence

from dbx_lib.driver.launching import refuse_in_group
from dbx_lib.experiment.definition import ExperimentLike, load_experiment
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.tools.benchmark.input import InputReport, InputRequest, time_input


def benchmark_input(
    experiment: ExperimentLike,
    *,
    output: str | os.PathLike[str] = "runs/benchmark",
    epochs: int | None = None,
    max_steps: int | None = None,
    shuffle: bool = True,
    sweep: bool = False,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    overrides: Sequence[str] = (),
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> InputReport:
    """Time the loader of an experiment's training data, with no model.

    Example:
        print(dbx_lib.benchmark_input("pets.yaml", sweep=True))

    Args:
        output: The folder for the figures, as JSON and as a chart.
        epochs: How many epochs to read. The default is 2, and 1 for a pipe.
        max_steps: Read only this many batches of each epoch.
        shuffle: Read in training's order. Otherwise the stored order is used.
        sweep: First look for the quickest `loader` settings, and then measure those.
        experiment, overrides: As in `train`.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        Each rank's rates in each epoch, and the settings that gave them.

    Raises:
        InputError: The experiment or the data is wrong.
    """
    refuse_in_group("benchmark_input")
    options, request = LaunchOptions.from_arguments(locals()), InputRequest.from_arguments(locals())
    return time_input(load_experiment(experiment, overrides), output, request, options)
