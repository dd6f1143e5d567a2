"""Each part of the recipe, against arithmetic done by hand, in one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dbx_lib.experiment.definition import load_experiment
from dbx_lib.launch.worker import Worker
from dbx_lib.specs import Batch
from dbx_lib.targets.classes import OneClass
from dbx_lib.training import updater as updating
from dbx_lib.training.objective import Objective
from dbx_lib.training.step import TrainingStep
from dbx_lib.training.updater import Updater

RANDOM = np.random.RandomState(0)
IMAGES, LABELS = (
    RANDOM.randint(256, size=(3, 16, 2, 2, 3), dtype=np.uint8),
    RANDOM.randint(3, size=(3, 16), dtype=np.int32),
)


def experiment_with(**keys):
    plain = {"task": "classification", "model": "resnet18", "image_size": 2, "epochs": 1}
    plain |= {"train_data": {"type": "image_folder", "path": "unused"}, "optimizer": "sgd"}
    return load_experiment(plain | {"global_batch_size": 16} | keys)


def two_layers():
    keras.utils.set_random_seed(0)
    parts = [keras.Input((2, 2, 3)), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
    parts += [keras.layers.Dense(4, "tanh", bias_initializer="ones", name="stem_dense")]
    return keras.Sequential([*parts, keras.layers.Dense(3, kernel_regularizer="l2", name="logits")])


def flat(weights):
    return np.concatenate([np.ravel(weight) for weight in weights])


def moves(gradient, steps=1, **keys):
    """The model's weights at first, and after each update by the same gradient at rate 0.1."""
    model = two_layers()
    updater, history = Updater(experiment_with(**keys), model), [model.get_weights()]
    apply = tf.function(updater.apply, autograph=False)
    for step in range(steps):
        value = gradient[step] if isinstance(gradient, list) else gradient
        apply([tf.fill(w.shape, value) for w in model.trainable_weights], tf.constant(0.1))
        history.append(model.get_weights())
    return history, updater, model


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ({"name": "sgd", "momentum": 0.5}, [0.2, 0.5]),
        ({"name": "sgd", "momentum": 0.5, "nesterov": True}, [0.3, 0.65]),
        ({"name": "rmsprop", "rho": 0.75}, [0.2, 0.2 + 0.2 / 1.75**0.5]),
        ({"name": "adam"}, [0.1, 0.2]),
        ({"name": "adamw", "weight_decay": 0}, [0.1, 0.2]),
        ({"name": "sgd", "clip_norm": 67**0.5}, [0.1, 0.2]),  # there are 67 weights
        ({"name": "sgd", "lookahead": {"every_steps": 2, "share": 0.25}}, [0.2, 0.1, 0.3, 0.2]),
        ({"name": "adam", "lookahead": {"every_steps": 2}}, [0.1, 0.1, 0.2]),
    ],
)
def test_each_optimizer_moves_as_its_formula_says(optimizer, expected):
    (first, *later), _, _ = moves(2.0, len(expected), optimizer=optimizer)
    for weights, distance in zip(later, expected, strict=True):
        np.testing.assert_allclose(flat(first) - flat(weights), distance, atol=1e-5)


@pytest.mark.parametrize("name", ["sgd", "rmsprop", "adam", "adamw"])
def test_weight_decay_shrinks_kernels_whatever_the_optimizer_and_spares_biases(name):
    (first, after), _, _ = moves(0.0, optimizer={"name": name, "weight_decay": 0.5})
    np.testing.assert_allclose(after[0], 0.95 * first[0], rtol=1e-6)
    np.testing.assert_array_equal(after[1], np.ones(4))


def test_an_l2_penalty_goes_through_the_optimizer():
    (first, after), _, _ = moves(0.0, optimizer={"name": "adam", "l2_penalty": 0.5})
    np.testing.assert_allclose(first[0] - after[0], 0.1 * np.sign(first[0]), atol=2e-3)
    np.testing.assert_array_equal(after[1], np.ones(4))


def test_the_backbone_may_learn_more_slowly():
    (first, after), _, _ = moves(1.0, optimizer={"name": "adam", "backbone_rate_factor": 0.1})
    distances = [np.mean(a - b) for a, b in zip(first, after, strict=True)]
    assert distances == pytest.approx([0.01, 0.01, 0.1, 0.1], rel=1e-3)


@pytest.mark.parametrize(("warmup", "lag"), [(False, 0.1 * (0.9 + 0.81)), (True, 0.1 * 13 / 44)])
def test_the_average_trails_the_weights_and_stands_in_for_them_for_a_while(warmup, lag):
    history, updater, model = moves(1.0, 2, ema={"decay": 0.9, "warmup": warmup})
    with updater.averaged():
        np.testing.assert_allclose(flat(model.get_weights()) - flat(history[2]), lag, atol=1e-6)
    np.testing.assert_array_equal(flat(model.get_weights()), flat(history[2]))


def test_the_loss_scale_halves_on_an_overflow_and_doubles_after_calm(monkeypatch):
    monkeypatch.setattr(updating, "STEPS_TO_DOUBLE_LOSS_SCALE", 2)
    keys = {"precision": "float16", "ema": True, "optimizer": "adam"}
    history, updater, _ = moves([1.0, np.inf, np.nan, 1.0, 1.0], 5, **keys)
    assert updater.scaling_metrics() == {"loss_scale": 2**14, "overflowed_steps": 2}
    np.testing.assert_equal(history[1], history[3])
    calm, unbroken, _ = moves(1.0, 3, **keys)
    np.testing.assert_equal(history[5], calm[3])
    np.testing.assert_equal(*(flat(u.averages.values()) for u in (updater, unbroken)))


def test_smoothing_class_weights_and_mixing_give_keras_loss():
    logits, weights = RANDOM.randn(4, 3).astype(np.float32), np.float32([1, 2, 5])
    own, other, share = (
        np.int32([0, 1, 2, -1]),
        np.int32([2, 1, 0, -1]),
        np.float32([0.7, 0.5, 1, 1]),
    )
    batch = Batch(np.zeros(4), own, other, share).map(tf.constant)
    objective = Objective(experiment_with(label_smoothing=0.2), OneClass(), weights)
    loss, _ = objective([tf.constant(logits)], batch, counts := objective.counts(batch))
    theirs = keras.losses.CategoricalCrossentropy(True, label_smoothing=0.2, reduction="sum")
    expected = sum(
        theirs(np.eye(3)[labels[:3]], logits[:3], part[:3] * weights[labels[:3]])
        for labels, part in ((own, share), (other, 1 - share))
    )
    assert [float(loss), *counts.numpy()] == pytest.approx([float(expected) / 3, 3, 3])


def three_steps(calls, **keys):
    model, experiment = two_layers(), experiment_with(optimizer="adam", **keys)
    parts = Updater(experiment, model), Objective(experiment, OneClass(), None), Worker()
    step, scores = TrainingStep(model, *parts, experiment, 0), []
    for call in calls:
        batches, rates = (
            [Batch(IMAGES[n], LABELS[n]).map(tf.constant) for n in call],
            [0.01 * (n + 1) for n in call],
        )
        scores += step(batches, step=call[0], rates=rates, votes=[0])[0]
    return flat(model.get_weights()), scores


@pytest.mark.parametrize(
    ("calls", "keys"),
    [
        ([[0], [1], [2]], {"accumulation_steps": 4}),
        ([[0], [1], [2]], {"accumulation_steps": 5}),
        ([[0, 1], [2]], {"steps_per_call": 2}),
        ([[0], [1], [2]], {"xla": True}),
        ([[0], [1], [2]], {"accumulation_steps": 4, "xla": True}),
        ([[0, 1, 2]], {"steps_per_call": 3, "accumulation_steps": 3, "xla": True}),
        ([[0, 1, 2]], {"steps_per_call": 3, "accumulation_steps": 3, "eager": True}),
    ],
)
def test_d9_accumulating_and_compiling_change_no_weight(calls, keys):
    (weights, scores), (plain_weights, plain_scores) = (
        three_steps(calls, **keys),
        three_steps([[0], [1], [2]]),
    )
    np.testing.assert_allclose(weights, plain_weights, atol=1e-6)
    np.testing.assert_allclose(scores, plain_scores, atol=1e-6)
    assert np.abs(weights - flat(two_layers().get_weights())).max() > 0.01
