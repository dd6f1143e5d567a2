"""Scores a model that is to be registered, and decides whether it may take an alias."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dbx_lib import console
from dbx_lib.driver.comparison import value_of
from dbx_lib.driver.launching import launch_unless_alone
from dbx_lib.driver.same_data import OwnData, ScoringJobs, find_same_data, open_own_data
from dbx_lib.driver.shared_classes import share_classes
from dbx_lib.errors import InputError
from dbx_lib.inference.evaluation_job import EvaluationJob
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.training.jobs import Evaluation
from dbx_lib.training.origins import find_origins
from dbx_lib.training.tta import ONE_VIEW

_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True)
class Promotion:
    """How a model fared against the version that held the alias."""

    alias: str
    holder: int  # that version
    moved: bool = False
    metric: str | None = None
    meaning: str = ""  # of the metric
    value: float | None = None
    holder_value: float | None = None
    examples: int = 0  # validation pictures that neither model learned from
    added_classes: list[str] = field(default_factory=list)  # which the comparison leaves out
    obstacle: str | None = None  # why the two could not be compared

    @property
    def is_earned(self) -> bool:
        if self.metric is None or self.value is None or self.holder_value is None:
            return False
        is_tie = math.isclose(self.value, self.holder_value, rel_tol=_ROUNDING)
        return is_tie or reaches(self.metric, self.value, self.holder_value)

    def __str__(self) -> str:
        holder = f"version {self.holder}"
        found = f"It cannot be compared with {holder}. {self.obstacle}"
        if self.obstacle is None:
            found = (
                f"On the same {self.examples:,} validation pictures, {self.metric} is "
                f"{self.value:.4f} for this model and {self.holder_value:.4f} for {holder}. That "
                f"is {self.meaning}."
            )
        if self.added_classes:
            found += f" It leaves out the added classes: {', '.join(self.added_classes[:10])}."
        if self.moved:
            how = "" if self.is_earned else ", by --force"
            return f"{found}\nThe alias {self.alias} has moved from {holder}{how}."
        return (
            f"{found}\nThe alias {self.alias} stays with {holder}. To move it anyway, use --force."
        )


def reaches(metric: str, value: float, mark: float) -> bool:
    """NaN reaches nothing."""
    return value <= mark if metric == "val_loss" else value >= mark


class Holder(NamedTuple):
    alias: str
    version: int
    find: Callable[[], TrainedModel]


def _evaluate(jobs: list[EvaluationJob], options: LaunchOptions) -> list[Evaluation]:
    return list(launch_unless_alone(ScoringJobs(jobs), options, "register")[0]) if jobs else []


def _own_jobs(own: OwnData | None) -> list[EvaluationJob]:
    return [EvaluationJob(trained=own.run, split=own.data, tta=ONE_VIEW)] if own else []


def score_and_compare(
    trained: TrainedModel,
    own: OwnData | None,
    holder: Holder | None,
    metric: str | None,
    options: LaunchOptions,
) -> tuple[dict[str, float], Promotion | None]:
    """The model's scores on its `own` data, if it has any, and how it fares against the holder."""
    promotion = None
    if holder:
        try:
            return _compare(trained, own, holder, metric, options)
        except InputError as error:  # if it is the model's own, scoring that alone raises it again
            promotion = Promotion(alias=holder.alias, holder=holder.version, obstacle=str(error))
    found = _evaluate(_own_jobs(own), options)
    return found[0].metrics if found else {}, promotion


def _compare(
    trained: TrainedModel,
    own: OwnData | None,
    holder: Holder,
    metric: str | None,
    options: LaunchOptions,
) -> tuple[dict[str, float], Promotion]:
    names, runs = ["the new model", f"version {holder.version}"], [trained, holder.find()]
    classes = share_classes(names, runs)
    if lost := classes.unshared[1]:
        raise InputError(f"The new model lacks that version's classes {', '.join(lost[:10])}.")
    with contextlib.ExitStack() as stack:
        data = own or open_own_data(runs[1], "validation", stack)
        same = find_same_data(names, runs, classes, data)
        console.say(f"Scoring {' and '.join(names)} on {len(same.pictures):,} validation pictures.")
        jobs, every = same.jobs("validation"), np.unique(find_origins(data.data.source).pictures)
        is_all = len(same.pictures) == len(every) and not classes.unshared[0]
        found = _evaluate(jobs + _own_jobs(None if is_all else own), options)
    new, old = same.paired(jobs, found[:2])
    # A user who set `monitor` has said what better means. A loss says how sure a model is, and
    # that differs with label smoothing, class weights and the number of classes.
    if metric is None:
        monitor = trained.experiment.monitor
        is_chosen = monitor != "val_loss" and monitor in new.metrics and monitor in old.metrics
        metric = monitor if is_chosen else trained.task.chief_metric
    promotion = Promotion(
        alias=holder.alias,
        holder=holder.version,
        metric=metric,
        meaning=trained.task.meanings(trained.class_names).get(metric, metric),
        value=value_of(metric, new.metrics),
        holder_value=value_of(metric, old.metrics),
        examples=len(new.records),
        added_classes=classes.unshared[0],
    )
    return found[0 if is_all else 2].metrics if own else {}, promotion
