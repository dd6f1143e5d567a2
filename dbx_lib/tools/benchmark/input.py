"""`dbx-lib benchmark input`: how fast the ranks get an experiment's training batches."""

import os
import statistics
import textwrap
import time
from dataclasses import dataclass, replace

import yaml
from matplotlib.figure import Figure

from dbx_lib import console, storage
from dbx_lib.config.schema import Count, Settings, to_plain
from dbx_lib.console import table
from dbx_lib.data.sources import TFRecord
from dbx_lib.data.split import Split
from dbx_lib.driver import preparation
from dbx_lib.driver.launching import check_batch_is_shared, launch
from dbx_lib.driver.training_data import open_training_part
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.runs.side_run import Point
from dbx_lib.tools.benchmark.jobs import LoadingJob, LoadingTimes, RankTimes, SweepTrial
from dbx_lib.tools.benchmark.pipe import find_pipe, open_pipe
from dbx_lib.tools.benchmark.report import BenchmarkReport, output_folder, publish

_RATES = {"images_per_second": "Images per second", "megabytes_per_second": "Stored MB per second"}


@dataclass(frozen=True, kw_only=True)
class InputReport(BenchmarkReport):
    source: str
    workers: int
    loader: dict[str, int | str]  # the settings that were measured: after a sweep, the best
    index_seconds: float
    ranks: list[RankTimes]
    sweep: list[SweepTrial]
    mlflow_run_id: str | None = None

    def totals(self) -> list[dict[str, float]]:
        """By epoch, at the pace of the slowest rank, as in training."""
        totals = []
        for epochs in zip(*(rank["epochs"] for rank in self.ranks), strict=True):
            seconds = max(epoch["seconds"] for epoch in epochs)
            totals.append(
                epochs[0]
                | {key: sum(e[key] * e["seconds"] for e in epochs) / seconds for key in _RATES}
                | {"images": sum(epoch["images"] for epoch in epochs), "seconds": seconds}
                | {"first_batch_seconds": max(epoch["first_batch_seconds"] for epoch in epochs)}
            )
        return totals

    def __str__(self) -> str:
        """After a sweep all but the settings is a comment, so that the whole text is YAML."""
        owners = [(str(rank["rank"]), rank["epochs"]) for rank in self.ranks]
        owners += [("all", self.totals())] if self.workers > 1 else []
        rows = [
            [
                *(owner, epoch["epoch"], f"{epoch['images']:,}"),
                *(f"{epoch[key]:.3f}" for key in ("first_batch_seconds", "seconds")),
                *(f"{epoch[key]:,.1f}" for key in _RATES),
            ]
            for owner, epochs in owners
            for epoch in epochs
        ]
        starts = [
            [rank["rank"], f"{rank['import_seconds']:.2f}", f"{rank['build_seconds']:.3f}"]
            for rank in self.ranks
        ]
        titles = ["rank", "epoch", "images", "first batch (s)", "seconds", "images/s", "MB/s"]
        parts = [
            f"{self.source} on {self.workers} worker(s), indexed in {self.index_seconds:.2f} s",
            table(["rank", "import (s)", "build (s)"], starts),
            table(titles, rows),
            *([f"MLflow run: {self.mlflow_run_id}"] if self.mlflow_run_id else []),
        ]
        if not self.sweep:
            return "\n\n".join(parts)
        tried = [[name, *(f"{rate:,.0f}" for rate in rates)] for name, *rates in self._tried()]
        parts.insert(1, table(["setting", "images/s", "least", "most"], tried))
        comments = textwrap.indent("\n\n".join(parts), "# ")
        return f"{comments}\n\n{yaml.safe_dump({'loader': self.loader}, sort_keys=False)}".rstrip()

    def _tried(self) -> list[tuple[str, float, float, float]]:
        """Each setting of the sweep, with its median, least and greatest rate."""
        found = []
        for trial in self.sweep:
            value, rates = trial["value"], trial["images_per_second"]
            name = f"{trial['key']}: {'unset' if value is None else str(value).lower()}"
            found.append((name, statistics.median(rates), min(rates), max(rates)))
        return found

    def metrics(self) -> list[Point]:
        points: list[Point] = [
            ("index_seconds", self.index_seconds, 0),
            ("import_seconds", max(rank["import_seconds"] for rank in self.ranks), 0),
            ("build_seconds", max(rank["build_seconds"] for rank in self.ranks), 0),
        ]
        owners = {"": self.totals()} | {f"rank_{r['rank']}_": r["epochs"] for r in self.ranks}
        for prefix, epochs in owners.items():
            for key in (*_RATES, "seconds", "first_batch_seconds"):
                points += [(prefix + key, epoch[key], int(epoch["epoch"])) for epoch in epochs]
        return points

    def chart(self) -> Figure:
        figure = Figure(figsize=(15 if self.sweep else 10, 4.5), layout="constrained")
        axes = figure.subplots(1, 3 if self.sweep else 2)
        numbers, width = range(1, len(self.totals()) + 1), 0.8 / self.workers
        for axis, (key, title) in zip(axes, _RATES.items(), strict=False):
            for rank in self.ranks:
                places = [number - 0.4 + (rank["rank"] + 0.5) * width for number in numbers]
                rates = [epoch[key] for epoch in rank["epochs"]]
                bars = axis.bar(places, rates, width, label=f"rank {rank['rank']}")
                if self.workers * len(numbers) <= 8:
                    axis.bar_label(bars, [f"{rate:,.0f}" for rate in rates])
            axis.set(title=title, xlabel="epoch", xticks=numbers[:: 1 + len(numbers) // 20])
        if 1 < self.workers <= 10:
            figure.legend(
                *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=10
            )
        if self.sweep:
            names, medians, *_ = zip(*self._tried()[::-1], strict=True)
            axes[2].bar_label(axes[2].barh(names, medians), [f"{rate:,.0f}" for rate in medians])
            axes[2].set(title="Sweep: a whole run's images per second")
            axes[2].margins(x=0.15)
        return figure


@dataclass(frozen=True, kw_only=True)
class InputRequest(Settings):
    epochs: Count | None
    max_steps: Count | None
    shuffle: bool
    sweep: bool


def time_input(
    loaded: Experiment,
    output: str | os.PathLike[str],
    request: InputRequest,
    options: LaunchOptions,
) -> InputReport:
    folder = output_folder(output, "input", loaded)
    check_batch_is_shared(loaded, options.workers or 1)
    with preparation.temporary_workspace(storage.join(folder.path, "_work")) as workspace:
        began = time.perf_counter()
        if (split := _open_if_pipe(loaded, request, options)) is not None:
            options, count = replace(options, launcher="local"), request.epochs or 1
        else:
            split, count = open_training_part(loaded, workspace), request.epochs or 2
        indexed = time.perf_counter() - began
        job = LoadingJob(
            experiment=preparation.for_ranks(loaded),
            split=split,
            epochs=count,
            max_steps=request.max_steps,
            shuffle=request.shuffle,
            sweep=request.sweep,
        )
        results: list[LoadingTimes] = launch(job, options)
    settings = results[0].settings
    report = InputReport(
        source=loaded.train_data.type,
        workers=len(results),
        loader={key: value for key, value in to_plain(settings).items() if value is not None},
        index_seconds=indexed,
        ranks=[result.times for result in results],
        sweep=results[0].sweep,
    )
    measured = replace(loaded, loader=settings)
    return publish(report, "input", measured, folder, workers=report.workers)


def _open_if_pipe(
    experiment: Experiment, request: InputRequest, options: LaunchOptions
) -> Split | None:
    source, task = experiment.train_data, experiment.task
    if not (isinstance(source, TFRecord) and (pipe := find_pipe(source.path))):
        return None
    if (options.workers or 1) > 1 or request.sweep or experiment.loader.cache:
        raise InputError(
            f"{pipe} is a pipe, which one reader reads once. Use one worker, no sweep and no cache."
        )
    if experiment.bands or experiment.tiles or source.pixel_range == "auto":
        raise InputError(
            f"{pipe} is a pipe, which cannot be sampled for bands, tiles or pixel_range: auto. "
            "Remove those, or give files."
        )
    console.say(f"Reading the pipe {pipe} in the order that it is written, once it has a writer.")
    return open_pipe(source, request.epochs or 1, task.target)
