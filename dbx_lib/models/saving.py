"""Describes a model and names its weights so as to outlast the process and the Keras version."""

import contextlib
import importlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

import dbx_lib.models.pyramid  # noqa: F401  (registers the layers that architectures name)
from dbx_lib.compat.keras_private import calls_by_depth, sublayers
from dbx_lib.config.schema import flatten
from dbx_lib.errors import InputError

# Opening one of these runs code that the description holds or points to.
_HOLDS_CODE = ("Lambda", "__lambda__", "function", "TFSMLayer", "TorchModuleWrapper")
_OWN_MODULES = ("dbx_lib.models.pyramid", "dbx_lib.models.tokens")
# These hold automatic names or numbers, which differ from one build of a model to the next.
_UNSTABLE_SETTINGS = ("name", "dtype", "seed", "input_layers", "output_layers")


@contextlib.contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """Layers that are built in the block compute in `precision`. Their weights stay float32."""
    before = keras.config.dtype_policy()
    if precision != "float32":
        keras.config.set_dtype_policy(f"mixed_{precision}")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def main_model(model: keras.Model) -> keras.Model:
    """The model that users get: the same layers, less those of any auxiliary outputs."""
    outputs = model.outputs if isinstance(model, keras.Function) else []
    return model if len(outputs) < 2 else keras.Model(model.inputs[0], outputs[0], name=model.name)


def _children(layer: keras.Layer) -> list[keras.Layer]:
    return [child for child in sublayers(layer) if not isinstance(child, keras.layers.InputLayer)]


def _stable_names(
    things: Sequence[keras.Layer | keras.Variable], automatic: list[str]
) -> Iterator[str]:
    """Keras numbers unnamed things by all that the process has made; renumber them locally."""
    seen: Counter[str] = Counter()
    for thing, pattern in zip(things, automatic, strict=True):
        stem = re.sub(r"_\d+$", "", thing.name)
        name = stem if stem.replace("_", "") == pattern.lower().replace("_", "") else thing.name
        yield f"{name}#{seen[name]}" if seen[name] else name
        seen[name] += 1


def named_layers(model: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """The model and every layer in it, each with the prefix of its weights' names."""
    yield prefix, model
    children = _children(model)
    if not prefix and (main := main_model(model)) is not model:
        # Auxiliary layers are numbered last, so that dropping them renames nothing.
        children = list({id(child): child for child in _children(main) + children}.values())
    names = _stable_names(children, [type(child).__name__ for child in children])
    for name, child in zip(names, children, strict=True):
        yield from named_layers(child, f"{prefix}{name}/")


def named_weights(model: keras.Model) -> dict[str, keras.Variable]:
    """Each weight once, by a name such as `stem_conv1/kernel`."""
    named, seen = {}, set()
    for prefix, layer in named_layers(model):
        inner = {id(weight) for child in _children(layer) for weight in child.weights}
        own = [weight for weight in layer.weights if id(weight) not in inner]
        for name, weight in zip(_stable_names(own, ["variable"] * len(own)), own, strict=True):
            if id(weight) not in seen:
                seen.add(id(weight))
                named[prefix + name] = weight
    return named


def assign_weights(
    variables: Mapping[str, keras.Variable | tf.Variable], values: Mapping[str, np.ndarray]
) -> None:
    """Assign all or nothing."""
    have = {name: tuple(variable.shape) for name, variable in variables.items()}
    stored = {name: value.shape for name, value in values.items()}
    _refuse_changes(stored, have, have | stored)
    for name, variable in variables.items():
        variable.assign(values[name])


def refresh_constants(model: keras.Model) -> None:
    """`Normalization` computes with copies of its weights, which assigning does not reach."""
    for _, layer in named_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def _refuse_changes(
    before: Mapping[str, object], after: Mapping[str, object], names: Iterable[str]
) -> None:
    if changed := [name for name in sorted(names) if before.get(name) != after.get(name)]:
        lines = "".join(f"\n  {n}: {before.get(n)} -> {after.get(n)}" for n in changed[:10])
        raise InputError(
            f"The model differs from the checkpoint's:{lines}\n"
            "Use the model that the run began with, or a new run folder."
        )


def outline(model: keras.Model) -> dict[str, dict[str, object]]:
    """Each layer's class and simple settings, to notice a builder that has been edited."""
    layers = {}
    for prefix, layer in list(named_layers(model))[1:]:
        try:
            config = layer.get_config()
        except Exception:  # a user's layer need not have a config
            config = {}
        simple = {k: v for k, v in config.items() if k not in _UNSTABLE_SETTINGS and _is_simple(v)}
        layers[prefix.rstrip("/")] = {"class": type(layer).__name__, **simple}
    return json.loads(json.dumps(layers))  # as it is stored, with lists for tuples


def _is_simple(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, bool | int | float | str) for item in items)


def check_outline(model: keras.Model, stored: dict[str, dict[str, object]]) -> None:
    before, after = flatten(stored), flatten(outline(model))
    # Every layer's class, but only the settings that both have: each Keras version adds some.
    classes = {name for name in before | after if name.endswith(".class")}
    _refuse_changes(before, after, classes | (before.keys() & after.keys()))


def architecture_of(model: keras.Model) -> dict[str, object] | None:
    """Keras' own description, or None if only the model's builder can make it again."""
    try:
        architecture = json.loads(model.to_json())
    except Exception:  # a user's layer need not be serialisable
        return None
    return architecture if _is_stock(architecture) and not is_miswired(model) else None


def is_miswired(model: keras.Model) -> bool:
    """Keras 3.2 misdescribes a layer used twice, silently, and a graph that ends in another."""
    uses: list[keras.Operation] = []
    for _, layer in named_layers(model):
        if isinstance(layer, keras.Sequential):
            uses += layer.layers
        elif isinstance(layer, keras.Function):
            if any(isinstance(last, keras.Function) for last in calls_by_depth(layer)[0]):
                return True
            uses += [called for calls in calls_by_depth(layer).values() for called in calls]
    uses = [layer for layer in uses if not isinstance(layer, keras.layers.InputLayer)]
    return len(set(map(id, uses))) < len(uses)


def from_architecture(architecture: dict[str, object] | None) -> keras.Model | None:
    if architecture is None or not _is_stock(architecture):
        return None
    return keras.saving.deserialize_keras_object(architecture, safe_mode=True)


def _is_stock(node: object) -> bool:
    """Whether only Keras' and our classes are named. Keras would import any module it is told."""
    if isinstance(node, list):
        return all(map(_is_stock, node))
    if not isinstance(node, dict):
        return True
    name = str(node.get("class_name"))
    if name in _HOLDS_CODE:
        return False
    if "module" in node:
        module = str(node["module"])
        if module.split(".")[0] != "keras" and module not in _OWN_MODULES:
            return False
        # Keras would also call one of its own functions, if that stood in a layer's place.
        with contextlib.suppress(ImportError):  # another version's, which Keras then reports
            if not isinstance(getattr(importlib.import_module(module), name, object), type):
                return False
    return all(map(_is_stock, node.values()))
