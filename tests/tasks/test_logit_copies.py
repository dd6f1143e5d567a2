"""How many tensors as large as a segmenter's logits its loss makes, and that it is still right."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dbx_lib.models.pyramid import pixel_logits
from dbx_lib.specs import Batch
from dbx_lib.tasks import Segmentation
from dbx_lib.tasks.scores import Scores, Softmax
from dbx_lib.training.objective import Objective
from tests.graphs import needed_operations
from tests.tasks.test_losses import experiment_with

SHAPE = (2, 6, 10, 7)
WEIGHTS = np.arange(1, 8, dtype=np.float32)
_SHARE_MEMORY = {"Identity", "IdentityN", "Reshape"}


def full_size_tensors(loss, *, heads=1, policy="float32", weights=None, **keys):
    """From the end of a head to the loss and back. The resized logits are one of them."""
    model = {"name": "pspnet", "backbone": "resnet18"}
    task = Segmentation(num_classes=SHAPE[-1])
    objective = Objective(
        experiment_with(task, loss, model=model, image_size=64, **keys), task.target, weights
    )
    keras.config.set_dtype_policy(policy)
    try:
        maps, images = keras.Input((3, 5, 4)), keras.Input((*SHAPE[1:3], 3))
        outputs = [pixel_logits(maps, images, SHAPE[-1], 0, f"head{n}") for n in range(heads)]
        ends = keras.Model([maps, images], outputs)
    finally:
        keras.config.set_dtype_policy("float32")

    def one_pass(maps, batch):
        with tf.GradientTape() as tape:
            tape.watch(maps)
            logits = tf.nest.flatten(ends([maps, batch.images]))
            scores = objective(logits, batch, objective.counts(batch))
        return scores, tape.gradient(scores[0], maps)

    batch = Batch(tf.zeros((*SHAPE[:3], 3)), tf.zeros(SHAPE[:3], tf.int32))
    traced = tf.function(one_pass, autograph=False).get_concrete_function(
        tf.zeros((2, 3, 5, 4)), batch
    )
    return [
        op.type
        for op in needed_operations(traced.graph)
        for output in op.outputs
        if output.shape.num_elements() == np.prod(SHAPE) and op.type not in _SHARE_MEMORY
    ]


@pytest.mark.parametrize(
    ("loss", "keys", "count"),
    [
        ("cross_entropy", {}, 5),
        ("cross_entropy", {"label_smoothing": 0.1, "weights": WEIGHTS}, 5),
        ("cross_entropy", {"policy": "mixed_float16"}, 5),
        ("cross_entropy", {"policy": "mixed_float16", "heads": 2}, 10),
        ("focal", {}, 5),
        ("ohem", {}, 5),
        ("dice", {}, 10),
        ("tversky", {}, 10),
        (["cross_entropy", "dice"], {}, 14),
    ],
)
def test_a_loss_makes_few_tensors_as_large_as_the_logits(loss, keys, count):
    found = full_size_tensors(loss, **keys)
    assert len(found) == count, found


def stock_entropies(scores, smoothing):
    truth = (1 - smoothing) * scores.by_class()[1] + smoothing / scores.classes
    return -scores.counted * tf.reduce_sum(truth * tf.nn.log_softmax(scores.logits), axis=-1)


@pytest.mark.parametrize("spread", [1, 100])
@pytest.mark.parametrize(
    ("written", "derived"),
    [
        (Softmax.cross_entropies, lambda scores: stock_entropies(scores, 0)),
        (lambda scores: scores.cross_entropies(0.2), lambda scores: stock_entropies(scores, 0.2)),
        (Softmax.overlaps, Scores.overlaps),
    ],
    ids=["plain", "smoothed", "overlaps"],
)
def test_the_written_gradients_are_those_that_tensorflow_derives(written, derived, spread):
    random = np.random.RandomState(0)
    logits = tf.constant(spread * random.randn(*SHAPE), tf.float32)
    labels = random.randint(-1, SHAPE[-1], SHAPE[:3], np.int32)

    def values_and_gradient(function):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            values = tf.stack(function(Softmax(logits, labels)))
        upstream = tf.constant(np.random.RandomState(1).randn(*values.shape), tf.float32)
        return values, tape.gradient(values, logits, upstream)

    wanted = values_and_gradient(derived)
    graphs = (tf.function(values_and_gradient, jit_compile=jit) for jit in (False, True))
    for run in (values_and_gradient, *graphs):
        for found, own in zip(run(written), wanted, strict=True):
            np.testing.assert_allclose(found, own, rtol=1e-5, atol=2e-6)
