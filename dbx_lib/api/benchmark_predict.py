"""`dbx-lib benchmark predict`."""

import os
from collections.abc import Sequence
from typing import Any

from dbx_lib.driver.addresses import find_run
from dbx_lib.inference.trained import find_trained
from dbx_lib.inference.tta import TtaSettings
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result
from dbx_lib.tools.benchmark.predict import LatencyRequest, PredictReport, time_predictions


def benchmark_predict(
    run_dir: str | os.PathLike[str] | Result,
    input: Any = None,
    *,
    output: str | os.PathLike[str] = "runs/benchmark",
    batch_sizes: Sequence[int] = (1, 16),
    calls: int = 100,
    warmup: int = 5,
    checkpoint: str = "best",
    sliding_window: bool = False,
    flip: bool = False,
    scales: Sequence[float] = (1.0,),
    launcher: LauncherName = "auto",
    overrides: Sequence[str] = (),
    builder: str | Builder | None = None,
) -> PredictReport:
    """Time a trained model's predictions, from stored bytes in memory to answers.

    Example:
        print(dbx_lib.benchmark_predict("runs/pets", "photos", batch_sizes=[1, 8]))

    Args:
        input: The pictures, as in `predict`. The default is a JPEG of noise.
        output: The folder for the figures, as JSON and as a chart.
        batch_sizes: The numbers of pictures in a call to try.
        calls: How many calls are timed for each size.
        warmup: How many calls come first, and do not count.
        run_dir, checkpoint, sliding_window, flip, scales, overrides, builder: As in `evaluate`.
        launcher: As in `train`.

    Returns:
        The throughput and the latency for each batch size.

    Raises:
        InputError: The run has no such checkpoint, or no picture can be read.
    """
    request, tta = LatencyRequest.from_arguments(locals()), TtaSettings.from_arguments(locals())
    trained = find_trained(*find_run(run_dir, checkpoint, overrides), overrides, builder)
    return time_predictions(trained, input, output, request, tta, LaunchOptions(launcher=launcher))
