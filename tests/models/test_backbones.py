"""The sizes of backbones and heads, their pretrained weights, and which network a name means."""

import cv2
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import erf, softmax

import dbx_lib
from dbx_lib.config.schema import convert, folded
from dbx_lib.errors import InputError
from dbx_lib.models import classifier, segmenter
from dbx_lib.models.backbones import BACKBONES, applications
from dbx_lib.models.base import is_backbone
from dbx_lib.models.heads.classifier import Classifier
from dbx_lib.models.saving import named_weights
from dbx_lib.models.settings import AnyModel, Application, head_names
from dbx_lib.models.tokens import _cubic_matrix


def count(model, keep=lambda name: True):
    weights = named_weights(model).items()
    return sum(int(np.prod(w.shape)) for name, w in weights if w.trainable and keep(name))


@pytest.mark.parametrize(
    ("name", "expected"),
    [  # timm's and transformers' counts with 1,000 classes
        ("convnext_atto", 3_695_520),
        ("efficientnet_b0", 5_288_548),
        ("mobilenetv3_large", 5_483_032),
        # Less the token for masked patches, and the first position, which is added to its token.
        ("dinov2_small", 22_056_576 + 769_000 - 2 * 384),
    ],
)
def test_a_backbone_has_the_parameters_of_its_original(name, expected):
    assert count(classifier((32, 32, 3), 1000, name=name, width=1)) == expected


def test_the_heads_have_the_parameters_of_reference_implementations():
    deeplab = segmenter((32, 32, 3), 19, name="deeplabv3plus", backbone="resnet18")
    assert count(deeplab) == 12_333_923  # segmentation_models.pytorch's DeepLabV3Plus
    upernet = segmenter((32, 32, 3), 19, name="upernet", backbone="resnet18")
    head = count(upernet, lambda name: not is_backbone(name))
    assert head == 29_611_539  # transformers' UperNetHead


def test_positions_are_resized_as_pytorch_resizes_them():
    values = np.float32([0, 1, 4, 9, 16])
    np.testing.assert_allclose(
        _cubic_matrix(5, 3).numpy() @ values, [0.1481, 4, 14.0741], atol=1e-4
    )
    np.testing.assert_array_equal(_cubic_matrix(5, 5), np.eye(5))


def test_a_classifier_enlarges_its_pictures_as_opencv_does():
    model = classifier((6, 8, 3), 2, name="resnet18", width=1 / 16, enlarge_to=[30, 32])
    pixels = np.random.RandomState(0).randint(256, size=(6, 8, 3)).astype(np.float32)
    expected = cv2.resize(pixels, (32, 30), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(model.get_layer("enlarge")(pixels[None])[0], expected, atol=0.01)
    assert model.get_layer("stem_conv1").output.shape[1:3] == (15, 16)
    for shape in [(6, 40, 3), (None, None, 3)]:
        with pytest.raises(InputError, match="no larger, or remove enlarge_to"):
            classifier(shape, 2, name="resnet18", enlarge_to=32)


def dino_state(channels=24):
    random, state = np.random.RandomState(0), {}

    def add(name, *shape):
        state[f"{name}.weight"] = random.randn(*shape) / np.sqrt(np.prod(shape[1:]))
        state[f"{name}.bias"] = random.randn(shape[0]) / 9

    add("embeddings.patch_embeddings.projection", channels, 3, 14, 14)
    add("layernorm", channels)
    for name, count in (("cls_token", 1), ("mask_token", 1), ("position_embeddings", 37**2 + 1)):
        state[f"embeddings.{name}"] = random.randn(1, count, channels)
    for block in (f"encoder.layer.{n}." for n in range(12)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            add(f"{block}attention.{name}", channels, channels)
        add(f"{block}mlp.fc1", 4 * channels, channels)
        add(f"{block}mlp.fc2", channels, 4 * channels)
        for half in "12":
            add(f"{block}norm{half}", channels)
            state[f"{block}layer_scale{half}.lambda1"] = random.rand(channels)
    return {name: value.astype(np.float32) for name, value in state.items()}


def dino_in_numpy(state, picture):
    """With one head, on a picture of as many patches as there are positions."""

    def linear(x, name):
        return x @ state[f"{name}.weight"].reshape(-1, x.shape[-1]).T + state[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * state[f"{name}.weight"] + state[f"{name}.bias"]

    x = (picture / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = x.reshape(37, 14, 37, 14, 3).transpose(0, 2, 4, 1, 3).reshape(37**2, -1)
    x = np.vstack(
        [state["embeddings.cls_token"][0], linear(x, "embeddings.patch_embeddings.projection")]
    )
    x += state["embeddings.position_embeddings"][0]
    for block in (f"encoder.layer.{n}." for n in range(12)):
        y = norm(x, f"{block}norm1")
        q, k, v = (linear(y, f"{block}attention.attention.{n}") for n in ("query", "key", "value"))
        y = linear(
            softmax(q @ k.T / np.sqrt(q.shape[1]), axis=1) @ v, f"{block}attention.output.dense"
        )
        x += y * state[f"{block}layer_scale1.lambda1"]
        y = linear(norm(x, f"{block}norm2"), f"{block}mlp.fc1")
        x += (
            linear(y * (1 + erf(y / 2**0.5)) / 2, f"{block}mlp.fc2")
            * state[f"{block}layer_scale2.lambda1"]
        )
    x = norm(x, "layernorm")
    return np.concatenate([x[0], x[1:].mean(0)])


def test_a_converted_transformer_computes_what_its_original_does(tmp_path):
    import keras

    save_file(state := dino_state(), tmp_path / "model.safetensors")
    keys = {"weights": str(tmp_path), "width": 1 / 16}
    model = classifier((None, None, 3), 2, name="dinov2_small", **keys)
    picture = np.random.RandomState(0).randint(256, size=(518, 518, 3))
    found = keras.Model(model.input, model.get_layer("pool").output)(picture[None])[0]
    np.testing.assert_allclose(found, dino_in_numpy(state, picture), atol=1e-4)
    with pytest.raises(InputError, match=r"which this backbone lacks.*timm/convnext_atto"):
        classifier((32, 32, 3), 2, name="convnext_atto", **keys)


@pytest.mark.parametrize("name", ["convnext_atto", "efficientnet_b0"])
def test_a_classifier_and_a_segmenter_can_start_from_one_another(name, tmp_path):
    keys, path = {"width": 1 / 8}, str(tmp_path / "a.safetensors")
    for build in (classifier, segmenter, classifier):
        names = {"name": name} if build is classifier else {"name": "unet", "backbone": name}
        weights = named_weights(build((32, 32, 3), 2, **names, **keys))
        if "weights" in keys:
            np.testing.assert_array_equal(weights["stem_conv1/kernel"].numpy(), 0.5)
        save_file({n: np.full(w.shape, 0.5, np.float32) for n, w in weights.items()}, path)
        keys["weights"] = path
        if build is segmenter:  # whose weights would leave a random layer frozen
            with pytest.raises(InputError, match="has no stage_top"):
                classifier((32, 32, 3), 2, name=name, freeze_backbone="auto", **keys)


def test_no_two_networks_have_names_that_are_read_alike():
    names = [*head_names(per_pixel=False), *head_names(per_pixel=True)]
    assert len({folded(name) for name in names}) == len(names)


@pytest.mark.parametrize(
    "name", ["resnet50", "resnet101", "convnext_tiny", "efficientnet_b0", "mobilenetv3_large"]
)
def test_a_name_gives_one_network_whatever_its_case_and_the_other_keys(name):
    in_keras = applications.find_constructor(f"keras_{name}").__name__
    for weights in (None, "imagenet", "pretrained", "timm/some", "mine.weights.h5"):
        for spelling in (name, name.upper(), name.replace("_", "-"), in_keras):
            ours, theirs = (
                convert({"name": start + spelling, "weights": weights}, AnyModel, "model")
                for start in ("", "keras_")
            )
            assert (type(ours), ours.name) == (Classifier, name)
            assert (type(theirs), theirs.name) == (Application, f"keras_{name}")


def test_without_internet_the_error_says_how_to_bring_the_weights():
    assert BACKBONES["vit_base"].usual_hub_id("vit_base") == "google/vit-base-patch16-224"
    with pytest.raises(InputError, match=r"download nobody/nothing model\.safetensors .* Volume"):
        dbx_lib.models.classifier((32, 32, 3), 2, name="vit_base", weights="nobody/nothing")
