"""Fits a source's stored labels to the task's classes."""

from dataclasses import replace
from typing import Any

import numpy as np

from dbx_lib.config.schema import suggest
from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.labels.coding import LabelCoding
from dbx_lib.data.prepare.sampling import read_stored_labels
from dbx_lib.data.sources.base import Source, SourceSettings
from dbx_lib.errors import InputError
from dbx_lib.specs import TargetSpec

_MAX_INFERRED_CLASSES = 1_000_000
_PROBED_MASKS, _PROBED_BYTES = 100, 64 << 20


def code_labels(source: Source, settings: SourceSettings, target: TargetSpec) -> LabelCoding:
    """If `target` has 0 classes, there are as many as the source's labels need."""
    labels, num_classes = source.labels, target.num_classes
    names, label_map = source.class_names or (), {}
    given = settings.label_map
    # Numbers are places in the list of names, unless they can only be the names themselves.
    if all(str(key) in names for key in given) and any(
        key not in range(len(names)) for key in given
    ):
        given = {str(key): label for key, label in given.items()}
    for key, label in given.items():
        if isinstance(key, str) and key not in names:
            advice = suggest(key, names[:1000]) if names else "Its labels are numbers."
            raise InputError(f"label_map has '{key}', which is no class of the data. {advice}")
        label_map[names.index(key) if isinstance(key, str) else key] = label
    if labels and not num_classes:
        stored = {*range(labels.width or len(names)), *labels.distinct()}
        top = max((label_map.get(n, n + settings.label_offset) for n in stored), default=0)
        if top >= _MAX_INFERRED_CLASSES:
            raise InputError(
                f"The labels go up to {top}, so they seem to be identifiers. Number the classes "
                "from 0, with label_map, or store the labels as text."
            )
        num_classes = max(2, top + 1)
    is_mapped = bool(label_map or settings.label_offset or names)
    if labels and labels.width not in (None, num_classes) and not is_mapped:
        raise InputError(
            f"A row of labels has {labels.width} entries, but there are {num_classes} classes. "
            "Give each class one entry, or correct task.num_classes or task.class_names."
        )
    own: dict[str, Any] = {"label_offset": settings.label_offset, "label_map": label_map}
    return LabelCoding(**vars(replace(target, num_classes=num_classes)) | own)


def make_decoder(source: Source, settings: SourceSettings, target: TargetSpec) -> Decoder:
    coding, names = code_labels(source, settings, target), source.mask_names or ()
    if source.labels and source.labels.distinct() == {-1} and coding.class_of(-1) is None:
        raise InputError(
            "Every label is -1, which marks a split as unlabelled. It cannot be trained on or "
            "scored, so remove it from the experiment; `dbx-lib predict` can still read it."
        )
    known = (*range(len(names)), 255)
    if names and (strange := [value for value in coding.label_map if value not in known]):
        raise InputError(
            f"label_map has {strange[0]}, but the annotations' classes are numbered 0 to "
            f"{len(names) - 1}, whatever their ids. Use their names as its keys."
        )
    if len(names) > coding.num_classes and not (settings.label_map or settings.label_offset):
        raise InputError(
            f"The annotations have {len(names)} classes with the background, but the task has "
            f"{coding.num_classes}. Set task.num_classes to {len(names)}, or give a label_map."
        )
    return Decoder(
        coding=coding,
        colors=getattr(settings, "colors", None),
        snap=getattr(settings, "snap", False),
        has_range=bool(settings.pixel_range),
    )


def inherit_mapping(
    source: Source, own: SourceSettings, train: SourceSettings, target: TargetSpec
) -> SourceSettings:
    """`own` with the training data's mapping, unless it has one or its values do not fit."""
    if own.label_map or own.label_offset or not (train.label_map or train.label_offset):
        return own
    names = source.class_names or ()
    known = {key: to for key, to in train.label_map.items() if isinstance(key, int) or key in names}
    heir = replace(own, label_map=known, label_offset=train.label_offset)
    decoder = make_decoder(source, heir, target)
    if source.labels:
        values = source.labels.distinct()
    else:
        count = min(len(source), _PROBED_MASKS, _PROBED_BYTES // max(1, source.example_bytes))
        positions = np.arange(count) * len(source) // max(1, count)
        values = set().union(*read_stored_labels(source, decoder, positions))
    return own if None in map(decoder.coding.class_of, values) else heir
