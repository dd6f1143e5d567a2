"""Draws the picture files: a run's curves, samples and confusions, and a contact sheet."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dbx_lib.inference.records import Evaluation, Sample
from dbx_lib.reports import drawing
from dbx_lib.reports.drawing import Panel, as_text, draw_panels, drawable_names
from dbx_lib.specs import Batch
from dbx_lib.tasks.base import Task

History = Mapping[str, Mapping[int, float]]  # by metric and step

_MOST_NAMED, _MOST_NUMBERED = 40, 20


def draw_run(
    history: History, evaluation: Evaluation | None, task: Task, names: Sequence[str]
) -> dict[str, bytes]:
    """Files by name."""
    files = {"curves.png": drawing.as_png(_curves(history, task))}
    if evaluation and evaluation.samples:
        title = "Predictions in the latest evaluation"
        files["samples.png"] = draw_samples(evaluation.samples, task, names, title)
    return files | (confusion_files(evaluation, names) if evaluation else {})


def confusion_files(evaluation: Evaluation, names: Sequence[str]) -> dict[str, bytes]:
    if "confusion" not in evaluation.sums:
        return {}
    confusion = evaluation.sums["confusion"].astype(np.int64)
    table = {"classes": list(names), "truth_by_prediction": confusion.tolist()}
    return {
        "confusion_matrix.json": json.dumps(table).encode(),
        "confusion_matrix.png": drawing.as_png(_confusion(confusion, drawable_names(names))),
    }


def _curves(history: History, task: Task) -> Figure:
    shown = task.shown(dict.fromkeys(history, 0))
    scores = (key for key in shown if key.startswith("val_") and key != "val_loss")
    panels = {
        "Loss": ("loss", "val_loss"),
        "Score": (task.step_metric, *scores),
        "Learning rate": ("learning_rate",),
        "Images per second": ("images_per_second",),
    }
    figure = Figure(figsize=(11, 7), layout="constrained")
    for axis, (title, keys) in zip(figure.subplots(2, 2).ravel(), panels.items(), strict=True):
        axis.set(title=title, xlabel="step")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        drawn = [key for key in keys if key in shown]
        for key in drawn:
            style = {"marker": "o", "markersize": 4} if key.startswith("val_") else {"alpha": 0.6}
            axis.plot(*zip(*sorted(history[key].items()), strict=True), label=key, **style)
        if len(keys) > 1 and drawn:
            axis.legend(frameon=False)
        axis.set_ylim(bottom=0)
    return figure


def draw_samples(samples: Sequence[Sample], task: Task, names: Sequence[str], title: str) -> bytes:
    panels, names = [], drawable_names(names)
    for sample in samples:
        truth, said = (task.show(label, names) for label in (sample.truth, sample.prediction))
        if isinstance(truth, str) and isinstance(said, str):
            lines = [said, f"should be {truth}"][: 1 + (said != truth)]
            text = "\n".join(as_text(line, lines=4) for line in lines)
            panels.append(
                Panel(sample.pixels, None, text, task.is_mistake(sample.truth, sample.prediction))
            )
        else:
            assert not (isinstance(truth, str) or isinstance(said, str))
            panels += [
                Panel(sample.pixels, truth, "truth"),
                Panel(sample.pixels, said, "prediction"),
            ]
    return drawing.draw_panels(panels, names, title)


def _most_confused(counts: np.ndarray) -> list[int]:
    """Both classes of each of the most frequent confusions, and then the first of the others."""
    rows, columns = np.nonzero(counts)
    pairs = np.column_stack([rows, columns])[np.argsort(-counts[rows, columns], kind="stable")]
    confused = pairs[pairs[:, 0] != pairs[:, 1]].ravel().tolist()
    return list(dict.fromkeys([*confused, *range(_MOST_NAMED)]))[:_MOST_NAMED]


def _confusion(counts: np.ndarray, names: Sequence[str]) -> Figure:
    title, wholes = "Share of each true class", np.maximum(counts.sum(axis=1, keepdims=True), 1)
    if len(names) > _MOST_NAMED:
        title += f", for the {_MOST_NAMED} most confused of {len(names):,}"
        kept = _most_confused(counts)
        counts, wholes, names = counts[np.ix_(kept, kept)], wholes[kept], [names[n] for n in kept]
    shares, labels = counts / wholes, [as_text(name, lines=1) for name in names]
    side = float(np.clip(3 + 0.45 * len(names), 5, 12)) + 0.05 * max(map(len, labels))
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axis = figure.subplots()
    axis.set(title=title, xlabel="prediction", ylabel="truth")
    figure.colorbar(axis.imshow(shares, cmap="Blues", vmin=0, vmax=1), shrink=0.8)
    axis.set_xticks(range(len(names)), labels, rotation=45, ha="right", rotation_mode="anchor")
    axis.set_yticks(range(len(names)), labels)
    for (row, column), share in np.ndenumerate(shares) if len(names) <= _MOST_NUMBERED else ():
        if share >= 0.005:
            colour = "white" if share > 0.5 else "black"
            axis.text(column, row, f"{share:.0%}", ha="center", va="center", color=colour, size=8)
    return figure


def draw_contact_sheet(batch: Batch[np.ndarray], task: Task, names: Sequence[str]) -> bytes:
    names = drawable_names(names)

    def panel(pixels: np.ndarray, label: np.ndarray) -> Panel:
        shown = "skipped" if task.target.is_blank(label) else task.show(label, names)
        return (
            Panel(pixels, None, as_text(shown, lines=4))
            if isinstance(shown, str)
            else Panel(pixels, shown)
        )

    panels = list(map(panel, batch.images, batch.labels))
    return draw_panels(panels, names, "Training examples after augmentation")
