"""How labels look in every picture that we draw."""

import io
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text

from dbx_lib.portable.pictures import as_rgb, colours_of
from dbx_lib.reports.fonts import USUAL, family_for
from dbx_lib.specs import IGNORED

_MOST_KEYS = 24
_MASK_OPACITY = 0.45


def _colour(label: int) -> tuple[float, ...]:
    if label == IGNORED:
        return (1.0, 1.0, 1.0)
    return tuple(colours_of(np.array(label)) / 255)


def as_text(name: str, width: int = 22, lines: int = 2) -> str:
    """A name that is too long loses its middle, since similar names mostly differ at an end."""
    name = " ".join(name.encode(errors="backslashreplace").decode().split())
    name = "".join(letter if family_for(letter) else "?" for letter in name)
    # A filler after each wide letter makes it count twice.
    name = "".join(x + "\0" * (unicodedata.east_asian_width(x) in ("W", "F")) for x in name)
    if len(name) > (room := width * lines):
        name = f"{name[: (room - 1) // 2]}\u2026{name[-(room // 2) :]}"
    if len(parts := textwrap.wrap(name, width)) > lines:
        parts = [name[start : start + width] for start in range(0, len(name), width)]
    text = "\n".join(parts).replace("\0", "")
    return text.replace("$", r"\$")  # or Matplotlib would read a formula


def _tinted(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    values, places = np.unique(mask, return_inverse=True)
    tint = np.array([_colour(value) for value in values])[places.reshape(mask.shape)]
    return (1 - _MASK_OPACITY) * image / 255 + _MASK_OPACITY * tint


def legend_name(label: int, names: Sequence[str]) -> str:
    return f"class {label}" if names[label] == str(label) else names[label]


class Panel(NamedTuple):
    pixels: np.ndarray
    mask: np.ndarray | None
    title: str = ""  # has been through `as_text`
    is_wrong: bool = False


def draw_panels(panels: Sequence[Panel], names: Sequence[str], title: str) -> bytes:
    """A PNG file with up to six pictures in a row, and a legend for their masks."""
    columns = min(6, len(panels))
    rows, lines = -(-len(panels) // columns), max(len(p.title.splitlines()) for p in panels)
    aspect = max(panel.pixels.shape[0] / panel.pixels.shape[1] for panel in panels)
    height = 2 * float(np.clip(aspect, 0.3, 1.3)) + 0.25 * lines
    figure = Figure(figsize=(2 * max(columns, 3), height * rows + 0.7), layout="constrained")
    for number, (pixels, mask, text, is_wrong) in enumerate(panels, 1):
        axis = figure.add_subplot(rows, columns, number, anchor="S")
        axis.set_axis_off()
        shown = as_rgb(pixels)
        axis.imshow(shown if mask is None else _tinted(shown, mask), interpolation="nearest")
        axis.set_title(text, fontsize=10, color="firebrick" if is_wrong else "black")
    if masks := [panel.mask.ravel() for panel in panels if panel.mask is not None]:
        labels = np.unique(np.concatenate(masks)).tolist()[:_MOST_KEYS]
        keys = [Patch(facecolor=_colour(label), edgecolor="black") for label in labels]
        titles = [
            "ignored" if n == IGNORED else as_text(legend_name(n, names), lines=1) for n in labels
        ]
        across = max(columns, 3) * 2 // 3
        figure.legend(keys, titles, loc="outside lower center", ncols=across, frameon=False)
        figure.set_figheight(figure.get_figheight() + 0.22 * ((len(keys) - 1) // across))
    figure.suptitle(title)
    return as_png(figure)


def as_png(figure: Figure, dpi: int = 100) -> bytes:
    for text in figure.findobj(Text):
        if others := sorted({family_for(letter) or USUAL for letter in text.get_text()} - {USUAL}):
            text.set_fontfamily([USUAL, *others])
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=dpi)
    return buffer.getvalue()
