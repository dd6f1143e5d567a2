"""Draws a few scenes with their true and predicted masks."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch


def draw_comparison(
    path: Path,
    images: np.ndarray,
    truths: np.ndarray,
    predictions: np.ndarray,
    class_names: Sequence[str],
) -> None:
    tab10 = matplotlib.colormaps["tab10"]
    colours = ["black", *map(tab10, range(len(class_names) - 1))]
    style = {"cmap": ListedColormap(colours), "vmin": -0.5, "vmax": len(colours) - 0.5}
    figure = Figure(figsize=(1.6 * len(images) + 0.4, 5.4), layout="constrained")
    grid = figure.subplots(3, len(images), subplot_kw={"xticks": [], "yticks": []})
    rows = {"picture": images, "truth": truths, "prediction": predictions}
    for axes, (title, pictures) in zip(grid, rows.items(), strict=True):
        axes[0].set_ylabel(title)
        for axis, picture in zip(axes, pictures, strict=True):
            axis.imshow(picture, interpolation="nearest", **(style if picture.ndim == 2 else {}))
    keys = [Patch(color=c, label=name) for c, name in zip(colours, class_names, strict=True)]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=100)
