"""What a report says of each example: its row in examples.csv, and its caption on the page."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from dbx_lib.inference.records import UNKNOWN_GROUP, ExampleRecords
from dbx_lib.portable.predictions import NAME_SEPARATOR
from dbx_lib.reports.bootstrap import class_figure
from dbx_lib.specs import LabelKind

_TILE = re.compile(r" \(the tile at (x=\d+, y=\d+)\)$")

Columns = dict[str, list[Any]]


def _named(counts: sparse.csr_matrix, names: Sequence[str]) -> list[str]:
    return [NAME_SEPARATOR.join(names[n] for n in row) for row in (counts > 0).tolil().rows]


def _of_classes(records: ExampleRecords, names: Sequence[str]) -> Columns:
    _, true, said = records.class_counts()
    return {
        "truth": _named(true, names),
        "prediction": _named(said, names),
        "is_right": records.totals[:, 1].astype(int).tolist(),
        "prediction_probability": records.confidences.tolist(),
        "truth_probability": np.exp(-records.losses).tolist(),
    }


def _of_sets(records: ExampleRecords, names: Sequence[str]) -> Columns:
    right, true, said = records.class_counts()
    return {
        "truth": _named(true, names),
        "prediction": _named(said, names),
        "is_right": (records.error_shares == 0).astype(int).tolist(),
        "missed": _named(true - right, names),
        "added": _named(said - right, names),
    }


def _of_masks(records: ExampleRecords, names: Sequence[str]) -> Columns:
    right, true, said = records.class_counts()
    rows, classes = true.nonzero()
    parts = (np.asarray(counts[rows, classes]).ravel() for counts in (right, true, said))
    ious = np.bincount(rows, class_figure("iou", *parts), len(records))
    missed = true - right
    most_missed = zip(np.asarray(missed.argmax(axis=1)).ravel(), missed.getnnz(axis=1), strict=True)
    return {
        "pixels": records.totals[:, 2].astype(int).tolist(),
        "accuracy": (1 - records.error_shares).tolist(),
        "miou": (ious / np.maximum(np.bincount(rows, minlength=len(records)), 1)).tolist(),
        "most_missed": [names[number] if has else "" for number, has in most_missed],
    }


def example_columns(records: ExampleRecords, kind: LabelKind, names: Sequence[str]) -> Columns:
    """An example whose labels are all ignored has only a name."""
    columns: Columns = {"file": [_TILE.sub("", file) for file in records.files]}
    if any(tiles := [found and found[1] for found in map(_TILE.search, records.names)]):
        columns["tile"] = tiles
    if records.groups is not None and UNKNOWN_GROUP not in records.groups:
        columns["group"] = records.groups.tolist()
    own = {"class": _of_classes, "set": _of_sets, "mask": _of_masks}[kind](records, names)
    is_counted = (records.totals[:, 2] > 0).tolist()
    for title, cells in ({"loss": records.losses.tolist()} | own).items():
        columns[title] = [c if has else None for c, has in zip(cells, is_counted, strict=True)]
    return columns
