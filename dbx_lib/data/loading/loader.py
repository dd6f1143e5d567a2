"""One rank's batches, for training and for evaluation."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from dbx_lib.data.augment import (
    Augmentation,
    OwnFunction,
    augment,
    needed_size,
    starts_at_image_size,
)
from dbx_lib.data.augment.geometry import PadAndCrop, RandomCrop, RandomFlip, RandomVerticalFlip
from dbx_lib.data.augment.mixing import Mixing, mix, unmixed
from dbx_lib.data.decode.example import Example
from dbx_lib.data.loading.cache import ExampleCache
from dbx_lib.data.loading.fetching import Due, fetch_in_order, reading, thread_count
from dbx_lib.data.loading.settings import LoaderSettings
from dbx_lib.data.order import TrainingOrder, share
from dbx_lib.data.parallel.threads import delayed, in_groups, pool_of
from dbx_lib.data.record import Record
from dbx_lib.data.split import Split, refusal
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.specs import IGNORED, Batch, Size

T = TypeVar("T")
Arrays = Batch[np.ndarray]

# More than this is a lost mount, not a few bad files.
MAX_SKIPPED_IN_A_ROW = 100


class _Filled(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    problems: list[str | None]  # why each example was skipped


@dataclass(frozen=True, kw_only=True)
class Loader:
    """`on_skip` hears of each skipped example, in the caller's thread, before its batch comes."""

    split: Split
    image_size: Size
    global_batch_size: int
    augmentations: Sequence[Augmentation] = ()
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    settings: LoaderSettings = field(default_factory=LoaderSettings)
    cache: ExampleCache | None = None  # for this split, size and augmentation
    on_skip: Callable[[str], None] = lambda problem: None

    @property
    def order(self) -> TrainingOrder:
        return TrainingOrder(
            block_sizes=self.split.source.block_sizes,
            example_bytes=self.split.source.example_bytes,
            global_batch_size=self.global_batch_size,
            seed=self.seed,
        )

    @property
    def slots(self) -> range:
        """The places in each global batch that this rank fills."""
        return share(self.global_batch_size, rank=self.rank, world_size=self.world_size)

    @property
    def evaluation_positions(self) -> range:
        return share(len(self.split), rank=self.rank, world_size=self.world_size)

    @property
    def mixings(self) -> list[Mixing]:
        return [step for step in self.augmentations if isinstance(step, Mixing)]

    def training_stream(self, first_step: int) -> Generator[Arrays, None, None]:
        """Epoch after epoch, from a step that counts from the first."""
        first_epoch, first_step = divmod(first_step, self.order.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            yield from self.training_batches(epoch, first_step if epoch == first_epoch else 0)

    def training_batches(self, epoch: int, first_step: int = 0) -> Generator[Arrays, None, None]:
        """The rest of an epoch, from `first_step` within it.

        A skipped example keeps its slot, black and with its labels ignored, so no other one moves.
        """
        mixings = self.mixings
        start = max(0, first_step - 1) if mixings else first_step
        with contextlib.closing(self._augmented(epoch, start)) as steps:
            previous, upcoming = None, None
            for step in itertools.count(start):
                if (own := upcoming or next(steps, None)) is None:
                    return
                # The first step has none before it, and takes its partners from the second.
                upcoming = next(steps, None) if mixings and step == 0 else None
                if step >= first_step:
                    for problem in filter(None, own.problems):
                        self.on_skip(problem)
                    yield self._mixed(own, previous or upcoming or own, f"{epoch}/{step}")
                previous = own if mixings else None

    def own_positions(self, epoch: int) -> np.ndarray:
        """Shaped (steps, this rank's slots)."""
        return self.order.positions(epoch)[:, self.slots.start : self.slots.stop].copy()

    def due(self, epoch: int, first_step: int) -> contextlib.AbstractContextManager[Iterator[Due]]:
        positions, length = self.own_positions(epoch), self.order.window_steps
        windows = (
            positions[max(start, first_step) : start + length].ravel()
            for start in range(0, len(positions), length)
        )
        is_held = None if self.cache is None else self.cache.holds
        return reading(self.split.source, windows, self.settings, is_held)

    def _augmented(self, epoch: int, first_step: int) -> Generator[_Filled, None, None]:
        threads, limit = thread_count(self.settings), _SkipLimit()
        image, label_shape = self.split.image, self.split.target.shape(self.image_size)

        def begin(examples: list[Due]) -> tuple[_Filled, list[Future[None]]]:
            count = len(examples)
            pixels = np.empty((count, *image.shape(self.image_size)), image.dtype)
            batch = _Filled(pixels, np.empty((count, *label_shape), np.int32), [None] * count)
            # Threads that only copy from the cache would spend their time passing Python's lock.
            is_light = self._only_copies and not any(record for _, record in examples)
            tasks = 1 if is_light else min(count, threads)
            parts = (share(count, rank=task, world_size=tasks) for task in range(tasks))
            return batch, [pool.submit(self._fill, batch, p, examples, epoch) for p in parts]

        with pool_of(threads) as pool, self.due(epoch, first_step) as due:
            begun = map(begin, in_groups(due, len(self.slots)))
            for batch, tasks in delayed(begun, self.settings.prefetch_batches):
                for task in tasks:
                    task.result()
                for problem in batch.problems:
                    limit.note(problem)
                yield batch

    @functools.cached_property
    def _only_copies(self) -> bool:
        copying = RandomFlip | RandomVerticalFlip | RandomCrop | PadAndCrop | Mixing
        return all(isinstance(step, copying) for step in self.augmentations)

    def _fill(self, batch: _Filled, places: range, examples: list[Due], epoch: int) -> None:
        """Augment straight into the batch, so that a crop of a cached picture is one copy."""
        has_own_step = any(isinstance(step, OwnFunction) for step in self.augmentations)
        for place in places:
            position, record = examples[place]
            example = self._unaugmented(position, record)
            if isinstance(example, str):
                batch.images[place], batch.labels[place] = 0, IGNORED
                batch.problems[place] = example
                continue
            key = f"{self.seed}/{epoch}/{position}"
            example = augment(example, self.augmentations, self.image_size, key)
            batch.images[place], batch.labels[place] = example.pixels(), example.labels()
            if has_own_step:
                _check_labels(batch.labels[place], self.split.target.num_classes)

    def _unaugmented(self, position: int, record: Callable[[], Record] | None) -> Example | str:
        """The same in every epoch and from the cache, so that a cache changes no result."""
        if record is None:
            assert self.cache is not None
            return self.cache.get(position)
        if isinstance(example := self._decode(record(), self._training_decoder), str):
            return example
        if starts_at_image_size(self.augmentations):
            example = example.resized(self.image_size).settled()
        if self.cache is not None:
            self.cache.put(position, example)
        return example

    @functools.cached_property
    def _training_decoder(self) -> Callable[[Record], Example]:
        if not self.settings.fast_decoding:
            return self.split.decoder
        needed = needed_size(self.augmentations, self.image_size)
        return functools.partial(self.split.decoder.reduced, needed=needed)

    def _mixed(self, own: _Filled, others: _Filled, key: str) -> Arrays:
        if not self.mixings:
            return Batch(own.images, own.labels)

        def mixed(place: int, slot: int) -> Arrays:
            one, other = (Batch(b.images[place], b.labels[place, ...]) for b in (own, others))
            if own.problems[place] or others.problems[place]:
                return unmixed(one)
            return mix(one, other, self.mixings, f"{self.seed}/{key}/{slot}")

        return Batch.stack(list(itertools.starmap(mixed, enumerate(self.slots))))

    def evaluated(
        self, view: Callable[[Example, int, str], list[T]]
    ) -> Generator[list[T], None, None]:
        """`view(example, position, name)`, in threads, for this rank's share; empty if skipped."""

        def prepare(position: int, record: Record) -> list[T] | str:
            if isinstance(example := self._decode(record, self.split.decoder), str):
                return example
            return view(example, position, record.image_name)

        source, positions, limit = self.split.source, self.evaluation_positions, _SkipLimit()
        ahead = self.settings.prefetch_batches * -(-self.global_batch_size // self.world_size)
        for views in fetch_in_order(source, positions, prepare, self.settings, ahead):
            limit.note(views if isinstance(views, str) else None)
            if isinstance(views, str):
                self.on_skip(views)
            yield [] if isinstance(views, str) else views

    def _decode(self, record: Record, decoder: Callable[[Record], Example]) -> Example | str:
        try:
            return decoder(record)
        except UnreadableError as error:
            if not self.split.skip_unreadable:
                raise refusal(error) from None
            return str(error)


class _SkipLimit:
    def __init__(self) -> None:
        self._in_a_row = 0

    def note(self, problem: str | None) -> None:
        self._in_a_row = self._in_a_row + 1 if problem else 0
        if self._in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise InputError(
                f"{self._in_a_row} examples in a row are unreadable, too many to skip. {problem}"
            )


def _check_labels(labels: np.ndarray, classes: int) -> None:
    if not IGNORED <= labels.min() <= labels.max() < classes:
        raise InputError(
            f"Your augmentation returned a mask with values from {labels.min()} to "
            f"{labels.max()}. Return the classes 0 to {classes - 1}, and -1 for ignored."
        )
