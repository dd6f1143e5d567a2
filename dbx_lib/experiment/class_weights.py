"""How much each class counts in the training loss."""

from typing import Literal

import numpy as np

from dbx_lib.config.schema import NonNegative, suggest
from dbx_lib.data.labels.coding import count_values
from dbx_lib.data.labels.index import NO_LABEL
from dbx_lib.data.split import Split
from dbx_lib.errors import InputError

ClassWeights = Literal["balanced"] | tuple[NonNegative, ...] | dict[int | str, NonNegative]


def weights_by_class(setting: ClassWeights | None, train: Split) -> np.ndarray | None:
    if setting is None:
        return None
    names = train.class_names()
    if isinstance(setting, str):
        return _balanced(train)
    if isinstance(setting, tuple):
        if len(setting) != len(names):
            raise InputError(
                f"class_weights has {len(setting)} entries for {len(names)} classes. Give one each."
            )
        return np.array(setting, np.float32)
    weights = np.ones(len(names), np.float32)
    for key, weight in setting.items():
        if key not in (range(len(names)) if isinstance(key, int) else names):
            advice = suggest(key, range(len(names)) if isinstance(key, int) else names[:1000])
            raise InputError(f"class_weights has '{key}', which is no class. {advice}")
        if isinstance(key, int) and str(key) in names and names[key] != str(key):
            raise InputError(
                f"class_weights has {key}, which is one class's name and another's number. "
                f"List the weights in the classes' order: {', '.join(names[:10])}."
            )
        weights[key if isinstance(key, int) else names.index(key)] = weight
    return weights


def _balanced(train: Split) -> np.ndarray:
    """Every class that has examples gets the same total weight, and the mean weight is 1."""
    assert train.source.labels
    counts = np.zeros(train.target.num_classes)
    for stored, count in zip(*count_values(train.source.labels.values), strict=True):
        if stored != NO_LABEL and (label := train.target.class_of(int(stored))) is not None:
            counts[label] += count
    return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)
