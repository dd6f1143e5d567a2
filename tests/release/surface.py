"""Describes the public interface as plain values, without its annotations."""

import argparse
import dataclasses
import importlib
import inspect
import typing
from collections.abc import Mapping

import dbx_lib
from dbx_lib.cli.arguments import make_parser

# The function `predict` is not annotated, so its result is described with the outputs.
_WITH_RESULT_TYPES = """
    train evaluate check doctor export register tune
    benchmark_input benchmark_train benchmark_predict
"""
_APPLICATIONS = """
    ConvNeXtTiny ConvNeXtSmall ConvNeXtBase ConvNeXtLarge ConvNeXtXLarge
    DenseNet121 DenseNet169 DenseNet201 EfficientNetB0 EfficientNetB1 EfficientNetB2
    EfficientNetB3 EfficientNetB4 EfficientNetB5 EfficientNetB6 EfficientNetB7
    EfficientNetV2B0 EfficientNetV2B1 EfficientNetV2B2 EfficientNetV2B3
    EfficientNetV2S EfficientNetV2M EfficientNetV2L InceptionResNetV2 InceptionV3
    NASNetLarge NASNetMobile MobileNet MobileNetV2 MobileNetV3Large MobileNetV3Small
    ResNet50 ResNet101 ResNet152 ResNet50V2 ResNet101V2 ResNet152V2 VGG16 VGG19 Xception
"""
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101")
AUGMENTATIONS = (
    *("random_flip", "random_vertical_flip", "random_quarter_turn", "random_scale"),
    *("random_rotation", "random_crop", "pad_and_crop", "random_resized_crop"),
    *("random_brightness", "color_jitter", "random_erasing", "auto_augment", "rand_augment"),
    *("mixup", "cutmix"),
)
_CLASSIFYING = {
    "task": {"type": "classification"},
    "model": {"name": "resnet18"},
    "image_size": 32,
    "train_data": {"type": "parquet", "path": "/data/train"},
    "optimizer": {"name": "sgd"},
    "global_batch_size": 8,
    "epochs": 2,
}
_SEGMENTING = _CLASSIFYING | {
    "task": {"type": "segmentation", "num_classes": 3},
    "model": {"name": "pspnet"},
}
_SOURCES = {
    "image_folder": {"path": "/data/train"},
    "mask_folder": {"images": "/data/images", "masks": "/data/masks"},
    "tfrecord": {"path": "/data/train"},
    "parquet": {"path": "/data/train"},
    "table": {"name": "pets"},
    "petastorm": {"url": "/data/train"},
    "tfds": {"name": "pets"},
    "arrays": {"path": "/data/train.npz"},
}
_SCHEDULES = {
    **{name: {} for name in ("constant", "poly", "polynomial", "cosine")},
    "exponential": {"decay_rate": 0.5},
    "inverse_time": {"decay_rate": 0.5},
    "piecewise": {"factors": {1: 0.1}},
}


def plain(value):
    """Settings become dicts, which may gain keys. A mapping is a value, so it becomes pairs."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return [plain(pair) for pair in value.items()]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def arguments_of(function):
    """An argument that can be given only by its name has no position."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {f.name: f.default_factory for f in fields if callable(f.default_factory)}
    arguments, required = {}, []
    for position, (name, given) in enumerate(inspect.signature(function).parameters.items()):
        arguments[name] = {"kind": given.kind.name.lower()}
        if given.kind not in (given.KEYWORD_ONLY, given.VAR_KEYWORD):
            arguments[name]["position"] = position
        if given.default is not given.empty:
            default = factories[name]() if name in factories else given.default
            arguments[name]["default"] = plain(default)
        elif given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            required.append(name)
    return {"arguments": arguments, "required": required}


def _describe(value):
    if not callable(value):
        return {}
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        return arguments_of(value)
    public = [c for c in value.__mro__ if c.__module__ == "builtins" or c.__name__ in dir(dbx_lib)]
    return arguments_of(value) | {"caught_as": {"names": [c.__name__ for c in public]}}


def public_names():
    modules = (dbx_lib, dbx_lib.models, dbx_lib.data)
    return {f"{m.__name__}.{n}": _describe(getattr(m, n)) for m in modules for n in m.__all__}


def worker():
    current = dbx_lib.current_worker()
    return {name: _describe(getattr(current, name)) for name in dir(current) if name[0] != "_"}


def _fields_in(hint):
    """The fields of a result type, and of the types that it holds in lists and dicts."""
    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        return {field.name: _fields_in(hints[field.name]) for field in dataclasses.fields(hint)}
    return {name: f for part in typing.get_args(hint) for name, f in _fields_in(part).items()}


def results():
    functions = {name: getattr(dbx_lib, name) for name in _WITH_RESULT_TYPES.split()}
    hints = {name: typing.get_type_hints(f)["return"] for name, f in functions.items()}
    return {name: _fields_in(hint) for name, hint in (hints | {"Result": dbx_lib.Result}).items()}


def commands(parser=None):
    flags, required, below, position = {}, [], {}, 0
    for action in (parser or make_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            below = {name: commands(child) for name, child in action.choices.items()}
        elif not isinstance(action, argparse._HelpAction):
            about = {"default": plain(action.default), "choices": plain(action.choices)}
            about |= {"nargs": action.nargs, "repeats": isinstance(action, argparse._AppendAction)}
            if not action.option_strings:
                about["position"], position = position, position + 1
            names = action.option_strings or [action.dest]
            flags |= dict.fromkeys(names, about)
            required += names[:1] * action.required
    return {"flags": flags, "required": required, "commands": below}


def _experiment(base=_CLASSIFYING, **keys):
    return plain(dbx_lib.Experiment(**base | keys))


def experiment_keys():
    """The fields that an experiment has when only the required keys of a variant are given."""
    found = {"classification": _experiment(), "segmentation": _experiment(_SEGMENTING)}
    for name in (*RESNETS, "EfficientNetB0"):
        found[f"model {name}"] = _experiment(model={"name": name})["model"]
    found["model builder"] = _experiment(model={"builder": "my_models:build"})["model"]
    for kind, keys in _SOURCES.items():
        base = _SEGMENTING if kind == "mask_folder" else _CLASSIFYING
        found[f"source {kind}"] = _experiment(base, train_data={"type": kind} | keys)["train_data"]
    for name in AUGMENTATIONS:
        found[f"augment {name}"] = _experiment(augment=[{"name": name}])["augment"][0]
    found["augment function"] = _experiment(augment=[{"function": "mine:blur"}])["augment"][0]
    for name in ("sgd", "rmsprop", "adam", "adamw"):
        found[f"optimizer {name}"] = _experiment(optimizer={"name": name})["optimizer"]
    for name, keys in _SCHEDULES.items():
        optimizer = {"name": "sgd", "schedule": {"name": name} | keys}
        found[f"schedule {name}"] = _experiment(optimizer=optimizer)["optimizer"]["schedule"]
    optimizer = {"name": "sgd", "lookahead": True}
    found["lookahead"] = _experiment(optimizer=optimizer)["optimizer"]["lookahead"]
    for key in ("ema", "early_stopping", "reduce_on_plateau"):
        found[key] = _experiment(validation_fraction=0.2, **{key: True})[key]
    return found


def experiment_choices():
    """What each of a key's released choices is read as."""
    choices = {
        "model.name": _APPLICATIONS.split(),
        "model.backbone": RESNETS,
        "model.stem": ("plain", "deep", "small"),
        "model.output_stride": (8, 16, 32),
        "model.weights": ("imagenet",),
        "loader.cache": ("none", "memory", "disk"),
        "precision": ("float32", "bfloat16", "float16"),
        "class_weights": ("balanced",),
        "monitor": ("val_loss", "val_accuracy", "val_top5_accuracy", "val_miou", "val_iou_2"),
    }

    def read_as(key, value):
        base = _SEGMENTING if key == "model.backbone" or "iou" in str(value) else _CLASSIFYING
        outer, _, inner = key.partition(".")
        if not inner:
            return _experiment(base, **{key: value})[key]
        return _experiment(base, **{outer: base.get(outer, {}) | {inner: value}})[outer][inner]

    return {key: {str(v): read_as(key, v) for v in values} for key, values in choices.items()}


def keras_layers():
    """By registered name, the layers that a stored architecture imports from `pyramid`."""
    import keras

    pyramid = importlib.import_module("dbx_lib.models.pyramid")
    return {
        name: arguments_of(layer.__init__) | {"module": layer.__module__}
        for name, layer in keras.saving.get_custom_objects().items()
        if name.startswith("dbx_lib>") and getattr(pyramid, layer.__name__, None) is layer
    }


def weights():
    """Each weight's shape, by layer, for every kind of stem, block and head."""
    small = {"input_shape": (32, 32, 3), "num_classes": 3, "width": 0.0625}
    models = {
        "resnet18": dbx_lib.models.resnet(**small, backbone="resnet18"),
        "resnet50, deep stem": dbx_lib.models.resnet(**small, backbone="resnet50", stem="deep"),
        "resnet18, small stem, hidden layer": dbx_lib.models.classifier(
            **small, name="resnet18", stem="small", hidden_units=5, head_batch_norm=True
        ),
        "pspnet": dbx_lib.models.pspnet(
            **small, backbone="resnet18", head_channels=8, auxiliary_head=True
        ),
    }
    return {
        name: {
            "count": len(model.weights),  # a stored run could not fill a new weight
            "layers": {
                layer.name: {weight.name: list(weight.shape) for weight in layer.weights}
                for layer in model.layers
                if layer.weights
            },
        }
        for name, model in models.items()
    }


PARTS = {
    part.__name__: part
    for part in (
        *(public_names, worker, results, commands),
        *(experiment_keys, experiment_choices, keras_layers, weights),
    )
}
