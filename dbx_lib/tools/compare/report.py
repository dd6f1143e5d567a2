"""Ranks runs that were scored on the same examples, and makes the page that shows them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dbx_lib.config.schema import flatten
from dbx_lib.experiment.definition import to_record
from dbx_lib.inference.records import ExampleRecords
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.reports import charts
from dbx_lib.reports.bootstrap import Difference, Resampled, difference, plain
from dbx_lib.reports.page import render
from dbx_lib.reports.pictures import History
from dbx_lib.reports.result import shown_name
from dbx_lib.tools.compare.result import Comparison, as_setting, describe
from dbx_lib.tools.evaluate.classes import FIGURE_TITLES, MOST_CLASS_ROWS


class ScoredRun(NamedTuple):
    name: str
    trained: TrainedModel
    metrics: dict[str, float]
    records: ExampleRecords  # of the same pictures as the other runs', in the same order
    history: History


class ScoredOn(NamedTuple):
    split: str
    owner: str  # the name of the run whose data it is
    is_learned: bool
    classes: list[str]  # those that the runs share, as the records number them
    unshared: list[str]


def differing_keys(experiments: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    flat = [flatten(experiment) for experiment in experiments]
    rows = {key: [own.get(key) for own in flat] for one in flat for key in one}
    return {key: row for key, row in rows.items() if any(value != row[0] for value in row)}


def _keys(runs: Sequence[TrainedModel]) -> dict[str, list[Any]]:
    """Also what was trained on, where it was edited in place and so no key shows it."""
    keys = differing_keys([to_record(run.experiment) for run in runs])
    cuts = {(own.tiles, own.tiles and own.height_width) for own in (run.experiment for run in runs)}
    for key in ("train_data", "leave_out") if len(cuts) == 1 else ("leave_out",):
        contents = [_content(run.description.data.get(key)) for run in runs]
        if len(set(contents)) > 1 and not any(own.split(".")[0] == key for own in keys):
            keys[f"{key} (content)"] = contents
    return keys


def _content(fingerprint: Mapping[str, Any] | None) -> str | None:
    if not fingerprint:
        return None
    digest = fingerprint["names_and_sizes"][:4] + fingerprint["content"][-4:]
    return f"{fingerprint['examples']:,} example(s), {digest}"


def compare_scored(
    runs: Sequence[ScoredRun], data: ScoredOn, metric: str
) -> tuple[Comparison, bytes]:
    """Also returns the page."""
    first, task = runs[0], runs[0].trained.task
    resampled = [Resampled(run.records, task.headline_metrics(len(data.classes))) for run in runs]
    pooled = [name for name in first.metrics if name in resampled[0].metrics]
    estimates = [{name: own.estimate(name) for name in pooled} for own in resampled]
    order = sorted(range(len(runs)), key=lambda n: -task.score(metric, runs[n].metrics[metric]))
    leader, groups = order[0], None if first.records.groups is None else len(resampled[0].units)

    def lead_over(other: int) -> Difference:
        if metric in pooled:
            return difference(resampled[leader], resampled[other], metric, len(runs))
        lead = runs[leader].metrics[metric] - runs[other].metrics[metric]
        return Difference(lead, math.nan, math.nan, 0)

    found, title = {n: lead_over(n) for n in order[1:]}, shown_name(metric, data.split)
    units = ("groups" if groups else "examples") if metric in pooled else None
    verdict = [describe(runs[leader].name, runs[n].name, title, found[n], units) for n in found]
    if data.is_learned:
        verdict.insert(0, "These scores are on training data, and say nothing of new pictures.")

    names = data.classes
    figure, meanings = task.chief_figure, task.meanings(first.trained.class_names)
    by_class = np.array([own.by_class(figure or "f1") for own in resampled])  # runs, 3, classes
    gaps = np.ptp(np.nan_to_num(by_class[:, 0]), axis=0)
    scored = np.flatnonzero(np.isfinite(by_class[:, 0]).any(axis=0))
    widest = scored[np.argsort(-gaps[scored], kind="stable")].tolist()
    comparison = Comparison(
        split=data.split,
        data_of=data.owner,
        is_learned=data.is_learned,
        examples=len(first.records),
        groups=groups,
        metric=metric,
        verdict="\n".join(verdict),
        best=runs[leader].trained.checkpoint.run_dir
        if all(one.is_clear for one in found.values()) and not data.is_learned
        else None,
        runs=[
            {
                "name": run.name,
                "run_dir": run.trained.checkpoint.run_dir,
                "checkpoint": run.trained.checkpoint.name,
                "rank": order.index(n) + 1,
                "metrics": run.metrics,
                "intervals": {name: plain(own[1:]) for name, own in estimates[n].items()},
            }
            for n, run in enumerate(runs)
        ],
        differences=[
            {
                "run": runs[leader].name,
                "other": runs[n].name,
                **dict(zip(("difference", "low", "high"), plain(one[:3]), strict=True)),
                "is_clear": one.is_clear,
            }
            for n, one in found.items()
        ],
        keys=_keys([run.trained for run in runs]),
        class_figure=figure,
        classes={names[n]: plain(by_class[:, 0, n]) for n in widest},
        unshared_classes=data.unshared,
        meanings={name: meanings.get(name, name) for name in task.shown(first.metrics, metric)},
    )
    shown = widest[: math.ceil(2 * MOST_CLASS_ROWS / len(runs))]
    page = render(
        "compare",
        comparison=comparison,
        titles={name: shown_name(name, data.split) for name in comparison.meanings},
        legend=[charts.key_of(n, run.name) for n, run in enumerate(runs)],
        keys={key: list(map(as_setting, row)) for key, row in comparison.keys.items()},
        curves=_curves(runs, metric, f"val_{task.step_metric}"),
        figure=figure and FIGURE_TITLES.get(figure, figure.upper()),
        classes=[(names[n], by_class[:, :, n], gaps[n]) for n in shown],
    )
    return comparison._showing_page(page), page


def _curves(runs: Sequence[ScoredRun], metric: str, usual: str) -> str | None:
    scores = [metric, "val_loss", *[usual] * (metric == "val_loss")]
    wanted = dict.fromkeys([*scores, "loss", "learning_rate"])
    keys = [key for key in wanted if any(key in run.history for run in runs)]

    def curve(run: ScoredRun, key: str) -> charts.Curve:
        steps, values = np.array(sorted(run.history[key].items())).T
        return steps * run.trained.experiment.global_batch_size, values

    histories = [{key: curve(run, key) for key in keys if key in run.history} for run in runs]
    return charts.draw_histories(histories, keys) if keys else None
