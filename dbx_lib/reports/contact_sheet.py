"""Draws augmented training examples as the model will get them, with their labels."""

from collections.abc import Sequence

import numpy as np

from dbx_lib.data.labels.coding import IGNORED
from dbx_lib.reports import drawing


def draw_contact_sheet(images: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> bytes:
    """A PNG file."""
    has_masks = labels.ndim > 1
    figure, axes = drawing.picture_grid(len(images), images.shape[1:], title_lines=not has_masks)
    for axis, image, label in zip(axes, images, labels, strict=False):
        axis.imshow(drawing.tinted(image, label) if has_masks else image, interpolation="nearest")
        if not has_masks:
            title = "skipped" if label == IGNORED else drawing.as_text(names[label])
            axis.set_title(title, fontsize=10)
    if has_masks:
        drawing.add_mask_legend(figure, labels)
    figure.suptitle("Training examples after augmentation")
    return drawing.as_png(figure)
