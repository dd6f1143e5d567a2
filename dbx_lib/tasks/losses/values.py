"""The losses of regression. An error is counted in deviations of the training labels."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from dbx_lib.config.schema import Positive, at_most
from dbx_lib.tasks.losses.base import Loss, Weighting
from dbx_lib.tasks.scores import by_example
from dbx_lib.tasks.tensors import Tensor, tf


@dataclass(frozen=True, kw_only=True)
class MSE(Loss):
    """The mean squared error, by which a model learns the mean of what a picture may have."""

    kinds = ("values",)

    name: Literal["mse"] = "mse"

    def sums(self, scores: Any, weighting: Weighting) -> Tensor:
        return by_example(tf.square(scores.standardised))


@dataclass(frozen=True, kw_only=True)
class MAE(Loss):
    """The mean absolute error, by which a model learns the median, and minds wrong labels less."""

    kinds = ("values",)

    name: Literal["mae"] = "mae"

    def sums(self, scores: Any, weighting: Weighting) -> Tensor:
        return by_example(tf.abs(scores.standardised))


@dataclass(frozen=True, kw_only=True)
class Huber(Loss):
    """Half the squared error up to `delta`, and a straight line beyond it."""

    kinds = ("values",)

    name: Literal["huber"] = "huber"
    delta: Annotated[Positive, at_most(1_000)] = 1.0  # in deviations of the training labels

    def sums(self, scores: Any, weighting: Weighting) -> Tensor:
        errors = tf.abs(scores.standardised)
        near = tf.minimum(errors, self.delta)
        return by_example(near * (errors - near / 2))
