"""One class for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dbx_lib.errors import InputError
from dbx_lib.targets.masks import Mask
from dbx_lib.tasks.base import ClassTask
from dbx_lib.tasks.scores import Softmax
from dbx_lib.tasks.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Segmentation(ClassTask):
    """Each pixel has one class. It needs `num_classes` or `class_names`."""

    target_type = Mask
    scores = Softmax
    labels = "pixels"
    chief_figure = "iou"
    chief_metric = "val_miou"

    type: Literal["segmentation"] = "segmentation"
    ignore_label: int | None = 255  # the value of pixels that count in neither loss nor metrics

    def check(self) -> None:
        super().check()
        if self.num_classes is None:
            raise InputError("Add the required key task.num_classes, or task.class_names.")
        if self.ignore_label == 255 < self.num_classes:
            raise InputError(
                f"ignore_label is 255, which is one of the {self.num_classes} classes. "
                "Set it to the value that your masks use, or to null."
            )

    def served(self, logits: Tensor, names: Tensor) -> dict[str, Tensor]:
        return {"mask": Softmax.decide(logits)}

    def show(self, label: np.ndarray, names: Sequence[str]) -> np.ndarray:
        return label
