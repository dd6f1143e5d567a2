"""How much each class counts in training: in the loss, and in how often its pictures come."""

from collections import Counter
from dataclasses import replace
from typing import Literal

import numpy as np

from dbx_lib.config.schema import NonNegative, suggest
from dbx_lib.data.prepare.sampling import read_stored_labels, sample_positions
from dbx_lib.data.prepare.statistics import collect_statistics
from dbx_lib.data.sources.base import Subset
from dbx_lib.data.spark_jobs import Parallelizer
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
    labels = train.source.labels
    stored = Counter(labels.values.tolist()) if labels else _count_pixels(train)
    names = list(map(str, range(train.target.num_classes)))
    counts = np.array([*train.target.tally(stored, names)[0].values()], np.float64)
    # A class that a sample of masks lacks may still occur, and one pixel must not outweigh a batch.
    least = 1 if labels else counts[counts > 0].min()
    return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, least)).astype(np.float32)


def _count_pixels(train: Split) -> Counter[int]:
    """By stored value, in a fixed sample, so that a resumed run finds the same."""
    sample = Subset.of(train.source, sample_positions(train.source))
    return collect_statistics(sample, train.decoder, Parallelizer(), "the masks").values


def with_balanced_sampling(train: Split, power: float) -> Split:
    """A picture comes by its rarest class, as in Gupta et al. (2019). All masks are read for it."""
    if not power:
        return train
    if labels := train.source.labels:
        owners, stored = labels.owners(), labels.values
    else:
        owners, stored = read_stored_labels(train.source, train.decoder)
    owners, classes = np.unique(np.stack(train.target.strata(owners, stored)), axis=1)
    holders = np.bincount(classes)[classes]
    # Pictures with no class are a kind of their own, but never a favoured one.
    rarest = np.full(len(train), holders.max(initial=len(train) - len(np.unique(owners))))
    np.minimum.at(rarest, owners, holders)
    weights = 1 / rarest**power
    return replace(train, frequencies=(weights / weights.mean()).astype(np.float32))
