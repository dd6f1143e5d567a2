"""Matches the classes of several runs by name, since their numbers shift when one is added."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dbx_lib.data.labels.coding import LabelCoding
from dbx_lib.data.labels.index import StoredLabel
from dbx_lib.errors import InputError
from dbx_lib.experiment.written_labels import WrittenLabels
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.specs import IGNORED


@dataclass(frozen=True, kw_only=True)
class SharedClasses:
    """In the order of the first run."""

    names: list[str]
    numbers: list[list[int]]  # by run, its own number for each
    unshared: list[list[str]]  # by run, the names of its other classes


def _is_named(run: TrainedModel) -> bool:
    return not all(re.fullmatch(r"[\d+-]+", name) for name in run.class_names)


def _stored_values(run: TrainedModel) -> list[str]:
    """How its data writes each class: a number, or a mask's colour."""
    written = WrittenLabels(run.description)
    if run.description.stored_names:
        return run.class_names
    if run.task.target.per_pixel:
        return list(map(str, written.mask_values or range(len(run.class_names))))
    return ["+".join(map(str, values)) for values in written.values]


def _identities(names: Sequence[str], runs: Sequence[TrainedModel]) -> list[list[str]]:
    """By run and class, what it is known by."""
    if all(map(_is_named, runs)):
        return [run.class_names for run in runs]
    numbered = next(name for name, run in zip(names, runs, strict=True) if not _is_named(run))
    for name, run in zip(names, runs, strict=True):
        if _is_named(run) and run.description.stored_names:
            raise InputError(
                f"The classes of '{name}' have names and those of '{numbered}' have numbers, so "
                "nothing tells which is which. Train both with the same task.class_names."
            )
    values = list(map(_stored_values, runs))
    places = [list(map(str, range(len(own)))) for own in values]
    mapped = {tuple(own) for own, plain in zip(values, places, strict=True) if own != plain}
    # One run may have had the same classes in a copy that was numbered from 0, such as packed data.
    is_renumbered = len(mapped) == 1 and len(set(map(len, values))) == 1
    return places if is_renumbered and len(set(map(frozenset, values))) > 1 else values


def share_classes(names: Sequence[str], runs: Sequence[TrainedModel]) -> SharedClasses:
    for name, run in zip(names, runs, strict=True):
        if run.task.type != (task := runs[0].task.type):
            raise InputError(
                f"'{names[0]}' and '{name}' cannot be ranked, since their tasks are {task} and "
                f"{run.task.type}. Compare runs of one task."
            )
    known = [
        {key: number for number, key in enumerate(own) if number != run.task.target.ignore_label}
        for run, own in zip(runs, _identities(names, runs), strict=True)
    ]
    shared = dict.fromkeys(key for key in known[0] if all(key in own for own in known))
    if len(shared) < (1 if runs[0].task.target.kind == "set" else 2):
        lists = (
            f"'{name}' has {', '.join([*own][:10])}" for name, own in zip(names, known, strict=True)
        )
        raise InputError(
            f"The runs share too few classes to be ranked: {'; '.join(lists)}. Classes are matched "
            "by name, so give the same ones the same names."
        )
    numbers = [[own[key] for key in shared] for own in known]
    shown = [run.class_names for run in runs]
    return SharedClasses(
        names=[shown[0][number] for number in numbers[0]],
        numbers=numbers,
        unshared=[
            [all_[number] for key, number in own.items() if key not in shared]
            for all_, own in zip(shown, known, strict=True)
        ],
    )


@dataclass(frozen=True, kw_only=True)
class SharedCoding(LabelCoding):
    """Gives one run the labels of another's data. A class that is not shared is ignored."""

    data: LabelCoding  # of the run whose data it is
    numbers: dict[int, int]  # from that run's classes to this one's

    @classmethod
    def of(cls, run: TrainedModel, data: LabelCoding, numbers: dict[int, int]) -> "SharedCoding":
        return cls(
            **vars(replace(run.task.target, num_classes=len(run.class_names))),
            label_offset=data.label_offset,
            label_map=data.label_map,
            data=data,
            numbers=numbers,
        )

    def class_of(self, stored: int) -> int | None:
        label = self.data.class_of(stored)
        return None if label is None else self.numbers.get(label, IGNORED)

    def code(self, stored: StoredLabel | np.ndarray, name: str) -> int | np.ndarray:
        label = super().code(stored, name)
        if not isinstance(stored, tuple):
            return label
        is_shared = np.isin(np.arange(self.num_classes), list(self.numbers.values()))
        return np.where(is_shared, label, IGNORED)
