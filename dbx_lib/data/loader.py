"""One rank's batches: read and decoded by threads, a bounded distance ahead, in a fixed order."""

import itertools
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dbx_lib.data.augment import Augmentation, augment, keeps_scale
from dbx_lib.data.example import Size, decode_example
from dbx_lib.data.order import TrainingOrder, share
from dbx_lib.data.resizing import evaluation_views
from dbx_lib.data.sources.base import Record, Source
from dbx_lib.data.split import Split

T = TypeVar("T")
# uint8 pixels and int32 labels, of one example or stacked.
Arrays = tuple[np.ndarray, np.ndarray]

_BATCHES_AHEAD = 2


@dataclass(frozen=True, kw_only=True)
class Loader:
    split: Split
    image_size: Size
    global_batch_size: int
    augmentations: Sequence[Augmentation] = ()
    seed: int = 0
    rank: int = 0
    world_size: int = 1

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

    def training_batches(self, epoch: int, first_step: int = 0) -> Generator[Arrays, None, None]:
        """The rest of an epoch, from `first_step` within it. Earlier steps are not read."""
        order, slots = self.order, self.slots
        positions = order.positions(epoch)[:, slots.start : slots.stop]
        windows = (
            positions[max(start, first_step) : start + order.window_steps].ravel().tolist()
            for start in range(0, len(positions), order.window_steps)
        )

        def prepare(position: int, record: Record) -> Arrays:
            example, _ = decode_example(record, self.split.coding)
            key = f"{self.seed}/{epoch}/{position}"
            example = augment(example, self.augmentations, self.image_size, key)
            return example.pixels(), example.labels()

        ahead = _BATCHES_AHEAD * len(slots)
        yield from _stack(_fetch(self.split.source, windows, prepare, ahead), len(slots))

    def evaluation_batches(self) -> Generator[Arrays, None, None]:
        """This rank's share, whole. The last batch may be short, and there may be none."""
        batch_size = -(-self.global_batch_size // self.world_size)
        positions, length = self.evaluation_positions, batch_size * self.order.window_steps
        windows = (positions[start : start + length] for start in range(0, len(positions), length))
        keep_scale = keeps_scale(self.augmentations)

        def prepare(position: int, record: Record) -> list[Arrays]:
            example, _ = decode_example(record, self.split.coding)
            return evaluation_views(example, self.image_size, keep_scale=keep_scale)

        views = _fetch(self.split.source, windows, prepare, _BATCHES_AHEAD * batch_size)
        yield from _stack(itertools.chain.from_iterable(views), batch_size)


def _stack(examples: Iterator[Arrays], batch_size: int) -> Iterator[Arrays]:
    while batch := list(itertools.islice(examples, batch_size)):
        yield np.stack([pixels for pixels, _ in batch]), np.stack([labels for _, labels in batch])


def _fetch(
    source: Source,
    windows: Iterable[Sequence[int]],
    prepare: Callable[[int, Record], T],
    ahead: int,
) -> Iterator[T]:
    """Prepare each window's positions in order. A block is read once a window, when first due."""
    block_ends = np.cumsum(source.block_sizes)

    def read(positions: list[int]) -> dict[int, Record]:
        positions.sort()
        return dict(zip(positions, source.read(positions), strict=True))

    def take(position: int, records: Future[dict[int, Record]]) -> T:
        return prepare(position, records.result().pop(position))

    pool = ThreadPoolExecutor(min(16, 2 * (os.cpu_count() or 1)), "dbx-lib-loader")
    pending: deque[Future[T]] = deque()
    try:
        for window in windows:
            blocks = np.searchsorted(block_ends, window, side="right").tolist()
            wanted, left, reads = defaultdict(list), Counter(blocks), {}
            for position, block in zip(window, blocks, strict=True):
                wanted[block].append(position)
            for position, block in zip(window, blocks, strict=True):
                # The queue is first in, first out, so a read starts before those that wait for it.
                if block not in reads:
                    reads[block] = pool.submit(read, wanted.pop(block))
                pending.append(pool.submit(take, position, reads[block]))
                left[block] -= 1
                if not left[block]:
                    del reads[block]
                if len(pending) > ahead:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
