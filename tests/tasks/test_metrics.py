import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, logsumexp
from sklearn import metrics as reference

from dbx_lib.errors import InputError
from dbx_lib.tasks import Classification, Detection, Multilabel, Regression, Segmentation
from dbx_lib.tasks.metrics import METRICS
from tests.graphs import operations_on_values_of, stays_on_gpu


def values_of(task, *batches, first_edition=False):
    metrics = task.metrics(task.num_classes, first_edition=first_edition).values()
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
    meanings = task.meanings(list("abcdefg"))
    assert [name for name, words in meanings.items() if words] == task.metric_names()


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build lists no GPU kernels")
def test_no_metric_takes_logits_or_decisions_off_a_gpu(task, logits, labels):
    def sums(*batch):
        return [metric.sums(task.scores(*batch)) for metric in task.metrics(7).values()]

    graph = tf.function(sums, autograph=False).get_concrete_function(logits, labels).graph
    operations = [*operations_on_values_of(graph.inputs[0])]
    assert "UnsortedSegmentSum" in {op.type for op in operations}
    assert [op.name for op in operations if not stays_on_gpu(op)] == []
    # Under `deterministic`, these refuse a GPU or go to the host.
    assert [op.name for op in operations if "Bincount" in op.type or "Scatter" in op.type] == []


def test_every_metric_is_measured_by_some_task():
    assert {
        key
        for task in (
            Regression(),
            *(t(num_classes=6) for t in (Classification, Multilabel, Segmentation, Detection)),
        )
        for key in (*task.metrics(6), task.step_metric)
    } == {*METRICS}


def test_miou_comes_from_pooled_counts():
    first = np.eye(3)[[[[0, 0, 0, 0]]]], np.int32([[[0, 0, 0, 0]]])
    second = np.eye(3)[[[[0, 0, 1, 1]]]], np.int32([[[0, 1, 1, 1]]])
    found = values_of(Segmentation(num_classes=3), first, second)
    del found["loss"]
    assert found.pop("dice") == pytest.approx((10 / 11 + 4 / 5) / 2)
    assert found == pytest.approx({"accuracy": 7 / 8, "miou": 0.75, "iou_0": 5 / 6, "iou_1": 2 / 3})


def test_a_class_that_is_only_predicted_is_in_no_mean_and_nor_are_ignored_pixels():
    task, batch = Segmentation(num_classes=3), (np.eye(3)[[0, 2, 1]], np.int32([0, 0, -1]))
    found = values_of(task, batch)
    del found["loss"]
    assert found == {"accuracy": 0.5, "miou": 0.5, "iou_0": 0.5, "dice": 2 / 3}

    found = values_of(task, batch, first_edition=True)
    del found["loss"]
    assert found == {"accuracy": 0.5, "miou": 0.25, "iou_0": 0.5, "iou_2": 0.0, "dice": 1 / 3}


def test_the_ignored_label_is_no_class_even_where_it_is_predicted():
    truth = np.int32([1] * 100 + [2] * 100)
    found = values_of(
        Segmentation(num_classes=3, ignore_label=0), (np.eye(3)[[0, *truth[1:]]], truth)
    )
    assert (found["miou"], found["iou_1"], "iou_0" in found) == (0.995, 0.99, False)


def test_a_figure_that_cannot_fail_is_measured_only_in_the_first_edition():
    task, batch = Classification(num_classes=5), (np.eye(5)[[0, 0, 0, 1]], np.int32([0, 0, 0, 0]))
    now, first = (values_of(task, batch, first_edition=is_first) for is_first in (False, True))
    assert now.keys() == {"loss", "accuracy", "f1"} and now["f1"] == 6 / 7
    assert first == now | {"f1": 3 / 7, "top5_accuracy": 1, "map": 1}
    with pytest.raises(InputError, match="val_top5_accuracy is not measured for 5 classes"):
        task.check_monitor("val_top5_accuracy", 5)
    task.check_monitor("val_top5_accuracy", 6)


def test_an_ignored_answer_does_not_spoil_a_pictures_exact_match():
    batch = np.float32([[1, 1], [1, 1], [1, 1]]), np.int32([[1, -1], [1, 0], [-1, -1]])
    assert values_of(Multilabel(num_classes=2), batch)["exact_match"] == 0.5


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
            "f1": reference.f1_score(truth[:, :3], logits[:, :3] > 0, average="macro"),
            "exact_match": reference.accuracy_score(truth, logits > 0),
            "auc": reference.roc_auc_score(truth[:, :3], logits[:, :3]),
            "map": reference.average_precision_score(truth[:, :3], logits[:, :3]),
        }
    )


@pytest.mark.parametrize(("classes", "tolerance"), [(2, 1e-3), (16, 1e-3), (1000, 1e-2)])
@pytest.mark.parametrize("spread", [0.3, 3, 15])
def test_binned_scores_are_near_scikit_learns(classes, tolerance, spread):
    random, truth = np.random.RandomState(0), np.arange(max(2000, 5 * classes), dtype="i") % classes
    logits = np.float32(spread * (random.randn(len(truth), classes) + 2 * np.eye(classes)[truth]))
    logs = logits - logsumexp(np.float64(logits), axis=1, keepdims=True)
    found, own = (
        values_of(Classification(num_classes=classes), (logits, truth)),
        np.eye(classes)[truth],
    )
    assert found["auc"] == pytest.approx(reference.roc_auc_score(own, logs), abs=tolerance)
    assert found["map"] == pytest.approx(
        reference.average_precision_score(own, logs), abs=tolerance
    )
    assert found["f1"] == pytest.approx(
        reference.f1_score(truth, logits.argmax(1), average="macro")
    )


def test_the_best_threshold_of_each_label_gives_its_highest_f1():
    random, task = np.random.RandomState(0), Multilabel(num_classes=4)
    truth = np.int32(random.rand(300, 4) < [0.5, 0.05, 0.9, 0])
    logits = np.float32(random.randn(300, 4) + 2 * truth - [0, 4, 1, 0])
    *best, absent = task.thresholds(
        {"ranking": METRICS["ranking"].sums(task.scores(logits, truth)).numpy()}
    )
    for (threshold, f1), own, chances in zip(best, truth.T, expit(logits.T), strict=False):
        precision, recall, _ = reference.precision_recall_curve(own, chances)
        assert f1 == pytest.approx(np.max(2 * precision * recall / (precision + recall + 1e-12)))
        assert f1 == pytest.approx(reference.f1_score(own, chances > threshold))
    assert absent is None
