"""Model builders. A model takes RGB from 0 to 255, channels last, and returns logits."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dbx_lib.models.psp import pspnet
    from dbx_lib.models.resnets import resnet

__all__ = ["pspnet", "resnet"]
_HOMES = {"pspnet": "psp", "resnet": "resnets"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the driver can read settings without loading TensorFlow.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
