"""Plain cross-entropy, whatever the training loss is, so that any two runs can be compared."""

from dbx_lib.tasks.metrics.base import Mean
from dbx_lib.tasks.scores import Scores
from dbx_lib.tasks.tensors import Tensor


class MeanLoss(Mean):
    name = "loss"
    meaning = "the mean cross-entropy of the {labels}; lower is better"

    def of_labels(self, scores: Scores) -> Tensor:
        return scores.cross_entropies()
