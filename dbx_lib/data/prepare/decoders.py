"""Fits a source's stored labels to the task's target."""

from dataclasses import replace

import numpy as np

from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.decode.masks import MaskReader, Palette
from dbx_lib.data.prepare.sampling import read_stored_labels
from dbx_lib.data.sources.base import Source, SourceSettings, Subset
from dbx_lib.portable.scaling import Scaling
from dbx_lib.targets import Target

_PROBED_MASKS, _PROBED_BYTES = 100, 64 << 20


def make_decoder(
    source: Source,
    settings: SourceSettings,
    target: Target,
    palette: Palette | None = None,
    *,
    is_literal: bool = False,
) -> Decoder:
    """`palette` is that of the training masks. `Scaling` describes `is_literal`."""
    target = target.fitted(
        source.labels, source.class_names, settings.label_map, settings.label_offset
    )
    return Decoder(
        target=target,
        masks=MaskReader(
            colors=getattr(settings, "colors", None),
            snap=getattr(settings, "snap", False),
            listed=frozenset(target.label_map),
            palette=palette or {},
            is_literal=is_literal,
        ),
        scaling=Scaling(is_literal=is_literal),
        has_range=bool(settings.pixel_range),
    )


def inherit_mapping(
    source: Source, own: SourceSettings, train: SourceSettings, target: Target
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
        values = set(read_stored_labels(Subset.of(source, positions), decoder)[1].tolist())
    return heir if all(map(decoder.target.knows, values)) else own
