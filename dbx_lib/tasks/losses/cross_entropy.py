"""The usual loss."""

from dataclasses import dataclass
from typing import Literal

from dbx_lib.tasks.losses.base import Loss, Weighting
from dbx_lib.tasks.scores import Scores, by_example
from dbx_lib.tasks.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Loss):
    """The mean cross-entropy of all labels. For `multilabel` it is binary."""

    takes_weighting = True

    name: Literal["cross_entropy"] = "cross_entropy"

    def sums(self, scores: Scores, weighting: Weighting) -> Tensor:
        return by_example(scores.cross_entropies(*weighting))
