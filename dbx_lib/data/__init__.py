"""Sources fetch examples by position; the order, decoding and augmentation are shared by all."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dbx_lib.api import load
    from dbx_lib.data.sources import (
        Arrays,
        Coco,
        Csv,
        ImageFolder,
        Labelme,
        MaskFolder,
        Parquet,
        Petastorm,
        Table,
        Tfds,
        TFRecord,
        Voc,
        Yolo,
    )

__all__ = [
    "Arrays",
    "Coco",
    "Csv",
    "ImageFolder",
    "Labelme",
    "MaskFolder",
    "Parquet",
    "Petastorm",
    "TFRecord",
    "Table",
    "Tfds",
    "Voc",
    "Yolo",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # `load` asks for this process's rank, so it lives above this package and is only named here.
    home = "dbx_lib.api" if name == "load" else f"{__name__}.sources"
    return getattr(importlib.import_module(home), name)


def __dir__() -> list[str]:
    return __all__
