"""Draws augmented training examples as the model will get them, with their labels."""

from collections.abc import Sequence

import numpy as np

from dbx_lib.reports.drawing import Panel, as_text, draw_panels
from dbx_lib.reports.fonts import drawable_names
from dbx_lib.specs import IGNORED, Batch
from dbx_lib.tasks.base import Task


def draw_contact_sheet(batch: Batch[np.ndarray], task: Task, names: Sequence[str]) -> bytes:
    names = drawable_names(names)

    def panel(pixels: np.ndarray, label: np.ndarray) -> Panel:
        shown = "skipped" if (label == IGNORED).all() else task.show(label, names)
        return (
            Panel(pixels, None, as_text(shown, lines=4))
            if isinstance(shown, str)
            else Panel(pixels, shown)
        )

    panels = list(map(panel, batch.images, batch.labels))
    return draw_panels(panels, names, "Training examples after augmentation")
