"""The detector's rows are not logits of a picture or a pixel, so `test_contract` leaves it out."""

import numpy as np
import pytest
import tensorflow as tf

import dbx_lib
from dbx_lib.models.saving import computing_in
from tests import shallow

IMAGES = np.random.RandomState(0).randint(256, size=(2, 37, 50, 3)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "precision", "keys"),
    [
        ("resnet18", "float32", {"output_stride": 16, "finest_stride": 4, "pyramid_levels": 4}),
        ("convnext_atto", "float16", {"pyramid_levels": 2}),
        ("dinov2_small", "float32", {}),
    ],
)
def test_each_levels_cells_cover_the_picture_and_every_weight_learns(backbone, precision, keys):
    with shallow.backbones(), computing_in(precision):
        model = dbx_lib.models.detector((37, 50), 3, backbone=backbone, width=1 / 16, **keys)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(rows := model(IMAGES, training=True)))
    assert rows.dtype == tf.float32 and rows.shape[-1] == 8 + 3
    places = rows.numpy()[0, :, 4:8]
    assert places[:, 2:].prod(axis=1).sum() == pytest.approx(keys.get("pyramid_levels", 3))
    np.testing.assert_allclose(places[:, :2].mean(axis=0), 0.5, rtol=1e-5)
    assert all(one is not None for one in tape.gradient(loss, model.trainable_weights))
