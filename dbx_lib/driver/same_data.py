"""Decides whether runs were scored on the same data, by its content and not by its place."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dbx_lib import console, storage
from dbx_lib.data.loading.fetching import fetch_in_order
from dbx_lib.data.record import Record
from dbx_lib.data.split import Split
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.training.example_records import ExampleRecords
from dbx_lib.training.origins import find_origins

_FIX = (
    "Score them all on one set that none has trained on, with --split test "
    "--set 'test_data={type: ..., ...}' (in Python, split= and overrides=)."
)


class Pictures(NamedTuple):
    """For each of a split's examples."""

    numbers: np.ndarray  # of the stored picture, which its tiles share
    digests: np.ndarray  # of that picture's stored bytes

    def counted(self) -> Counter[int]:
        return Counter(self.digests[np.unique(self.numbers, return_index=True)[1]].tolist())


def _refusal(first: str, other: str, reason: str, fix: str = _FIX) -> InputError:
    return InputError(f"'{first}' and '{other}' cannot be ranked, since {reason}. {fix}")


def check_same_classes(names: Sequence[str], runs: Sequence[TrainedModel]) -> None:
    """Classes that have only numbers match any names, and the labels then tell."""
    fix = "Compare runs that were trained with the same task and task.class_names."

    def is_named(run: TrainedModel) -> bool:
        return not all(name.isdigit() for name in run.class_names)

    first = next((n for n, run in enumerate(runs) if is_named(run)), 0)
    task, classes = runs[first].task.type, runs[first].class_names
    for name, run in zip(names, runs, strict=True):
        if run.task.type != task:
            raise _refusal(names[first], name, f"their tasks are {task} and {run.task.type}", fix)
        if len(own := run.class_names) != len(classes):
            reason = f"they have {len(classes)} and {len(own)} classes"
            raise _refusal(names[first], name, reason, fix)
        for number, pair in enumerate(zip(classes, own, strict=True) if is_named(run) else ()):
            if pair[0] != pair[1]:
                reason = f"class {number} is '{pair[0]}' in one and '{pair[1]}' in the other"
                raise _refusal(names[first], name, reason, fix)


def _digest(record: Record) -> bytes:
    try:
        return replace(record, label=b"").fetched().digest()
    except UnreadableError:  # or it is a scene that is too large to hold
        if record.problem or not (isinstance(record.image, str) and storage.exists(record.image)):
            return b""
    try:
        with storage.open_reader(record.image, storage.stat(record.image).size) as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return b""  # the ranks will refuse it, or skip it


def identify(splits: Sequence[Split]) -> list[Pictures]:
    """Reads each split's pictures, but decodes none."""
    by_path: dict[str, bytes] = {}

    def identity(_: int, record: Record) -> int:
        if not isinstance(path := record.image, str):
            return int.from_bytes(_digest(record)[:8])
        if path not in by_path:
            by_path[path] = _digest(record)[:8]
        return int.from_bytes(by_path[path])

    found = []
    for split in splits:
        whole, numbers, _ = find_origins(split.source)
        wanted, places = np.unique(numbers, return_inverse=True)
        digests = np.empty(len(wanted), np.uint64)
        with console.progress("Identifying the pictures", len(wanted), leave=False) as bar:
            for place, digest in enumerate(fetch_in_order(whole, wanted, identity)):
                digests[place] = digest
                bar.update()
        whole.release()
        found.append(Pictures(numbers, digests[places]))
    return found


def check_same_pictures(names: Sequence[str], pictures: Sequence[Pictures]) -> None:
    first = pictures[0].counted()
    for name, own in zip(names[1:], (one.counted() for one in pictures[1:]), strict=True):
        if own != first:
            reason = (
                f"they are scored on different data: {first.total():,} and {own.total():,} "
                f"pictures, of which {(first & own).total():,} are the same (a resized copy is not)"
            )
            raise _refusal(names[0], name, reason)


def paired(
    names: Sequence[str],
    records: Sequence[ExampleRecords],
    pictures: Sequence[Pictures],
    *,
    are_cut_alike: bool,
) -> list[ExampleRecords]:
    """A record for each picture, in one order and with the same groups, or else a refusal.

    Masks that were cut into other tiles have other digests, so only their counts are compared.
    """
    scored = [
        Pictures(*(part[own.positions] for part in all_))
        for own, all_ in zip(records, pictures, strict=True)
    ]
    check_same_pictures(names, scored)
    ordered = []
    for own, (numbers, digests) in zip(records, scored, strict=True):
        own, digests = own.pooled(numbers), digests[np.unique(numbers, return_index=True)[1]]
        labels = (
            own.label_digests if are_cut_alike else own.class_counts()[1] @ np.arange(own.classes)
        )
        ordered.append(own.take(np.lexsort((labels, digests))))
    first = ordered[0]
    for name, own in zip(names[1:], ordered[1:], strict=True):
        differs = (first.class_counts()[1] != own.class_counts()[1]).getnnz(axis=1) > 0
        differs |= are_cut_alike & (first.label_digests != own.label_digests)
        if differs.any():
            reason = (
                f"they are scored on different data: the labels of {differs.sum():,} of the "
                f"{len(own):,} pictures differ, such as {first.files[differs.argmax()]}"
            )
            raise _refusal(
                names[0], name, reason, f"{_FIX} They must also map and ignore its labels alike."
            )
    return [replace(own, groups=_shared_groups(ordered)) for own in ordered]


def _shared_groups(records: Sequence[ExampleRecords]) -> np.ndarray | None:
    """The coarsest that any run knows of."""
    known = (own.groups for own in records if own.groups is not None)
    groups = min(known, key=lambda own: len(np.unique(own)), default=None)
    return None if groups is None or len(np.unique(groups)) == len(groups) else groups
