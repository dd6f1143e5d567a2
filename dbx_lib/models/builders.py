"""Finds the function behind `model.builder`, and builds whichever model the settings describe."""

import importlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from dbx_lib import storage
from dbx_lib.config.schema import suggest
from dbx_lib.errors import InputError
from dbx_lib.models.pretrained import Weights
from dbx_lib.models.settings import AnyModel, Custom, PSPNet

Builder = Callable[..., Any]


def find_builder(builder: str | Builder) -> Builder:
    """Import `file.py:function` or `package.module:function`."""
    if callable(builder):
        return builder
    home, _, name = builder.rpartition(":")
    is_module = all(part.isidentifier() for part in home.split("."))
    if not (is_module or home.endswith(".py")) or not name.isidentifier():
        raise InputError(
            f"model.builder is '{builder}'. Write file.py:function or package.module:function, "
            "or pass the function itself in Python."
        )
    try:
        module = _run_file(home) if home.endswith(".py") else importlib.import_module(home)
    except (ImportError, SyntaxError, FileNotFoundError) as error:
        raise InputError(f"Cannot import {home} for model.builder: {error}.") from None
    if not callable(function := getattr(module, name, None)):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{home} has no function '{name}'. {suggest(name, public)}")
    return function


def _run_file(path: str) -> types.ModuleType:
    module = types.ModuleType("dbx_lib_builder")
    module.__file__ = path
    code = compile(storage.read_bytes(path), path, "exec")
    folder = os.path.dirname(storage.local_path(path) or "")
    if folder and folder not in sys.path:
        sys.path.append(folder)  # as for a script, the files beside it can be imported
    # Dataclasses look their module up. It then leaves, so its functions reach the ranks by value.
    sys.modules[module.__name__] = module
    try:
        exec(code, vars(module))
    finally:
        del sys.modules[module.__name__]
    return module


def build_model(
    settings: AnyModel, input_shape: tuple[int, ...], num_classes: int, pretrained: Weights | None
) -> Any:
    """The model to train. Outputs after the first are auxiliary."""
    import keras

    from dbx_lib.models.psp import build_pspnet
    from dbx_lib.models.resnets import build_resnet

    if isinstance(settings, PSPNet):
        return build_pspnet(settings, input_shape, num_classes, pretrained)
    if not isinstance(settings, Custom):
        return build_resnet(settings, input_shape, num_classes, pretrained)
    model = find_builder(settings.builder)(input_shape, num_classes)
    if not isinstance(model, keras.Model):
        raise InputError(
            f"model.builder returned {type(model).__module__}.{type(model).__name__}. "
            "Return a keras.Model, made with Keras 3."
        )
    if not model.built:
        model(keras.ops.zeros((1, *input_shape)))
    return model
