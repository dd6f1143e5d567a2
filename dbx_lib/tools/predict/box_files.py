"""Writes what `predict` finds of boxes: a row for each in a table, and overlays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from dbx_lib.data.prepare.unlabelled import OVERLAYS
from dbx_lib.inference.pipeline import Canvas
from dbx_lib.portable.predictions import BOX_FIELDS
from dbx_lib.tools.predict.mask_files import new_file

TITLES = ("file", *BOX_FIELDS)


@dataclass(frozen=True, kw_only=True)
class BoxDrawer:
    folder: str
    names: Sequence[str]  # that its font can draw

    def write(self, fields: dict[str, Any], canvas: Canvas, stem: str) -> str:
        """Returns the file's name."""
        from dbx_lib.reports.boxes import draw_boxes

        height, width = canvas.size
        columns = [fields[key] for key in ("class_indices", *BOX_FIELDS[2:], "scores")]
        boxes = np.column_stack(columns) / [1, width, height, width, height, 1]
        drawn = Image.fromarray(draw_boxes(np.asarray(canvas.preview), boxes, self.names))
        with new_file(self.folder, name := f"{OVERLAYS}/{stem}.jpg") as file:
            drawn.save(file, "JPEG", quality=90, subsampling=0)
        return name
