"""Decodes, augments and mixes a step's examples into the arrays of its batch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dbx_lib import storage
from dbx_lib.data.augment import (
    Augmentation,
    augment,
    needed_size,
    starts_at_image_size,
)
from dbx_lib.data.augment.geometry import PadAndCrop, RandomCrop, RandomFlip, RandomVerticalFlip
from dbx_lib.data.augment.mixing import Mixing, mix, unmixed
from dbx_lib.data.decode.example import Example
from dbx_lib.data.loading.cache import ExampleCache
from dbx_lib.data.loading.fetching import Due
from dbx_lib.data.record import Record
from dbx_lib.data.split import Split, refusal
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.specs import Batch, Size

Arrays = Batch[np.ndarray]


class Filled(NamedTuple):
    number: tuple[int, int]  # the epoch, and the step within it
    batch: Arrays  # not yet mixed
    problems: list[str | None]  # why each example was skipped


def decode_or_skip(
    split: Split, record: Record, decoder: Callable[[Record], Example]
) -> Example | str:
    try:
        return decoder(record)
    except UnreadableError as error:
        for name in (record.image_name, record.label_name):  # a file's name is its pinned path
            storage.check_unchanged(name)
        if gone := next(itertools.filterfalse(storage.exists, split.source.places), None):
            raise InputError(
                f"{gone} has gone during the run. Restore it, and run the command again."
            ) from None
        if not split.skip_unreadable:
            raise refusal(error) from None
        return str(error)


@dataclass(frozen=True, kw_only=True)
class Filler:
    split: Split
    image_size: Size
    slots: range
    augmentations: Sequence[Augmentation]
    seed: int
    fast_decoding: bool
    cache: ExampleCache | None

    @functools.cached_property
    def mixings(self) -> list[Mixing]:
        return [step for step in self.augmentations if isinstance(step, Mixing)]

    @functools.cached_property
    def only_copies(self) -> bool:
        copying = RandomFlip | RandomVerticalFlip | RandomCrop | PadAndCrop | Mixing
        return all(isinstance(step, copying) for step in self.augmentations)

    def layout(self, *, mixed: bool) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and type of each part of a batch."""
        count, image, target = len(self.slots), self.split.image, self.split.target
        labels = (count, *target.shape(self.image_size)), np.dtype(target.dtype)
        parts = [((count, *image.shape(self.image_size)), np.dtype(image.dtype)), labels]
        return [*parts, labels, ((count,), np.dtype(np.float32))] if mixed else parts

    def blank(self, *, mixed: bool = False) -> Arrays:
        return Batch(*(np.empty(*part) for part in self.layout(mixed=mixed)))

    def fill(self, filled: Filled, rows: range, examples: list[Due]) -> None:
        """Augment straight into the batch, so that a crop of a cached picture is one copy."""
        (epoch, step), batch, problems = filled
        for row in rows:
            position, record = examples[row]
            example = self._unaugmented(position, record)
            if isinstance(example, str):
                batch.images[row], batch.labels[row] = 0, self.split.target.blank
                problems[row] = example
                continue
            key = f"{self.seed}/{epoch}/{position}"
            if self.split.frequencies is not None:  # it may come again in this epoch
                key += f"/{step}/{self.slots[row]}"
            example = augment(example, self.augmentations, self.image_size, key)
            batch.images[row], batch.labels[row] = example.pixels(), example.labels()

    def finish(self, own: Filled, others: Filled, place: Arrays | None) -> Arrays:
        """Mixed with `others` if the augmentations say so, and in `place` if there is one."""
        if not self.mixings:
            if place is None:
                return own.batch
            place.images[:], place.labels[:] = own.batch.parts
            return place
        place, (epoch, step) = place or self.blank(mixed=True), own.number
        for row, slot in enumerate(self.slots):
            one, other = (
                Batch(f.batch.images[row], f.batch.labels[row, ...]) for f in (own, others)
            )
            if own.problems[row] or others.problems[row]:
                mixed = unmixed(one)
            else:
                key = f"{self.seed}/{epoch}/{step}/{slot}"
                mixed = mix(one, other, self.split.target, self.mixings, key)
            for part, value in zip(place.parts, mixed.parts, strict=True):
                part[row] = value
        return place

    def _unaugmented(self, position: int, record: Callable[[], Record] | None) -> Example | str:
        """The same in every epoch and from the cache, so that a cache changes no result."""
        if record is None:
            assert self.cache is not None
            return self.cache.get(position)
        if isinstance(example := decode_or_skip(self.split, record(), self._decoder), str):
            return example
        if starts_at_image_size(self.augmentations):
            example = example.resized(self.image_size).settled()
        if self.cache is not None:
            self.cache.put(position, example)
        return example

    @functools.cached_property
    def _decoder(self) -> Callable[[Record], Example]:
        if not self.fast_decoding:
            return self.split.decoder
        needed = needed_size(self.augmentations, self.image_size)
        return functools.partial(self.split.decoder.reduced, needed=needed)
