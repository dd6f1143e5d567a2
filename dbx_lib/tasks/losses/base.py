"""The Loss seam: a sum and a count for each example, so that any worker count gives one mean."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from dbx_lib.config.schema import NonNegative, Settings
from dbx_lib.tasks.metrics.base import CLASS_KINDS
from dbx_lib.tasks.scores import by_example, is_counted
from dbx_lib.tasks.tensors import Tensor, tf


class Weighting(NamedTuple):
    """The experiment's `label_smoothing` and `class_weights`."""

    smoothing: float = 0.0
    class_weights: Tensor = None


@dataclass(frozen=True, kw_only=True)
class Loss(Settings):
    """The keys of every loss."""

    kinds: ClassVar[tuple[str, ...] | None] = (
        CLASS_KINDS  # of the targets that it suits; None is any
    )
    takes_weighting: ClassVar[bool] = False

    weight: NonNegative = 1.0  # what this loss is multiplied by before the losses are summed

    def sums(self, scores: Any, weighting: Weighting) -> Tensor:
        """From the task's `Outputs`, for each example. None may depend on another."""
        raise TypeError(f"{type(self).__name__} does not define sums().")

    def counts(self, labels: Tensor) -> Tensor:
        """For each example. The ranks pool these before the forward pass, to divide the sums by."""
        return by_example(is_counted(labels))

    def loaded(self) -> Self:
        """With any code of the user's as a function, which travels to ranks that lack its file."""
        return self


@dataclass(frozen=True, kw_only=True)
class PictureLoss(Loss):
    """A mean over the pictures that have a label."""

    def counts(self, labels: Tensor) -> Tensor:
        return tf.sign(super().counts(labels))


def as_rows(values: Tensor) -> Tensor:
    return tf.reshape(values, [-1, math.prod(values.shape[1:])])
