"""Puts pretrained weights into a model: all of the backbone, and the head as far as it fits."""

import contextlib
import io
import itertools
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np

from dbx_lib.errors import InputError
from dbx_lib.models import base
from dbx_lib.models.backbones.applications import make_application
from dbx_lib.models.base import NESTED_BACKBONE, Weights, is_backbone, is_last_layer
from dbx_lib.models.saving import assign_weights, named_weights, refresh_constants
from dbx_lib.models.weights.fetch import FROM_KERAS, KERAS_FILE

_IMAGENET_CLASSES = 1000
_FIRST_KERNEL = "stem_conv1/kernel"


def load_pretrained(
    model: keras.Model, pretrained: Weights, origin: str, *, is_cut_short: bool = False
) -> None:
    """A model that `is_cut_short` has only the first stages of its backbone."""
    if FROM_KERAS in pretrained:
        pretrained = _download(model)
    elif KERAS_FILE in pretrained:
        pretrained = _read_file(model, pretrained[KERAS_FILE].tobytes(), origin)
    own, bands = named_weights(model), model.input_shape[-1]
    if bands != 3 and (first := pretrained.get(_FIRST_KERNEL)) is not None and first.shape[2] == 3:
        # A grey picture then gives the features that it gave as RGB.
        adapted = np.einsum("hwco,cb->hwbo", first, base.colour_shares(bands))
        pretrained = pretrained | {_FIRST_KERNEL: adapted.astype(np.float32)}

    def fits(name: str) -> bool:
        return name in pretrained and pretrained[name].shape == tuple(own[name].shape)

    # A segmenter's weights lack a classifier's top, which is no harm if that can still learn.
    backbone = list(filter(is_backbone, own))
    learns = any(own[name].trainable for name in backbone)
    taken = [n for n in backbone if n in pretrained or not (learns and n.startswith(base.TOP))]
    faults = [f"has no {n} of shape {tuple(own[n].shape)}" for n in taken if not fits(n)]
    spare = [name for name in pretrained if is_backbone(name) and name not in own]
    spare = [name for name in spare if not name.startswith(base.TOP)]
    if is_cut_short:
        last_stage = max(base.block_of(name)[0] for name in backbone)
        spare = [name for name in spare if base.block_of(name)[0] <= last_stage]
    if faults := faults + [f"has {name}, which this model lacks" for name in spare]:
        fix = "Use weights of the same backbone"
        if any(name.startswith(f"{NESTED_BACKBONE}/") for name in spare):
            fix += ". These are of one of Keras' networks, whose name may start with keras_"
        raise InputError(f"{origin} {faults[0]}. {fix}.")
    head = set(filter(_is_inner_head, own))
    if head == set(filter(_is_inner_head, pretrained)) and all(map(fits, head)):
        last = list(filter(is_last_layer, own))
        taken += [*head, *(last if all(map(fits, last)) else ())]
    values = {name: _mend_variance(name, pretrained[name]) for name in taken}
    assign_weights({name: own[name] for name in taken}, values)
    refresh_constants(model)


def _is_inner_head(name: str) -> bool:
    return not (
        is_backbone(name) or is_last_layer(name) or name.startswith(("auxiliary", "scaling/"))
    )


def _mend_variance(name: str, value: np.ndarray) -> np.ndarray:
    """Keras' EfficientNet files hold deviations as variances, and it adds a layer to make up."""
    is_it = name.endswith("normalization/variance") and value.shape == (3,)
    return value**2 if is_it and np.allclose(value, base.IMAGENET_DEVIATION, atol=1e-4) else value


def _download(model: keras.Model) -> Weights:
    names = [name for name in named_weights(model) if is_backbone(name)]
    has_top = model.output_shape[-1] == _IMAGENET_CLASSES
    try:
        donor = make_application(model.name, include_top=has_top, weights="imagenet")
    except InputError:
        raise
    except Exception as error:  # Keras raises a bare Exception for a failed download
        raise InputError(
            f"Cannot download Keras' ImageNet weights for {model.name} ({error}). Fetch the file "
            "elsewhere, and give its path as model.weights."
        ) from None
    values = {f"{NESTED_BACKBONE}/{n}": w.numpy() for n, w in named_weights(donor).items()}
    top = [value for name, value in values.items() if name not in names]
    found = {name: values[name] for name in names if name in values}
    if len(top) == 2:
        found |= {"logits/kernel": top[0].reshape(-1, _IMAGENET_CLASSES), "logits/bias": top[1]}
    return found


def _read_file(model: keras.Model, content: bytes, origin: str) -> Weights:
    """The file may hold the whole model, or an application with or without its top."""
    variables = named_weights(model)
    floats = {name: weight for name, weight in variables.items() if "float" in weight.dtype}
    before = {name: np.array(weight.numpy()) for name, weight in variables.items()}
    targets = [model, *(layer for layer in model.layers if layer.name == NESTED_BACKBONE)]
    suffix, lenient = _suffix_of(content), {"skip_mismatch": True}
    ways = [{}, lenient | {"by_name": True}] if suffix == ".h5" else [lenient]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"model{suffix}")).write_bytes(content)
        for target, options in itertools.product(targets, ways):
            # Keras skips what does not fit without saying which, so see what stays NaN.
            for weight in floats.values():
                weight.assign(np.full(weight.shape, np.nan))
            with warnings.catch_warnings(), contextlib.suppress(Exception):
                warnings.simplefilter("ignore")
                target.load_weights(str(path), **options)
            found = {name: np.array(weight.numpy()) for name, weight in variables.items()}
            found = {name: value for name, value in found.items() if not np.isnan(value).any()}
            assign_weights(variables, before)
            if all(name in found for name in variables if is_backbone(name)):
                return found
    raise InputError(
        f"{origin} does not hold Keras weights of {model.name}. Give a file that was saved from "
        "this model, or name Keras' own network, such as keras_resnet50 in place of resnet50."
    )


def _suffix_of(content: bytes) -> str:
    """Keras goes by the suffix, and we by the content."""
    import h5py

    with contextlib.suppress(OSError), h5py.File(io.BytesIO(content)) as file:
        return ".h5" if "layer_names" in file.attrs or "model_weights" in file else ".weights.h5"
    return ".keras"
