"""A loss of the user's own."""

import inspect
from dataclasses import dataclass, replace
from typing import Any, Self

from dbx_lib.config.functions import FunctionSetting, find_function
from dbx_lib.errors import InputError
from dbx_lib.tasks.losses.base import Loss, Weighting
from dbx_lib.tasks.scores import Outputs, by_example
from dbx_lib.tasks.tensors import Tensor, tf

_CONTRACT = "Write function(labels, logits), and return a loss for each label or each picture."


@dataclass(frozen=True, kw_only=True)
class OwnLoss(Loss):
    """A function of your own, written with TensorFlow's or Keras' operations."""

    kinds = None

    function: FunctionSetting  # `file.py:function`, which takes labels and logits

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        return cls(function=value) if callable(value) else None

    def loaded(self) -> Self:
        function = find_function(self.function, "loss's function")
        try:
            inspect.signature(function).bind("labels", "logits", **_extras(function, None))
        except TypeError as error:
            raise InputError(
                f"The loss {_name(function)} cannot be called: {error}. {_CONTRACT}"
            ) from None
        return replace(self, function=function)

    def sums(self, scores: Outputs, weighting: Weighting) -> Tensor:
        assert callable(self.function)
        name, counted = _name(self.function), scores.counted
        labels = tf.where(counted > 0, scores.labels, 0)  # any will do, since its loss is dropped
        is_row = len(labels.shape) == len(scores.logits.shape)
        labels = tf.cast(labels, tf.float32 if is_row else tf.int32)
        extras = _extras(self.function, counted)
        losses = tf.cast(self.function(labels, scores.logits, **extras), tf.float32)
        if losses.shape.rank and losses.shape.is_compatible_with(counted.shape):
            return by_example(tf.where(counted > 0, losses, 0.0))
        if losses.shape.rank != 1 or not losses.shape.is_compatible_with(counted.shape[:1]):
            raise InputError(
                f"The loss {name} returned the shape {losses.shape} for labels of the shape "
                f"{counted.shape}. {_CONTRACT} Do not average over the batch, of which a worker "
                "has only a part; give a Keras loss reduction=None."
            )
        if len(counted.shape) > 2 and not extras:
            raise InputError(
                f"The loss {name} returned one value for each picture, so ignored and padded "
                "pixels would count. Add the argument `counted`, which is 0 there, and use it."
            )
        return tf.where((counts := by_example(counted)) > 0, counts * losses, 0.0)


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _extras(function: Any, counted: Tensor) -> dict[str, Tensor]:
    return {"counted": counted} if "counted" in inspect.signature(function).parameters else {}
