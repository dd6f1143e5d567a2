"""How far a run has come, and what follows from its pooled metrics. Every rank holds the same."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dbx_lib.experiment.definition import Experiment
from dbx_lib.runs.checkpoints import Checkpoint
from dbx_lib.runs.records import ProgressRecord
from dbx_lib.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class Progress(ProgressRecord):
    @classmethod
    def at(cls, checkpoint: Checkpoint | None) -> "Progress":
        return cls(**vars(checkpoint.manifest.progress)) if checkpoint else cls()

    def after_step(self, loss: float, metric: float) -> "Progress":
        sums = [a + b for a, b in zip(self.epoch_sums, (1, loss, metric), strict=True)]
        return replace(self, step=self.step + 1, epoch_sums=sums)

    def epoch_means(self, task: Task) -> dict[str, float]:
        steps, loss, metric = self.epoch_sums
        return {"loss": loss / steps, task.step_metric: metric / steps} if steps else {}

    def after_epoch(self, metrics: dict[str, float], experiment: Experiment) -> "Progress":
        done = replace(self, epoch=self.epoch + 1, metrics=metrics or self.metrics)
        if not metrics:
            return done
        value = metrics.get(experiment.monitor, 0.0)  # a class that is nowhere has no IoU
        score = score_of(value, experiment)
        if self.best_value is None or score > score_of(self.best_value, experiment):
            done = replace(done, best_epoch=done.epoch, best_value=value)
        min_delta = experiment.early_stopping.min_delta if experiment.early_stopping else 0.0
        done = replace(done, stopping=self.stopping.after(score, min_delta))
        if rule := experiment.reduce_on_plateau:
            plateau, factor = self.plateau.after(score, rule.min_delta), self.rate_factor
            if plateau.stale_epochs >= rule.patience:
                plateau, factor = replace(plateau, stale_epochs=0), factor * rule.factor
            done = replace(done, plateau=plateau, rate_factor=factor)
        return done

    def has_stopped_early(self, experiment: Experiment) -> bool:
        rule = experiment.early_stopping
        return rule is not None and self.stopping.stale_epochs >= max(1, rule.patience)

    def is_behind(self, thresholds: Mapping[int, float], experiment: Experiment) -> bool:
        """At an epoch's end: whether the best so far is below that epoch's threshold."""
        if self.best_value is None or self.epoch not in thresholds or self.is_finished(experiment):
            return False
        return score_of(self.best_value, experiment) < thresholds[self.epoch]

    def is_finished(self, experiment: Experiment) -> bool:
        if self.stopped_by_callback:
            return True
        return self.epoch >= experiment.epochs or self.has_stopped_early(experiment)

    def learning_rate(
        self, experiment: Experiment, steps_per_epoch: int, *, warm: bool = False
    ) -> float:
        """The rate of the next step; with `warm`, as if the warm-up were over."""
        warmup = experiment.optimizer.warmup_steps(steps_per_epoch) if warm else 0
        scheduled = experiment.optimizer.rate_at(
            max(self.step, warmup), steps_per_epoch=steps_per_epoch, epochs=experiment.epochs
        )
        if reference := experiment.optimizer.reference_batch_size:
            scheduled *= experiment.global_batch_size / reference
        rule = experiment.reduce_on_plateau
        floor = min(rule.min_learning_rate, scheduled) if rule else 0.0
        return max(scheduled * self.rate_factor, floor) * self.callback_factor


def score_of(value: float, experiment: Experiment) -> float:
    """The monitored value, turned so that higher is better."""
    return experiment.task.score(experiment.monitor, value)
