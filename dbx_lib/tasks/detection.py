"""Any number of boxes in each picture, each with a class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from dbx_lib.config.schema import Count, Must, Share, at_most
from dbx_lib.errors import InputError
from dbx_lib.specs import Size
from dbx_lib.targets import Target
from dbx_lib.targets.boxes import CLASS, CORNERS, SCORE, Boxes, Outlines
from dbx_lib.tasks.base import ClassTask
from dbx_lib.tasks.cells import Cells
from dbx_lib.tasks.losses.base import Loss
from dbx_lib.tasks.losses.boxes import BoxLoss
from dbx_lib.tasks.metrics import Metric
from dbx_lib.tasks.metrics.boxes import THRESHOLD, best_box_thresholds
from dbx_lib.tasks.metrics.matching import OUTCOME, USUAL_THRESHOLD, WIDTH, Matches, Outcome, unpack
from dbx_lib.tasks.scores import Judged
from dbx_lib.tasks.suppression import final_boxes, sure_boxes
from dbx_lib.tasks.tensors import Tensor, tf


@dataclass(frozen=True, kw_only=True)
class Detection(ClassTask):
    """Each picture has any number of boxes, or none."""

    target_type = Boxes
    scores = Cells
    usual_loss = BoxLoss()
    labels = "boxes"
    plain_loss = "squared error in the scores"
    step_metric = "box_iou"
    chief_metric = "val_ap"
    chief_figure = "ap"
    class_metric = "val_ap_"
    chosen = (THRESHOLD,)
    unshown = (*ClassTask.unshown, "ap_", *chosen)

    type: Literal["detection"] = "detection"
    # By default, as many as the training data has. The background is no class.
    num_classes: Annotated[Count, at_most(10_000)] | None = None
    # The classes in order, which also gives their number.
    class_names: (
        Annotated[tuple[str, ...], Must("one or more names", lambda n: bool(n) and all(n))] | None
    ) = None
    suppression_iou: Share = 0.5  # boxes of a class that overlap by more become one
    # The most boxes for one input. By default 100, or twice the most that a training example has.
    max_boxes: Annotated[Count, at_most(100_000)] | None = None

    def check_fits(self, loss: Loss) -> None:
        if loss.kinds is None:
            raise InputError("Detection takes no loss of your own. Remove it.")
        super().check_fits(loss)

    def describe_wrong_end(self, activation: str, outputs: np.ndarray, room: float) -> str | None:
        if (outputs[..., 6:8] > 0).all() and (outputs[..., 4:8] == outputs[:1, :, 4:8]).all():
            return None
        return "does not end as a detector does. Build it with dbx_lib.models.detector."

    def final(self, logits: Tensor, target: Target) -> Tensor:
        assert isinstance(target, Boxes)
        return final_boxes(logits, self.suppression_iou, self.max_boxes or target.most_found)

    def judge(self, answers: Tensor, labels: Tensor, target: Target) -> Judged:
        return Matches(answers, labels, target)

    def report_metrics(self, classes: int) -> dict[str, Metric]:
        return {}

    def thresholds(self, sums: Mapping[str, np.ndarray]) -> list[tuple[float, float] | None]:
        return best_box_thresholds(sums["ap"])

    def kept_thresholds(self, metrics: Mapping[str, float], classes: int) -> list[float]:
        return [metrics.get(f"val_{THRESHOLD}{n}", USUAL_THRESHOLD) for n in range(classes)]

    def absent(self, sums: Mapping[str, np.ndarray], classes: int) -> list[int]:
        _, entries = unpack(sums["ap"])
        held = entries[entries[:, OUTCOME] == Outcome.LABELLED, CLASS]
        return np.setdiff1d(np.arange(classes), held).tolist()

    def shared_details(
        self, details: np.ndarray, numbers: Sequence[int], classes: int
    ) -> np.ndarray:
        (places := np.full(classes + 1, np.nan))[list(numbers)] = range(len(numbers))
        entries = details.reshape(-1, WIDTH).copy()
        entries[:, CLASS] = places[np.nan_to_num(entries[:, CLASS], nan=classes).astype(int)]
        return entries.reshape(details.shape)

    def decided(
        self, found: Tensor, thresholds: Sequence[float], size: Tensor
    ) -> dict[str, Tensor]:
        """What an export returns, from the `final` boxes of pictures of that height and width."""
        found, size = sure_boxes(found, thresholds), tf.cast(size, tf.float32)
        sides = tf.stack([size[..., 1], size[..., 0]] * 2, axis=-1)
        return {
            "boxes": found[..., CORNERS] * tf.reshape(sides, [-1, 1, 4]),
            "scores": found[..., SCORE],
            "class_indices": tf.cast(found[..., CLASS], tf.int32),
            "count": tf.reduce_sum(tf.cast(found[..., CLASS] >= 0, tf.int32), axis=1),
        }

    def converted(
        self, logits: Tensor, target: Target, thresholds: Sequence[float], size: Size
    ) -> dict[str, Tensor]:
        return self.decided(self.final(logits, target), thresholds, tf.constant(size))

    def is_mistake(self, truth: np.ndarray, prediction: np.ndarray) -> bool:
        return False  # no box is exact

    def show(self, label: np.ndarray, names: Sequence[str]) -> Outlines:
        scores = label[:, SCORE]
        return Outlines(
            label[(label[:, CLASS] >= 0) & ((scores == 0) | (scores >= USUAL_THRESHOLD))]
        )
