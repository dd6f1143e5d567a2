"""What is particular to U-Net. `test_contract` covers what it shares with every head."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml

import dbx_lib
from dbx_lib.config.schema import convert
from dbx_lib.models.builders import build_model
from dbx_lib.models.heads.unet import UNet
from dbx_lib.models.kernels import use_faster_kernels
from dbx_lib.models.settings import AnyModel
from dbx_lib.training.layers import synchronise_norms
from tests import shallow

TINY = {"backbone": "resnet18", "width": 1 / 16}
IMAGES = np.random.RandomState(0).randint(256, size=(4, 37, 50, 3)).astype(np.float32)


def build(size=(37, 50), **keys):
    keras.utils.set_random_seed(0)
    with shallow.backbones():
        return build_model(UNet(**TINY | keys), (*size, 3), 3, None)


def test_it_takes_the_model_keys_of_the_pets_recipe():
    recipe = Path(__file__).parents[2] / "conf" / "pets_pspnet_small.yaml"
    keys = yaml.safe_load(recipe.read_text())["model"]
    assert isinstance(convert(keys | {"name": "unet"}, AnyModel, "model"), UNet)


@pytest.mark.parametrize(
    ("head_channels", "wanted"), [(512, [32, 16, 8, 4]), (128, [8, 4, 2, 2]), (16, [1] * 4)]
)
def test_the_decoder_narrows_from_head_channels_as_it_grows(head_channels, wanted):
    model = build((64, 64), head_channels=head_channels)
    shapes = [model.get_layer(f"decoder{n}_act2").output.shape[1:] for n in (1, 2, 3, 4)]
    assert shapes == [(side, side, n) for side, n in zip((4, 8, 16, 32), wanted, strict=True)]


@pytest.mark.parametrize("stem", ["plain", "deep", "small"])
def test_one_set_of_weights_serves_every_output_stride_at_an_odd_size(stem):
    weights = build(stem=stem).get_weights()
    for output_stride in (8, 16, 32):
        model = build(stem=stem, output_stride=output_stride)
        model.set_weights(weights)
        assert model(IMAGES).shape == (4, 37, 50, 3)


def test_at_full_resolution_neighbouring_pixels_can_differ_freely():
    """Logits that were enlarged from half the size are smooth, whatever the weights."""
    images = np.random.RandomState(0).randint(256, size=(2, 32, 32, 3)).astype(np.float32)

    def roughness(**keys):
        logits = np.asarray(build((32, 32), width=0.25, **keys)(images, training=True))
        return np.abs(np.diff(logits, 3, axis=2)[:, 2:-2, 1:-1:2]).mean() / logits.std()

    assert roughness(full_resolution=True) > 2 * roughness()


@pytest.mark.parametrize("full_resolution", [False, True])
def test_contrast_is_raised_around_each_pictures_own_mean(full_resolution):
    plain, raised = (build(contrast=own, full_resolution=full_resolution) for own in (1, 4))
    raised.set_weights(plain.get_weights())
    images = IMAGES / 8 + np.array([20, 60, 100, 140], np.float32)[:, None, None, None]
    means = images.mean(axis=(1, 2), keepdims=True)
    wanted = plain(means + 4 * (images - means))
    np.testing.assert_allclose(raised(images), wanted, atol=1e-3)
    assert np.abs(plain(images) - wanted).max() > 0.01


def test_the_first_logits_are_neither_tiny_nor_huge():
    assert 0.2 < np.std(build()(IMAGES, training=True)) < 2


def summed_gradients():
    """Of the whole batch, which three ranks share unevenly."""
    tf.config.experimental.enable_op_determinism()
    worker, model = dbx_lib.current_worker(), build()
    synchronise_norms(model, worker, everywhere=True)
    use_faster_kernels(model)

    def step(images):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(images, training=True)))
        return worker.all_reduce(tape.gradient(loss, model.trainable_weights), name="gradients")

    gradients = tf.function(step, autograph=False)(IMAGES[worker.rank :: worker.size])
    return [gradient.numpy() for gradient in gradients]


@pytest.mark.cluster
def test_with_synchronised_norm_the_gradients_do_not_depend_on_the_worker_count():
    alone, together = (dbx_lib.run(summed_gradients, workers=n, launcher="local") for n in (1, 3))
    for found, wanted in zip(together[0], alone[0], strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-3 * np.abs(wanted).max())
