"""The loss of detection."""

from dataclasses import dataclass
from typing import Annotated, Literal

from dbx_lib.config.schema import NonNegative, at_most
from dbx_lib.tasks.cells import Cells, count_boxes, is_labelled
from dbx_lib.tasks.losses.base import Loss, Weighting
from dbx_lib.tasks.scores import by_example
from dbx_lib.tasks.tensors import Tensor, tf


@dataclass(frozen=True, kw_only=True)
class BoxLoss(Loss):
    """The quality focal loss of the scores and the GIoU loss of the corners, for each box."""

    kinds = ("boxes",)

    name: Literal["boxes"] = "boxes"
    corners: Annotated[NonNegative, at_most(1_000)] = 2.0  # their weight against the scores

    def sums(self, scores: Cells, weighting: Weighting) -> Tensor:
        return by_example(scores.class_losses()) + self.corners * by_example(scores.box_losses())

    def counts(self, labels: Tensor) -> Tensor:
        """A picture without boxes counts as one, since its background is learned too."""
        return tf.maximum(count_boxes(labels), is_labelled(labels))
