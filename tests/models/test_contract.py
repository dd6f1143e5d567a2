"""What every backbone and every head keeps. A new entry of either table needs no edit here."""

import json
from typing import get_args

import keras
import numpy as np
import pytest
import tensorflow as tf

from dbx_lib.config.schema import convert, to_plain
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.inference.stored_model import ARCHITECTURE_FILE, read_values
from dbx_lib.launch.worker import Worker
from dbx_lib.models import saving
from dbx_lib.models.backbones import BACKBONES, FAMILIES, BackboneName
from dbx_lib.models.base import is_backbone, is_last_layer
from dbx_lib.models.builders import build_model
from dbx_lib.models.kernels import use_faster_kernels
from dbx_lib.models.settings import AnyModel, BuiltIn, head_names
from dbx_lib.specs import Batch
from dbx_lib.training.objective import Objective
from dbx_lib.training.state import TrainingState
from dbx_lib.training.step import TrainingStep
from dbx_lib.training.updater import Updater
from tests import tiers
from tests.runs import BUILDERS

TINY = {"width": 1 / 16}
STYLED = {"initializer": "he_fan_out", "batch_norm_momentum": 0.5, "stochastic_depth": 0.1}
HEAD = {"hidden_units": 8, "head_batch_norm": True, "dropout": 0.1, "activation": "gelu"}
# Keras' own networks cannot be made narrow, and they share their code here, so one stands for all.
KERAS_OWN = {"name": "MobileNet"}
NARROW_BACKBONES = get_args(BackboneName)
BACKBONE_KEYS = {name: {"name": name, **TINY} for name in NARROW_BACKBONES} | {
    "MobileNet": KERAS_OWN
}


def on_backbone(backbone):
    """The keys of each head on this backbone. A classifier goes by its backbone's name."""
    heads = {f"{h}-{backbone}": {"name": h, "backbone": backbone} for h in head_names(True)}
    return {name: keys | TINY for name, keys in (heads | {backbone: {"name": backbone}}).items()}


HEAD_KEYS = on_backbone(NARROW_BACKBONES[0])
# Members of a family give maps at the same strides, so the first stands for the rest.
FIRSTS = [family.names[0] for family in FAMILIES if family.names[0] in NARROW_BACKBONES]
PAIRS = {name: keys for b in FIRSTS for name, keys in on_backbone(b).items()}
# For the slowest test: every head, and every family under one head.
MODELS = (
    HEAD_KEYS
    | {n: PAIRS[n] for n in (f"unet-{first}" for first in FIRSTS)}
    | {
        # At 1/16 its first layer norm has two channels, and is a sign that rounding can flip.
        "unet-convnext_atto": PAIRS["unet-convnext_atto"] | {"width": 1 / 4},
        "styled resnet18": {"name": "resnet18", "stem": "small", **TINY, **STYLED, **HEAD},
        "styled pspnet": {"name": "pspnet", "backbone": "resnet18", **TINY, **STYLED},
        "resnet50": {"name": "resnet50", **TINY},
        "MobileNet": KERAS_OWN,
        "ResNet50V2": {"name": "resnet50v2", **HEAD},
        "EfficientNetB0": {"name": "keras_efficientnet_b0", **STYLED, "activation": "relu"},
        "EfficientNetV2B0": {"name": "efficientnet-v2-b0"},
        "own": {"builder": f"{BUILDERS}:classifier"},
    }
)
IMAGES = np.random.RandomState(0).randint(256, size=(2, 32, 40, 3), dtype=np.uint8)


def pictures(*size):
    return np.random.RandomState(0).randint(256, size=(1, *size, 3), dtype=np.uint8)


def settings_of(keys):
    return convert(keys, AnyModel, "model")


def build(settings, size, policy="float32"):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    try:
        return build_model(settings, (*size, 3), 5, None)
    finally:
        keras.config.set_dtype_policy("float32")


def test_no_entry_of_a_table_goes_untested():
    heads = [*HEAD_KEYS.values(), KERAS_OWN]
    assert {type(settings_of(keys)) for keys in heads} == {
        head for head in get_args(BuiltIn) if not head.per_box
    }
    assert {BACKBONES[name] for name in BACKBONE_KEYS} == set(FAMILIES)
    assert len(BACKBONES) == sum(len(family.names) for family in FAMILIES)


@pytest.mark.parametrize("name", BACKBONE_KEYS)
def test_a_backbone_gives_features_by_stride_at_any_size_and_can_be_frozen(name):
    settings = settings_of(BACKBONE_KEYS[name] | {"weights": "unread.h5", "freeze_backbone": True})
    images = keras.Input((None, None, 3))
    strides, maps = zip(*BACKBONES[name].features(settings, images), strict=True)
    assert list(strides) == sorted(strides)
    model = keras.Model(images, list(maps))
    for stride, found in zip(strides, keras.tree.flatten(model(pictures(97, 131))), strict=True):
        assert np.abs(np.array(found.shape[1:3]) - np.array([97, 131]) / stride).max() < 1
    assert all(is_backbone(n) or n.startswith("scaling/") for n in saving.named_weights(model))
    assert not model.trainable_weights


@pytest.mark.parametrize("name", HEAD_KEYS)
def test_a_head_needs_nothing_but_features(name):
    settings = settings_of(HEAD_KEYS[name])
    images = keras.Input((33, 47, 7))
    features = [(n, keras.layers.AveragePooling2D(n)(images)) for n in (4, 16)]
    model = saving.main_model(keras.Model(images, settings.logits(features, images, 5)))
    assert model.output_shape == ((None, 33, 47, 5) if settings.per_pixel else (None, 5))
    weights = saving.named_weights(model)
    assert not any(map(is_backbone, weights))
    last = [name for name, weight in weights.items() if weight.shape[-1] == 5]
    assert last and list(filter(is_last_layer, weights)) == last


@pytest.mark.parametrize(("head", "backbone"), tiers.crossed([*head_names(True), None], FIRSTS))
def test_any_head_takes_any_backbone_and_is_stored_without_a_builder(head, backbone):
    settings = settings_of(PAIRS[f"{head}-{backbone}" if head else backbone])
    images = np.concatenate([pictures(33, 47)] * 2, axis=-1)[..., :5]
    model = saving.main_model(build_model(settings, (None, None, 5), 7, None))
    logits, reloaded = model(images), saving.from_architecture(saving.architecture_of(model))
    assert logits.shape == ((1, 33, 47, 7) if settings.per_pixel else (1, 7))
    assert np.isfinite(logits).all()
    saving.assign_weights(saving.named_weights(reloaded), read_values(saving.named_weights(model)))
    np.testing.assert_array_equal(reloaded(images), logits)


@pytest.mark.parametrize("name", HEAD_KEYS)
def test_the_settings_survive_a_runs_record(name):
    settings = settings_of(HEAD_KEYS[name])
    assert settings_of(json.loads(json.dumps(to_plain(settings)))) == settings


@pytest.mark.usefixtures("shallow_backbones")
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("name", HEAD_KEYS)
def test_a_head_takes_raw_pictures_and_every_weight_gets_a_gradient(name, policy):
    model = build(settings := settings_of(HEAD_KEYS[name]), (32, 40), policy)
    with tf.GradientTape() as tape:
        outputs = [tf.cast(y, tf.float32) for y in tf.nest.flatten(model(IMAGES, training=True))]
        loss = sum(tf.reduce_sum(logits**2) for logits in outputs)
    for logits in outputs:
        assert logits.shape == ((2, 32, 40, 5) if settings.per_pixel else (2, 5))
        assert np.min(logits) < 0
    for gradient in tape.gradient(loss, model.trainable_weights):
        assert np.isfinite(gradient).all()


@pytest.mark.parametrize("name", HEAD_KEYS)
def test_a_head_has_the_same_gradients_under_xla(name):
    settings = settings_of(HEAD_KEYS[name])
    images = keras.Input((33, 47, 7))
    features = [(n, keras.layers.AveragePooling2D(n)(images)) for n in (2, 4, 16)]
    model = keras.Model(images, settings.logits(features, images, 5))
    use_faster_kernels(model)

    def gradients(x):
        outputs = [tf.sin(logits) for logits in tf.nest.flatten(model(x))]
        return tf.gradients(outputs, [x, *(weight.value for weight in model.trainable_weights)])

    x = tf.random.stateless_normal((2, 33, 47, 7), (0, 0))
    plain, compiled = (tf.function(gradients, jit_compile=xla)(x) for xla in (False, True))
    for found, wanted in zip(compiled, plain, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.usefixtures("shallow_backbones")
@pytest.mark.parametrize("name", HEAD_KEYS)
def test_a_head_reloads_and_gives_the_same_logits_whether_or_not_it_knew_the_size(name):
    settings = settings_of(HEAD_KEYS[name])
    built = saving.main_model(build(settings, (None, None)))
    any_size = saving.from_architecture(saving.architecture_of(built))
    any_size.set_weights(built.get_weights())
    graph = tf.function(any_size, input_signature=[tf.TensorSpec((None, None, None, 3), tf.uint8)])
    for size in [(97, 131), (473, 473), (9, 20), (1, 1)] if settings.per_pixel else [(97, 131)]:
        fixed = saving.main_model(build(settings, size))
        fixed.set_weights(built.get_weights())
        logits, shape = fixed(pictures(*size)), (*size, 5) if settings.per_pixel else (5,)
        assert logits.shape == (1, *shape) and fixed.output_shape == (None, *shape)
        np.testing.assert_allclose(graph(pictures(*size)), logits, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("shallow_backbones")
@pytest.mark.parametrize(("name", "precision"), tiers.crossed(MODELS, ["bfloat16", "float16"]))
def test_a_model_trains_in_16_bits_and_reloads_in_32(name, precision, monkeypatch):
    monkeypatch.setattr("dbx_lib.training.updater.FIRST_LOSS_SCALE", 1.0)
    settings = settings_of(MODELS[name])
    shape = (2, 32, 40) if settings.per_pixel else (2,)
    experiment = load_experiment(
        {
            "task": {"type": "segmentation" if shape[1:] else "classification", "num_classes": 5},
            "train_data": {"type": "arrays", "path": "unused"},
            "model": {"builder": "unused.py:build"},  # the step is handed its model
            "image_size": [32, 40],
            "precision": precision,
            "eager": True,
            "optimizer": "adam",  # SGD's step would wreck a net whose norms see two pictures
            "global_batch_size": 2,
            "epochs": 1,
        }
    )
    model = build(settings, (32, 40), f"mixed_{precision}")
    state, updater = TrainingState(model, {}, {}, precision), Updater(experiment, model)
    assert precision in {layer.compute_dtype for layer in model.layers}

    before = read_values(state.main_weights)
    objective = Objective(experiment, experiment.task.target, None)
    step = TrainingStep(model, updater, objective, Worker(), experiment, 0)
    labels = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) % 5
    ((loss, _),) = step([Batch(IMAGES, labels)], step=0, rates=[1e-5], votes=[0]).scores
    after = read_values(state.main_weights)
    kernels = [key for key in after if key.endswith("kernel")]
    assert np.isfinite(loss) and (before[kernels[-1]] != after[kernels[-1]]).any()

    stored = json.loads(state.to_files({}, {})[ARCHITECTURE_FILE])["keras"]
    reloaded = saving.from_architecture(stored)
    saving.assign_weights(saving.named_weights(reloaded), after)
    logits, own = np.asarray(reloaded(IMAGES)), tf.cast(state.main(IMAGES), tf.float32)
    assert logits.shape == (*shape, 5) and logits.dtype == np.float32
    assert {layer.compute_dtype for _, layer in saving.named_layers(reloaded)} == {"float32"}
    assert np.abs(logits.sum(axis=-1) - 1).max() > 1e-3  # no softmax
    np.testing.assert_allclose(logits, own, atol=0.1 * np.abs(logits).max())
