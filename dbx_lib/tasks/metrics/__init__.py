"""What an evaluation measures: each metric has an entry in `METRICS`."""

from dbx_lib.tasks.metrics.base import ClassCounts, MeanLoss, Metric
from dbx_lib.tasks.metrics.boxes import AveragePrecision, BoxIoU
from dbx_lib.tasks.metrics.classes import (
    F1,
    Accuracy,
    Confusion,
    Dice,
    ExactMatch,
    IoU,
    Top5Accuracy,
)
from dbx_lib.tasks.metrics.ranking import Ranking
from dbx_lib.tasks.metrics.values import MAE, R2, RMSE, MedianError

METRICS: dict[str, Metric] = {
    "loss": MeanLoss(),
    "accuracy": Accuracy(),
    "exact_match": ExactMatch(),
    "top5_accuracy": Top5Accuracy(),
    "iou": IoU(),
    "dice": Dice(),
    "f1": F1(),
    "ranking": Ranking(),
    "mae": MAE(),
    "rmse": RMSE(),
    "r2": R2(),
    "median_error": MedianError(),
    "ap": AveragePrecision(),
    "box_iou": BoxIoU(),
    "class_counts": ClassCounts(),
    "confusion": Confusion(),
}
