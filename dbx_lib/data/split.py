"""Opens a source on the driver, checks a sample of it, and takes its fingerprint."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dbx_lib.data.example import decode_example
from dbx_lib.data.labels import IGNORED, LabelCoding, list_values
from dbx_lib.data.order import hold_out
from dbx_lib.data.sources.base import Source, SourceSettings, Subset, count_examples
from dbx_lib.errors import InputError

# Part of the stored fingerprint's definition. Workers check every example as they read it.
SAMPLE_SIZE = 1000


@dataclass(frozen=True, kw_only=True)
class Split:
    """Training, validation or test data, ready to be sent to the ranks."""

    source: Source
    coding: LabelCoding
    fingerprint: dict[str, Any]

    def __len__(self) -> int:
        return count_examples(self.source)

    def divide(self, fraction: float) -> tuple["Split", "Split"]:
        """A training and a validation part."""
        kept, held = hold_out(len(self), fraction)
        return (
            replace(self, source=Subset(self.source, kept)),
            replace(self, source=Subset(self.source, held)),
        )

    def class_names(self) -> list[str]:
        """By class: the stored names that became it, or else its number."""
        names: list[list[str]] = [[] for _ in range(self.coding.num_classes)]
        for stored, name in enumerate(self.source.class_names or ()):
            if (label := self.coding.class_of(stored)) not in (None, IGNORED):
                names[label or 0].append(name)
        return ["+".join(merged) or str(label) for label, merged in enumerate(names)]


def survey(
    source: Source,
    settings: SourceSettings,
    *,
    num_classes: int,
    ignore_label: int | None,
    training: bool,
) -> Split:
    """Raise `InputError` for whatever a sample of the data shows to be wrong."""
    coding = LabelCoding(
        num_classes=num_classes,
        ignore_label=ignore_label,
        label_offset=settings.label_offset,
        label_map=settings.label_map,
        colors=getattr(settings, "colors", None),
    )
    total = count_examples(source)
    sample = np.arange(min(total, SAMPLE_SIZE)) * total // min(total, SAMPLE_SIZE)
    content = hashlib.sha256()
    holders: dict[int, str] = {}  # for each stored value, a file that has it
    for digest, found in _inspect(source, coding, sample):
        content.update(digest)
        holders = found | holders
    if source.stored_labels is not None:
        unseen = np.unique(source.stored_labels, return_index=True)[1]
    else:
        unseen = np.setdiff1d(np.arange(total), sample)
    # Look on: at every class of a list of labels, and at masks until a second class turns up.
    for start in range(0, len(unseen), SAMPLE_SIZE):
        if source.stored_labels is None and _is_varied(holders, coding, training):
            break
        for _, found in _inspect(source, coding, np.sort(unseen[start : start + SAMPLE_SIZE])):
            holders = found | holders
    if not _is_varied(holders, coding, training):
        raise InputError(_explain_one_class(holders, coding))
    fingerprint = {
        "examples": total,
        "names_and_sizes": source.listing_digest[:16],
        "content": content.hexdigest()[:16],
    }
    return Split(source=source, coding=coding, fingerprint=fingerprint)


def _inspect(
    source: Source, coding: LabelCoding, positions: np.ndarray
) -> Iterator[tuple[bytes, dict[int, str]]]:
    def inspect(position: int) -> tuple[bytes, dict[int, str]]:
        (record,) = source.read([position])
        _, values = decode_example(record, coding)
        label = record.label if isinstance(record.label, bytes) else b"%d" % record.label
        return hashlib.sha256(record.image + label).digest(), dict.fromkeys(
            values, record.label_name
        )

    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(inspect, positions.tolist())


def _is_varied(holders: dict[int, str], coding: LabelCoding, training: bool) -> bool:
    found = {coding.class_of(value) for value in holders}
    # One class can be evaluated, but beside ignored pixels it means a forgotten label_map.
    return len(found - {IGNORED}) >= (2 if training or IGNORED in found else 1)


def _explain_one_class(holders: dict[int, str], coding: LabelCoding) -> str:
    found = f"The labels hold only the values {list_values(holders)}"
    if ignored := [value for value in holders if coding.class_of(value) == IGNORED]:
        value = ignored[0]
        return (
            f"{found}, and {value}, as in {holders[value]}, is ignored (task.ignore_label), which "
            f"leaves nothing to tell apart. If it is a class, give the source label_map: "
            f"{{{value}: 1}}."
        )
    return (
        f"{found}, as in {next(iter(holders.values()))}, which is a single class. "
        "Add examples of another, or correct the source's path or label_map."
    )
