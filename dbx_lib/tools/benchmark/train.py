"""`dbx-lib benchmark train`: whether input, computing or communication limits the step."""

import os
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from matplotlib.figure import Figure

from dbx_lib import storage
from dbx_lib.console import table
from dbx_lib.driver import preparation
from dbx_lib.driver.launching import check_worker_count, launch
from dbx_lib.driver.training_data import open_training_part
from dbx_lib.experiment.definition import Experiment
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.runs.side_run import Point
from dbx_lib.tools.benchmark.jobs import SteppingJob, SteppingTimes
from dbx_lib.tools.benchmark.report import BenchmarkReport, output_folder, publish

Limit = Literal["input", "computing", "communication"]

_TITLES = {
    "input": "input alone",
    "computing": "synthetic data, no sums between workers",
    "synthetic": "synthetic data",
    "real": "real data",
}
_ADVICE = {
    "input": "Run `dbx-lib benchmark input --sweep`, or `dbx-lib pack` the data.",
    "computing": "More workers, or a 16-bit precision on a GPU, would help.",
    "communication": (
        "Try compress_gradients, or a larger batch with a multiple of 32 for each worker."
    ),
}


def split_step(seconds: Mapping[str, float], workers: int) -> dict[Limit, float]:
    """What each part adds to a step. Reading overlaps the rest, so only its excess adds."""
    computing = min(seconds["computing"], seconds["synthetic"])
    return {
        "computing": computing,
        "communication": seconds["synthetic"] - computing if workers > 1 else 0.0,
        "input": max(0.0, seconds["real"] - seconds["synthetic"]),
    }


def find_limit(seconds: Mapping[str, float], workers: int) -> Limit:
    parts = split_step(seconds, workers)
    is_starved = seconds["input"] > seconds["synthetic"]
    return "input" if is_starved else max(parts, key=parts.__getitem__)


@dataclass(frozen=True, kw_only=True)
class TrainReport(BenchmarkReport):
    workers: int
    limit: Limit
    images_per_second: dict[str, float]  # `input`, `computing`, `synthetic` and `real`: medians
    step_seconds: dict[str, list[float]]  # the same, for each round
    shares: dict[Limit, float]  # of a step on real data
    build_seconds: float
    peak_megabytes: list[float]  # by rank, of the host's memory
    mlflow_run_id: str | None = None

    def __str__(self) -> str:
        rows = [
            [
                _TITLES[kind],
                f"{self.images_per_second[kind]:,.1f}",
                *(f"{1000 * pick(seconds):,.1f}" for pick in (statistics.median, min, max)),
            ]
            for kind, seconds in self.step_seconds.items()
        ]
        shares = ", ".join(f"{part} {share:.0%}" for part, share in self.shares.items())
        lines = [
            table([f"{self.workers} worker(s)", "images/s", "ms a step", "least", "most"], rows),
            f"\nThe limit is {self.limit}. {_ADVICE[self.limit]}",
            f"A step:      {shares}",
            f"Start:       {self.build_seconds:.1f} s to build and trace the model",
            f"Peak memory: {max(self.peak_megabytes):,.0f} MB on a rank",
        ]
        return "\n".join(lines + [f"MLflow run:  {self.mlflow_run_id}"] * bool(self.mlflow_run_id))

    def metrics(self) -> list[Point]:
        rates = self.images_per_second.items()
        return [(f"{kind}_images_per_second", rate, 0) for kind, rate in rates]

    def chart(self) -> Figure:
        figure = Figure(figsize=(9, 3.5), layout="constrained")
        axis, kinds = figure.subplots(), list(self.step_seconds)[::-1]
        times = [1000 * statistics.median(self.step_seconds[kind]) for kind in kinds]
        bars = axis.barh([_TITLES[kind] for kind in kinds], times)
        axis.bar_label(bars, [f" {time:,.1f}" for time in times])
        axis.set(title=f"The limit is {self.limit}", xlabel="milliseconds a step")
        axis.margins(x=0.12)
        return figure


def time_steps(
    loaded: Experiment,
    output: str | os.PathLike[str],
    steps: int | None,
    rounds: int,
    options: LaunchOptions,
) -> TrainReport:
    folder = output_folder(output, "train", loaded)
    check_worker_count(loaded, options.workers or 1)
    with preparation.temporary_workspace(storage.join(folder.path, "_work")) as workspace:
        split = open_training_part(loaded, workspace)
        job = SteppingJob(
            experiment=preparation.for_ranks(loaded), split=split, steps=steps, rounds=rounds
        )
        results: list[SteppingTimes] = launch(job, options)
    medians = {kind: statistics.median(found) for kind, found in results[0].seconds.items()}
    parts = split_step(medians, len(results))
    report = TrainReport(
        workers=len(results),
        limit=find_limit(medians, len(results)),
        images_per_second={kind: loaded.global_batch_size / s for kind, s in medians.items()},
        step_seconds=results[0].seconds,
        shares={part: seconds / sum(parts.values()) for part, seconds in parts.items()},
        build_seconds=max(result.build_seconds for result in results),
        peak_megabytes=[result.peak_megabytes for result in results],
    )
    return publish(report, "train", loaded, folder, workers=report.workers)
