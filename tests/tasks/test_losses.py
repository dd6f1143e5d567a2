"""What every loss in `AnyLoss` that is for classes must do, and each one's values."""

from typing import get_args

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import jaccard_score

from dbx_lib.errors import InputError
from dbx_lib.experiment.changes import fixed_settings
from dbx_lib.experiment.definition import load_experiment, to_record
from dbx_lib.specs import Batch
from dbx_lib.tasks import Multilabel, Segmentation
from dbx_lib.tasks.losses import AnyLoss, OwnLoss
from dbx_lib.training.objective import Objective

FOR_CLASSES = [loss for loss in get_args(AnyLoss) if loss.kinds is None or "class" in loss.kinds]


def own_cross_entropy(labels, logits):
    if labels.dtype.is_floating:
        return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
    assert labels.dtype == tf.int32
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def experiment_with(task, loss, **keys):
    plain = {"task": task, "model": {"builder": "unused.py:build"}, "image_size": 4, "epochs": 1}
    plain |= {"train_data": {"type": "arrays", "path": "unused"}, "optimizer": "sgd"}
    return load_experiment(plain | {"global_batch_size": 11, "loss": loss} | keys)


def loss_and_gradient(task, loss, logits, labels, shares=(slice(None),), weights=None, **keys):
    """Summed over the shares of the batch, as the ranks do it."""
    objective, logits = (
        Objective(experiment_with(task, loss, **keys), task.target, weights),
        tf.constant(logits),
    )
    batches = [Batch(logits[share], tf.constant(labels[share])) for share in shares]
    counts = sum(map(objective.counts, batches))
    with tf.GradientTape() as tape:
        tape.watch(logits)
        pairs = zip(shares, batches, strict=True)
        total = sum(objective([logits[share]], batch, counts)[0] for share, batch in pairs)
    return float(total), tape.gradient(total, logits).numpy()


@pytest.fixture(params=FOR_CLASSES, ids=lambda loss: loss.__name__)
def loss(request):
    return OwnLoss(function=own_cross_entropy) if request.param is OwnLoss else request.param()


def test_any_sharing_of_the_batch_gives_one_loss_and_gradient(task, loss, logits, labels):
    whole, gradient = loss_and_gradient(task, loss, logits, labels)
    parts, summed = loss_and_gradient(task, loss, logits, labels, np.s_[:2, 2:3, 3:])
    assert parts == pytest.approx(whole) and whole > 0
    np.testing.assert_allclose(summed, gradient, atol=1e-7)
    assert gradient.any() and not gradient[labels < 0].any()
    assert loss_and_gradient(task, loss, logits - 5 * gradient, labels)[0] < whole


def test_ignored_examples_change_nothing(task, loss, logits, labels):
    kept = np.arange(len(labels)) != 2
    without = loss_and_gradient(task, loss, logits[kept], labels[kept])[0]
    assert loss_and_gradient(task, loss, logits, labels)[0] == pytest.approx(without)
    nothing, gradient = loss_and_gradient(task, loss, logits, np.full_like(labels, -1))
    assert nothing == 0 and not gradient.any()


def test_right_answers_cost_nothing_and_xla_compiles_the_loss(task, loss, logits, labels):
    sure = np.where(task.target.dense(labels), 30, -30).astype(np.float16)
    assert loss_and_gradient(task, loss, sure, labels)[0] == pytest.approx(0, abs=1e-6)
    objective, batch = (
        Objective(experiment_with(task, loss), task.target, None),
        Batch(logits, labels),
    )
    compiled = tf.function(
        lambda b: objective([b.images], b, objective.counts(b)), jit_compile=True
    )
    assert float(compiled(batch)[0]) == pytest.approx(
        loss_and_gradient(task, loss, *batch[:2])[0], 1e-5
    )


def test_the_graph_optimizer_keeps_the_gradient(task, loss, logits, labels):
    objective = Objective(experiment_with(task, loss), task.target, None)

    @tf.function(autograph=False)
    def gradient(batch):
        with tf.GradientTape() as tape:
            tape.watch(batch.images)
            total, _ = objective([batch.images], batch, objective.counts(batch))
        return tape.gradient(total, batch.images)

    _, wanted = loss_and_gradient(task, loss, logits, labels)
    np.testing.assert_allclose(gradient(Batch(logits, labels)), wanted, atol=1e-7)


def test_a_list_of_losses_is_their_weighted_sum(task, logits, labels):
    plain, dice, own, both = (
        loss_and_gradient(task, loss, logits, labels)[0]
        for loss in (
            *("cross_entropy", {"name": "dice"}, own_cross_entropy),
            ["cross_entropy", {"name": "dice", "weight": 0.5}],
        )
    )
    assert (own, both) == pytest.approx((plain, plain + dice / 2))


def test_dice_is_a_mean_over_pictures_and_classes():
    chances = np.float32([[[[0.75, 0.25], [0.5, 0.5], [0.1, 0.9]]]] * 2)
    labels = np.int32([[[0, 1, -1]], [[0, -1, -1]]])
    first = (2 * 0.75 + 1) / (1.25 + 1 + 1), (2 * 0.5 + 1) / (0.75 + 1 + 1)
    second = (2 * 0.75 + 1) / (0.75 + 1 + 1), 1 / (0.25 + 1)
    found, _ = loss_and_gradient(Segmentation(num_classes=2), "dice", np.log(chances), labels)
    assert found == pytest.approx(1 - np.mean([first, second]))


def test_binary_cross_entropy_is_smoothed_as_in_keras_and_weights_the_positives():
    random, task = np.random.RandomState(0), Multilabel(num_classes=3)
    logits, labels = (
        random.randn(5, 3).astype(np.float32),
        random.randint(2, size=(5, 3), dtype="i"),
    )
    smoothed, _ = loss_and_gradient(task, "cross_entropy", logits, labels, label_smoothing=0.2)
    assert smoothed == pytest.approx(
        float(keras.losses.BinaryCrossentropy(True, 0.2)(labels, logits))
    )
    weights = np.float32([1, 2, 5])
    weighted, _ = loss_and_gradient(task, "cross_entropy", logits, labels, weights=weights)
    expected = tf.nn.weighted_cross_entropy_with_logits(np.float32(labels), logits, weights)
    assert weighted == pytest.approx(np.mean(expected))


def test_an_own_loss_may_give_a_value_for_each_picture(task, logits, labels):
    def of_pictures(labels, logits, counted):
        losses, axes = counted * own_cross_entropy(labels, logits), range(1, labels.shape.rank)
        return tf.reduce_sum(losses, axes) / tf.maximum(tf.reduce_sum(counted, axes), 1)

    found, expected = (
        loss_and_gradient(task, x, logits, labels) for x in (of_pictures, "cross_entropy")
    )
    assert found[0] == pytest.approx(expected[0])
    np.testing.assert_allclose(found[1], expected[1], atol=1e-7)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda labels, logits: tf.reduce_mean(logits), "Do not average over the batch"),
        (lambda labels, logits: logits, r"returned the shape \(2, 3, 3, 2\)"),
        (lambda labels, logits: tf.reduce_mean(logits, [1, 2, 3]), "Add the argument `counted`"),
        (lambda logits: logits, "cannot be called: too many positional arguments"),
    ],
)
def test_an_own_loss_that_cannot_be_shared_out_is_refused(function, message):
    logits, labels = np.zeros((2, 3, 3, 2), np.float32), np.zeros((2, 3, 3), np.int32)
    with pytest.raises(InputError, match=message):
        loss_and_gradient(
            Segmentation(num_classes=2), OwnLoss(function=function).loaded(), logits, labels
        )


@pytest.mark.parametrize(
    ("loss", "keys", "message"),
    [
        ("dise", {}, "Did you mean 'dice'"),
        ([], {}, "one or more losses"),
        ({"name": "dice", "weight": 0}, {}, "a weight above 0"),
        ({"name": "dice", "weight": -1}, {}, "loss.0.weight must be 0 or more"),
        ("dice", {"label_smoothing": 0.1}, "label_smoothing is for cross_entropy"),
        ("dice", {"class_weights": [1, 2]}, "class_weights is for cross_entropy"),
    ],
)
def test_a_loss_that_would_not_do_what_it_says_is_refused(loss, keys, message):
    with pytest.raises(InputError, match=message):
        experiment_with("classification", loss, **keys)


def test_a_resume_may_move_a_loss_but_not_change_its_weight():
    def fixed(function, weight):
        loss = {"function": function, "weight": weight}
        return fixed_settings(to_record(experiment_with("classification", loss)))

    assert fixed("a.py:mine", 1) == fixed(own_cross_entropy, 1) != fixed("a.py:mine", 2)
    released = to_record(experiment_with("classification", "cross_entropy"))
    assert fixed_settings({k: v for k, v in released.items() if k != "loss"}) == fixed_settings(
        released
    )


CHANCES = np.float32([[[[0.8, 0.2], [0.4, 0.6], [0.3, 0.7], [0.5, 0.5]]]])
LABELS = np.int32([[[0, 0, 1, -1]]])
SURENESS = np.array([0.8, 0.4, 0.7])


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("focal", np.mean((1 - SURENESS) ** 2 * -np.log(SURENESS))),
        ({"name": "focal", "gamma": 0}, np.mean(-np.log(SURENESS))),
        # Class 0 has 1.2 right, 0.3 too much and 0.8 missed; class 1 has 0.7, 0.8 and 0.3.
        ("tversky", 1 - (2.2 / (2.2 + 0.09 + 0.56) + 1.7 / (1.7 + 0.24 + 0.21)) / 2),
        # By falling error, 1 - IoU goes 1/2, 2/3, 1 for class 0, and 1/2, 1, 1 for class 1.
        ("lovasz", ((0.6 / 2 + 0.3 / 6 + 0.2 / 3) + (0.6 / 2 + 0.3 / 2)) / 2),
        ("ohem", -np.log(0.4)),
        ({"name": "ohem", "keep": 0.5}, -np.log(0.4 * 0.7) / 2),
    ],
)
def test_a_loss_has_the_value_of_its_formula(loss, expected):
    found, _ = loss_and_gradient(Segmentation(num_classes=2), loss, np.log(CHANCES), LABELS)
    assert found == pytest.approx(expected, rel=1e-5)


def test_for_sure_answers_lovasz_is_one_minus_the_iou_of_the_classes_that_are_there():
    truth, said = np.random.RandomState(0).randint(3, size=(2, 1, 9, 9), dtype=np.int32)
    found, _ = loss_and_gradient(
        Segmentation(num_classes=4), "lovasz", 99 * np.eye(4, dtype="f")[said], truth
    )
    assert found == pytest.approx(1 - jaccard_score(truth.ravel(), said.ravel(), average="macro"))


def test_focal_is_keras_for_several_labels():
    random = np.random.RandomState(0)
    logits, labels = random.randn(5, 3).astype("f"), random.randint(2, size=(5, 3), dtype="i")
    expected = keras.losses.BinaryFocalCrossentropy(from_logits=True)(labels, logits)
    assert loss_and_gradient(Multilabel(num_classes=3), "focal", logits, labels)[
        0
    ] == pytest.approx(float(expected))
