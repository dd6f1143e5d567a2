"""Checks a sample of a source before any worker starts, and takes its fingerprint."""

import hashlib
from dataclasses import replace

import numpy as np

from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.loading.fetching import fetch_in_order
from dbx_lib.data.prepare.palettes import Palettes, Shown
from dbx_lib.data.prepare.pixels import PixelRequest, doubt_pixels, fit_scaling, glance_at
from dbx_lib.data.prepare.units import Glance
from dbx_lib.data.record import Record
from dbx_lib.data.sources.base import Source
from dbx_lib.data.sources.tiles import Tiles
from dbx_lib.data.split import Split, refusal
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.portable.scaling import Scaling

# Part of the stored fingerprint's definition. Workers check every example as they read it.
SAMPLE_SIZE = 1000
SAMPLE_BYTES = 128 * 2**20


def sample_positions(source: Source) -> np.ndarray:
    """Spread evenly over the source; over some of its blocks, where they are costly to read."""
    if isinstance(source, Tiles):
        return source.sample()
    sizes, total = source.block_sizes, len(source)
    filled = np.flatnonzero(sizes)
    affordable = max(2, SAMPLE_BYTES * len(filled) // max(1, source.total_bytes))
    if sizes.max() == 1 or affordable >= len(filled):
        return _spread(total, SAMPLE_SIZE)
    chosen = filled[_spread(len(filled), min(affordable, SAMPLE_SIZE))]
    ends = np.cumsum(sizes)
    positions = np.concatenate([np.arange(ends[b] - sizes[b], ends[b]) for b in chosen])
    return positions[_spread(len(positions), SAMPLE_SIZE)]


def _spread(total: int, count: int) -> np.ndarray:
    return np.arange(min(total, count)) * total // min(total, count)


class _SampleScan:
    """What the examples that were looked at hold."""

    def __init__(self, source: Source, decoder: Decoder, request: PixelRequest) -> None:
        self._source, self._decoder, self._request = source, decoder, request
        self.content = hashlib.sha256()
        self.holders: dict[int, str] = {}  # for each stored value, an example that has it
        self.glances: list[Glance] = []
        self.problems: list[str] = []
        self.palettes = Palettes(decoder.masks)

    def look_at(self, positions: np.ndarray) -> None:
        for found in fetch_in_order(self._source, positions, self._inspect):
            if isinstance(found, str):
                self.problems.append(found)
                continue
            digest, name, values, glance, shown = found
            self.palettes.add(shown)
            self.content.update(digest)
            if not self.palettes.conflict():  # which is raised once all its colours are known
                self._decoder.target.check_values(values, name)
            for value in values:
                self.holders.setdefault(value, name)
            self.glances += [glance] * (len(self.glances) < SAMPLE_SIZE)
        if conflict := self.palettes.conflict():
            raise conflict

    def _inspect(
        self, position: int, record: Record
    ) -> tuple[bytes, str, list[int], Glance, Shown] | str:
        try:
            stored = self._decoder.stored(record)
        except UnreadableError as error:
            return str(error)
        glance = glance_at(stored.picture, record.image_name, self._request)
        values = self._decoder.target.count(stored.label)[0].tolist()
        return (
            stored.record.digest(),
            record.label_name,
            values,
            glance,
            Shown.of(record.label_name, stored.mask, values),
        )


def glance_at_sample(source: Source, decoder: Decoder, request: PixelRequest) -> list[Glance]:
    """At the pictures alone, and only those that can be read."""

    def look(_: int, record: Record) -> Glance | None:
        try:
            picture = decoder.read_picture(replace(record, label=()).fetched())
        except UnreadableError:
            return None
        return glance_at(picture, record.image_name, request)

    glances = (
        [*filter(None, fetch_in_order(source, sample_positions(source), look))]
        if len(source)
        else []
    )
    source.release()
    return glances


def read_stored_labels(source: Source, decoder: Decoder) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a position and a value of its mask. Faults are left for others to report."""

    def look(_: int, record: Record) -> list[int]:
        try:
            return decoder.target.count(decoder.stored(record).label)[0].tolist()
        except InputError:
            return []

    found = list(fetch_in_order(source, every := np.arange(len(source)), look))
    source.release()
    stored = np.array([value for values in found for value in values], np.int64)
    return np.repeat(every, list(map(len, found))), stored


def sample_scaling(source: Source, decoder: Decoder, request: PixelRequest) -> Scaling:
    return fit_scaling(glance_at_sample(source, decoder, request), request)


def check_sample(
    source: Source,
    decoder: Decoder,
    *,
    skip_unreadable: bool,
    training: bool,
    request: PixelRequest,
) -> Split:
    """Raise `InputError` for whatever a sample of the data shows to be wrong."""
    decoder = replace(decoder, target=decoder.target.holding(source.labels))
    target, found = decoder.target, _SampleScan(source, decoder, request)

    def look_at(positions: np.ndarray) -> None:
        found.look_at(positions)
        if found.problems and not skip_unreadable:
            raise refusal(found.problems[0])

    if source.left_out and not skip_unreadable:
        raise refusal(source.left_out[0])
    if not len(source):
        raise InputError(" ".join([*source.left_out[:1], "There are no examples. Check the path."]))
    sample = sample_positions(source)
    look_at(sample)
    if len(found.problems) == len(sample):
        raise InputError(f"None of {len(sample)} examples can be read. {found.problems[0]}")
    unreadable_share = len(found.problems) / len(sample)
    fingerprint = {
        "examples": len(source),
        "names_and_sizes": source.listing_digest[:16],
        "content": found.content.hexdigest()[:16],
    }
    if source.groups is not None:
        fingerprint["groups"] = hashlib.sha256(source.groups.astype("<i8").tobytes()).hexdigest()[
            :16
        ]
    scaling = fit_scaling(found.glances, request)
    doubts = doubt_pixels(found.glances, scaling)

    def sameness() -> str | None:
        return target.describe_sameness(found.holders, training=training)

    if source.labels:
        for value, first in target.first_holders(source.labels).items():
            if target.knows(value):
                found.holders.setdefault(value, f"example {first}")
            else:
                look_at(np.array([first]))  # for its name
    elif sameness():
        unseen = np.setdiff1d(np.arange(len(source)), sample)
        for start in range(0, len(unseen), SAMPLE_SIZE):  # until a second class turns up
            look_at(unseen[start : start + SAMPLE_SIZE])
            if not sameness():
                break
    source.release()
    if problem := sameness():
        raise InputError(problem)
    masks = replace(decoder.masks, palette=found.palettes.settled())
    return Split(
        source=source,
        decoder=replace(decoder, scaling=scaling, masks=masks),
        skip_unreadable=skip_unreadable,
        fingerprint=fingerprint,
        values=frozenset(found.holders),
        doubts=doubts,
        unreadable_share=unreadable_share,
    )
