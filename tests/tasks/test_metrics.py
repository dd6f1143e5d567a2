from typing import get_args

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as reference

from dbx_lib.tasks import AnyTask, Classification, Multilabel, Segmentation
from dbx_lib.tasks.metrics import METRICS


def values_of(task, *batches):
    metrics = task.metrics(task.num_classes).values()
    sums = (sum(m.sums(task.scores(*batch)).numpy() for batch in batches) for m in metrics)
    return {n: v for m, own in zip(metrics, sums, strict=True) for n, v in m.values(own).items()}


def test_every_metric_adds_up_in_a_graph_however_the_examples_are_batched(task, logits, labels):
    suited = task.metrics(task.num_classes)
    signature = [tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in (logits, labels)]

    @tf.function(input_signature=signature, autograph=False)
    def sums(*batch):
        return {key: metric.sums(task.scores(*batch)) for key, metric in suited.items()}

    whole, counted = sums(logits, labels), np.arange(11) != 2
    parts = [sums(logits[part], labels[part]) for part in np.s_[:0, :3, 3:]]
    for key, metric in suited.items():
        assert whole[key].dtype == tf.float64 and whole[key].numpy().any(), key
        np.testing.assert_allclose(sum(part[key] for part in parts), whole[key], err_msg=key)
        np.testing.assert_allclose(sums(logits[counted], labels[counted])[key], whole[key])
        assert [*metric.values(whole[key].numpy())] == metric.names(task.num_classes)
    assert [f"val_{name}" for name in values_of(task, (logits, labels))] == task.metric_names()


def test_every_metric_is_measured_by_some_task():
    assert {key for task in get_args(AnyTask) for key in task(num_classes=2).metrics(2)} == {
        *METRICS
    }


def test_miou_comes_from_pooled_counts():
    first = np.eye(3)[[[[0, 0, 0, 0]]]], np.int32([[[0, 0, 0, 0]]])
    second = np.eye(3)[[[[0, 0, 1, 1]]]], np.int32([[[0, 1, 1, 1]]])
    found = values_of(Segmentation(num_classes=3), first, second)
    del found["loss"]
    assert found == pytest.approx({"accuracy": 7 / 8, "miou": 0.75, "iou_0": 5 / 6, "iou_1": 2 / 3})


def test_a_class_that_is_only_predicted_counts_and_ignored_pixels_do_not():
    found = values_of(Segmentation(num_classes=3), (np.eye(3)[[0, 2, 1]], np.int32([0, 0, -1])))
    del found["loss"]
    assert found == {"accuracy": 0.5, "miou": 0.25, "iou_0": 0.5, "iou_2": 0.0}


def test_the_ignored_label_is_no_class_even_where_it_is_predicted():
    truth = np.int32([1] * 100 + [2] * 100)
    found = values_of(
        Segmentation(num_classes=3, ignore_label=0), (np.eye(3)[[0, *truth[1:]]], truth)
    )
    assert (found["miou"], found["iou_1"], "iou_0" in found) == (0.995, 0.99, False)


def test_a_model_that_says_nothing_is_right_for_only_five_classes():
    scores = Classification.scores(tf.zeros((8, 8)), tf.range(8))
    assert METRICS["top5_accuracy"].of_labels(scores).numpy().tolist() == [1] * 5 + [0] * 3


def test_multilabel_metrics_are_scikit_learns_over_the_classes_that_occur():
    random = np.random.RandomState(0)
    logits, truth = random.randn(50, 5).astype(np.float32), random.randint(2, size=(50, 5))
    logits[:, 4], truth[:, 3:] = -1, 0  # one class is only predicted, and one is nowhere
    assert values_of(Multilabel(num_classes=5), (logits, truth.astype(np.int32))) == pytest.approx(
        {
            "loss": reference.log_loss(truth.ravel(), 1 / (1 + np.exp(-logits.ravel()))),
            "accuracy": 1 - reference.hamming_loss(truth, logits > 0),
            "f1": reference.f1_score(truth[:, :4], logits[:, :4] > 0, average="macro"),
        }
    )
