"""How labels look in every picture that we draw."""

import io
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dbx_lib.data.labels.coding import IGNORED
from dbx_lib.portable.pictures import colours_of

_MOST_KEYS = 24
_MASK_OPACITY = 0.45


def _colour(label: int) -> tuple[float, ...]:
    if label == IGNORED:
        return (1.0, 1.0, 1.0)
    return tuple(colours_of(np.array(label)) / 255)


def as_text(name: str, width: int = 22, lines: int = 2) -> str:
    """Between dollar signs, Matplotlib would read a name as a formula."""
    name = name.encode(errors="backslashreplace").decode()
    return textwrap.fill(name, width, max_lines=lines, placeholder="...").replace("$", r"\$")


def tinted(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    values, places = np.unique(mask, return_inverse=True)
    tint = np.array([_colour(value) for value in values])[places.reshape(mask.shape)]
    return (1 - _MASK_OPACITY) * image / 255 + _MASK_OPACITY * tint


def add_mask_legend(figure: Figure, masks: Sequence[np.ndarray] | np.ndarray) -> None:
    shown = np.unique(np.concatenate([mask.ravel() for mask in masks])).tolist()[:_MOST_KEYS]
    keys = [Patch(facecolor=_colour(label), edgecolor="black") for label in shown]
    titles = ["ignored" if label == IGNORED else f"class {label}" for label in shown]
    figure.legend(keys, titles, loc="outside lower center", ncols=8, frameon=False)


def picture_grid(
    count: int, shape: Sequence[int], *, title_lines: int
) -> tuple[Figure, np.ndarray]:
    """A figure with bare axes for `count` pictures of `shape`, up to six in a row."""
    columns = min(6, count)
    rows = -(-count // columns)
    height = 2 * float(np.clip(shape[0] / shape[1], 0.3, 2)) + 0.25 * title_lines
    figure = Figure(figsize=(2 * max(columns, 3), height * rows + 0.7), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).ravel()
    for axis in axes:
        axis.set_axis_off()
    return figure, axes


def as_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()
