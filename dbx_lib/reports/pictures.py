"""Draws a run's curves, sample predictions and confusion matrix, on the driver."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dbx_lib.reports import drawing
from dbx_lib.training.jobs import EvaluationDetails, Sample

History = Mapping[str, Mapping[int, float]]  # by metric and step

_PANELS = {
    "Loss": ("loss", "val_loss"),
    "Score": ("accuracy", "val_accuracy", "val_top5_accuracy", "val_miou"),
    "Learning rate": ("learning_rate",),
    "Images per second": ("images_per_second",),
}
_MOST_NAMED, _MOST_NUMBERED = 40, 20


def draw_run(
    history: History, details: EvaluationDetails | None, names: Sequence[str]
) -> dict[str, bytes]:
    """Files by name."""
    files = {"curves.png": drawing.as_png(_curves(history))}
    if details and details.samples:
        figure = draw_samples(details.samples, names, "Predictions in the latest evaluation")
        files["samples.png"] = drawing.as_png(figure)
    if details and details.confusion is not None:
        files |= confusion_files(details.confusion, names)
    return files


def confusion_files(confusion: np.ndarray, names: Sequence[str]) -> dict[str, bytes]:
    table = {"classes": list(names), "truth_by_prediction": confusion.tolist()}
    return {
        "confusion_matrix.json": json.dumps(table).encode(),
        "confusion_matrix.png": drawing.as_png(_confusion(confusion, names)),
    }


def _curves(history: History) -> Figure:
    figure = Figure(figsize=(11, 7), layout="constrained")
    for axis, (title, keys) in zip(figure.subplots(2, 2).ravel(), _PANELS.items(), strict=True):
        axis.set(title=title, xlabel="step")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        drawn = [key for key in keys if key in history]
        for key in drawn:
            style = {"marker": "o", "markersize": 4} if key.startswith("val_") else {"alpha": 0.6}
            axis.plot(*zip(*sorted(history[key].items()), strict=True), label=key, **style)
        if len(drawn) > 1:
            axis.legend(frameon=False)
        axis.set_ylim(bottom=0)
    return figure


def draw_samples(
    samples: Sequence[Sample], names: Sequence[str], title: str, captions: Sequence[str] = ()
) -> Figure:
    """`captions` have been through `as_text`."""
    has_masks, shape = samples[0].truth.ndim > 0, (1, 1) if captions else samples[0].pixels.shape
    count, lines = len(samples) * (1 + has_masks), 4 if captions else 2
    figure, axes = drawing.picture_grid(count, shape, title_lines=lines)
    for number, (pixels, truth, prediction) in enumerate(samples):
        caption = f"{captions[number]}\n" if captions else ""
        if has_masks:
            for place, mask, text in ((0, truth, f"{caption}truth"), (1, prediction, "prediction")):
                axes[2 * number + place].imshow(drawing.tinted(pixels, mask))
                axes[2 * number + place].set_title(text, fontsize=10)
            continue
        said, right = (drawing.as_text(names[int(label)], lines=1) for label in (prediction, truth))
        text, colour = (
            (said, "black") if truth == prediction else (f"{said}\nshould be {right}", "firebrick")
        )
        axes[number].set_title(caption + text, fontsize=10, color=colour)
        axes[number].imshow(pixels)
    if has_masks:
        drawing.add_mask_legend(figure, [mask for sample in samples for mask in sample[1:]])
    figure.suptitle(title)
    return figure


def _confusion(counts: np.ndarray, names: Sequence[str]) -> Figure:
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = float(np.clip(3 + 0.45 * len(names), 5, 12))
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axis = figure.subplots()
    axis.set(title="Share of each true class", xlabel="prediction", ylabel="truth")
    figure.colorbar(axis.imshow(shares, cmap="Blues", vmin=0, vmax=1), shrink=0.8)
    if len(names) <= _MOST_NAMED:
        labels = [drawing.as_text(name, lines=1) for name in names]
        axis.set_xticks(range(len(names)), labels, rotation=45, ha="right")
        axis.set_yticks(range(len(names)), labels)
    for (row, column), share in np.ndenumerate(shares) if len(names) <= _MOST_NUMBERED else ():
        if share >= 0.005:
            colour = "white" if share > 0.5 else "black"
            axis.text(column, row, f"{share:.0%}", ha="center", va="center", color=colour, size=8)
    return figure
