"""The pairs of classes that a model takes for one another most often."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dbx_lib.training.jobs import Evaluation


class Confusion(NamedTuple):
    truth: int
    prediction: int
    times: int
    share: float  # of the true class


def frequent_confusions(evaluation: Evaluation, most: int) -> list[Confusion]:
    """Where a picture has several classes, each that is missed pairs with each that is added."""
    if "confusion" in evaluation.sums:
        pairs = sparse.coo_matrix(evaluation.sums["confusion"])
    else:
        assert evaluation.records
        right, true, said = evaluation.records.class_counts()
        pairs = ((true - right).T @ (said - right)).tocoo()
    wrong = np.flatnonzero((pairs.row != pairs.col) & (pairs.data > 0))
    order = wrong[np.lexsort((pairs.col[wrong], pairs.row[wrong], -pairs.data[wrong]))][:most]
    wholes = evaluation.sums["class_counts"][1]
    return [
        Confusion(int(truth), int(said), int(times), float(times / wholes[truth]))
        for truth, said, times in zip(
            pairs.row[order], pairs.col[order], pairs.data[order], strict=True
        )
    ]
