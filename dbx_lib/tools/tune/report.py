"""What `tune` returns."""

from dataclasses import dataclass
from typing import Any, TypedDict

from matplotlib.figure import Figure

from dbx_lib.console import table
from dbx_lib.reports.drawing import as_png, as_text
from dbx_lib.reports.page import NotebookResult
from dbx_lib.reports.result import Status
from dbx_lib.tools.tune.folder import TrialStatus


class TrialSummary(TypedDict):
    number: int
    status: TrialStatus
    settings: dict[str, Any]  # by dotted key, of those that were searched
    value: float | None  # the best that `monitor` reached
    epochs: int
    run_dir: str
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Search(NotebookResult):
    run_dir: str
    mlflow_run_id: str
    status: Status
    monitor: str
    trials: list[TrialSummary]
    best: TrialSummary | None  # one of them
    best_experiment: str | None  # the path of its experiment file

    def __str__(self) -> str:
        keys = list(self.trials[0]["settings"]) if self.trials else []
        rows = [
            [
                *(trial["number"], trial["status"], trial["epochs"]),
                *map(_short, [trial["value"], *(trial["settings"][key] for key in keys)]),
            ]
            for trial in self.trials
        ]
        lines = [table(["trial", "status", "epochs", self.monitor, *keys], rows), ""]
        if self.status == "paused":
            lines.append("Paused. The same command goes on from there.")
        if self.best:
            lines.append(f"Best:       trial {self.best['number']}, in {self.best['run_dir']}")
            lines.append(f"Experiment: {self.best_experiment}")
        return "\n".join([*lines, f"MLflow run: {self.mlflow_run_id}"])

    def _pictures(self) -> list[bytes]:
        """Each trial's value against each key that was searched."""
        scored = [trial for trial in self.trials if trial["value"] is not None]
        if not scored:
            return []
        keys = list(scored[0]["settings"])
        figure = Figure(figsize=(1 + 4 * len(keys), 3.5), layout="constrained")
        axes = figure.subplots(1, len(keys), sharey=True, squeeze=False)[0]
        for axis, key in zip(axes, keys, strict=True):
            tried = [trial["settings"][key] for trial in scored]
            if not all(type(value) in (int, float) for value in tried):
                tried = [as_text(str(value)) for value in tried]
            elif 0 < 20 * min(tried) < max(tried):
                axis.set_xscale("log")
            colours = ["C0" if trial["status"] == "finished" else "grey" for trial in scored]
            axis.scatter(tried, [trial["value"] for trial in scored], color=colours)
            axis.set_xlabel(as_text(key, width=40))
        axes[0].set_ylabel(self.monitor)
        figure.suptitle("Trials, with pruned ones in grey")
        return [as_png(figure)]


def _short(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
