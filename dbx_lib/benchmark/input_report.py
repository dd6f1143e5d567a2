"""The input benchmark's figures, as text, a chart and metrics."""

import statistics
import textwrap
from dataclasses import dataclass
from typing import Any

import yaml
from matplotlib.figure import Figure

from dbx_lib.console import table
from dbx_lib.reports.notebook import NotebookResult
from dbx_lib.runs.side_run import Point

_RATES = {"images_per_second": "Images per second", "megabytes_per_second": "Stored MB per second"}


@dataclass(frozen=True, kw_only=True)
class InputReport(NotebookResult):
    source: str
    workers: int
    loader: dict[str, Any]  # the settings that were measured: after a sweep, the best
    index_seconds: float
    ranks: list[dict[str, Any]]  # each has `import_seconds`, `build_seconds` and `epochs`
    sweep: list[dict[str, Any]]  # each `key` and `value` that was tried, with each round's rate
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
        owners = [(rank["rank"], rank["epochs"]) for rank in self.ranks]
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
        found = []
        for trial in self.sweep:
            value, rates = trial["value"], trial["images_per_second"]
            name = f"{trial['key']}: {'unset' if value is None else str(value).lower()}"
            found.append((name, statistics.median(rates), min(rates), max(rates)))
        return found

    def metrics(self) -> list[Point]:
        points: list[Point] = [("index_seconds", self.index_seconds, 0)]
        owners = {"": self.totals()} | {f"rank_{r['rank']}_": r["epochs"] for r in self.ranks}
        for key in ("import_seconds", "build_seconds"):
            points.append((key, max(rank[key] for rank in self.ranks), 0))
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
