"""What an evaluation measures: a file for each metric, and an entry in `METRICS`."""

from dbx_lib.tasks.metrics.accuracy import Accuracy, ExactMatch, Top5Accuracy
from dbx_lib.tasks.metrics.base import ClassCounts, Metric
from dbx_lib.tasks.metrics.confusion import Confusion
from dbx_lib.tasks.metrics.f1 import F1, Dice
from dbx_lib.tasks.metrics.iou import IoU
from dbx_lib.tasks.metrics.loss import MeanLoss
from dbx_lib.tasks.metrics.ranking import Ranking

METRICS: dict[str, Metric] = {
    "loss": MeanLoss(),
    "accuracy": Accuracy(),
    "exact_match": ExactMatch(),
    "top5_accuracy": Top5Accuracy(),
    "iou": IoU(),
    "dice": Dice(),
    "f1": F1(),
    "ranking": Ranking(),
    "class_counts": ClassCounts(),
    "confusion": Confusion(),
}
