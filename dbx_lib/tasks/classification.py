"""One class for each picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dbx_lib.targets.classes import OneClass
from dbx_lib.tasks.base import ClassTask
from dbx_lib.tasks.scores import Softmax
from dbx_lib.tasks.tensors import Tensor, tf


@dataclass(frozen=True, kw_only=True)
class Classification(ClassTask):
    """Each picture has one class."""

    target_type = OneClass
    scores = Softmax
    labels = "pictures"
    chief_metric = "val_accuracy"

    type: Literal["classification"] = "classification"

    def served(self, logits: Tensor, names: Tensor) -> dict[str, Tensor]:
        index = tf.argmax(logits, axis=-1)
        chosen = {"class_index": index, "class_name": tf.gather(names, index)}
        return {"probabilities": Softmax.probabilities(logits)} | chosen

    def show(self, label: np.ndarray, names: Sequence[str]) -> str:
        return names[int(label)]
