"""Shows rank 0's reports to the person watching."""

import posixpath
import sys
import time

from tqdm import tqdm

from dbx_lib import console
from dbx_lib.console import figure
from dbx_lib.experiment.definition import Experiment
from dbx_lib.redaction import redact
from dbx_lib.reports.result import describe_split
from dbx_lib.training.jobs import EpochDone, StepDone

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| step {n}/{total}{postfix}"


class TimeLeft:
    """A frozen backbone's features are computed once, so the first steps overstate the rest."""

    def __init__(self, steps: int) -> None:
        self._steps, self._began = steps, (0, 0.0)
        self._feature_seconds = 0.0

    def start(self, step: int, now: float) -> None:
        self._began, self._feature_seconds = (step, now), 0.0

    def after(self, report: StepDone, now: float) -> float:
        """In seconds. It goes by the clock, so validation and saving count once they are met."""
        self._feature_seconds += report.feature_seconds
        first, began = self._began
        pace = max(0.0, now - began - self._feature_seconds) / max(1, report.step - first)
        return pace * (self._steps - report.step) + report.feature_seconds_left


class ProgressBar:
    def __init__(self, experiment: Experiment, steps_per_epoch: int) -> None:
        self._experiment, self._steps_per_epoch = experiment, steps_per_epoch
        self._bar: tqdm | None = None
        self._step_seconds = 0.0
        self._left = TimeLeft(steps_per_epoch * experiment.epochs)
        self.has_reports = False

    def __call__(self, report: StepDone | EpochDone) -> None:
        self.has_reports = True
        if isinstance(report, StepDone):
            self._show_step(report)
            return
        progress, experiment = report.progress, self._experiment
        star = f" (best {experiment.monitor})" if progress.best_epoch == progress.epoch else ""
        console.say(f"Epoch {progress.epoch}/{experiment.epochs}: {self._scores(report)}{star}")

    def _scores(self, report: EpochDone) -> str:
        task = self._experiment.task
        metrics, data = report.progress.epoch_means(task), "the training batches"
        if report.evaluated:
            metrics = report.progress.metrics
            data = describe_split("validation", is_learned=report.is_learned)
        units = {"accuracy": f" of the {task.labels}", "exact_match": " of the pictures"}
        scores = [
            f"{name} {figure(value)}{units.get(name.removeprefix('val_'), '')}"
            for name, value in task.shown(metrics, self._experiment.monitor).items()
        ]
        if skipped := metrics.get("val_skipped"):
            data += f" (without {skipped:,.0f} unreadable)"
        return f"on {data}, {', '.join(scores)}" if scores else "done"

    def _show_step(self, report: StepDone) -> None:
        epochs = self._experiment.epochs
        title = f"epoch {(report.step - 1) // self._steps_per_epoch + 1}/{epochs}"
        if self._bar is None:  # the first step is mostly tracing, so it is not timed
            self._left.start(report.step, time.monotonic())
            self._bar = tqdm(
                desc=title,
                total=self._steps_per_epoch * epochs,
                initial=report.step,
                file=sys.stderr,
                bar_format=_FORMAT,
                mininterval=console.redraw_seconds(),
                miniters=1,
                smoothing=0,
                dynamic_ncols=True,
            )
            return
        self._step_seconds = 0.8 * (self._step_seconds or report.seconds) + 0.2 * report.seconds
        speed = self._experiment.global_batch_size / max(self._step_seconds, 1e-9)
        self._bar.set_description_str(title, refresh=False)
        figures = f"training loss {report.loss:.3f}, {speed:.1f} images/s"
        left = tqdm.format_interval(self._left.after(report, time.monotonic()))
        is_head_first = report.step <= self._experiment.head_first_epochs * self._steps_per_epoch
        figures += f", {'at least ' * is_head_first}{left} left"
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update(report.step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self.has_reports = None, False


class SceneBars:
    """A bar for each large picture that is being predicted."""

    def __init__(self) -> None:
        self._bars: dict[str, tqdm] = {}

    def show(self, name: str, rows: int, height: int) -> None:
        if name not in self._bars:
            title = redact(posixpath.basename(name))
            self._bars[name] = console.progress(title, height, unit=" rows", delay=0, leave=False)
        self._bars[name].update(rows - self._bars[name].n)
        if rows == height:
            self._bars.pop(name).close()

    def close(self) -> None:
        while self._bars:
            self._bars.popitem()[1].close()
