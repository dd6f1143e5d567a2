"""Which examples each step gets: pure arithmetic that does not know the number of workers.

An epoch shuffles the source's blocks into one stream and cuts the stream into lanes. Each lane
feeds fixed slots of the global batch and is shuffled within a window. A batch so mixes many
places in the data, while a rank reads only its own slots' lanes, and reads them in runs.

Stored runs resume by this arithmetic, so its results must never change. That is why it uses
`RandomState`, whose streams NumPy has frozen.
"""

from dataclasses import dataclass

import numpy as np

MAX_LANES = 64
# The stored bytes of one window of all lanes, which is the most that any rank holds.
WINDOW_BYTES = 2**30
MAX_WINDOW_STEPS = 1024


def share(total: int, *, rank: int, world_size: int) -> range:
    """This rank's consecutive part of `total` things. Parts differ in length by at most one."""
    return range(total * rank // world_size, total * (rank + 1) // world_size)


def share_met(passes: float, views: int) -> float:
    """The expected share of all examples' views that so many passes show. Each draws one view."""
    whole, part = divmod(passes, 1)
    return 1 - (1 - 1 / views) ** whole * (1 - part / views)


@dataclass(frozen=True, kw_only=True)
class TrainingOrder:
    block_sizes: np.ndarray
    example_bytes: int
    global_batch_size: int
    seed: int
    frequencies: np.ndarray | None = None  # how often each example comes in an epoch, on average

    @property
    def steps_per_epoch(self) -> int:
        return int(self.block_sizes.sum()) // self.global_batch_size

    @property
    def window_steps(self) -> int:
        fitting = WINDOW_BYTES // (self.global_batch_size * max(self.example_bytes, 1))
        return min(max(fitting, 1), MAX_WINDOW_STEPS)

    def positions(self, epoch: int) -> np.ndarray:
        """The source positions of one epoch, shaped (steps, global batch size)."""
        random = np.random.RandomState([self.seed, epoch])
        steps, window = self.steps_per_epoch, self.window_steps
        stream = self._shuffled_blocks(random)
        # The remainder is cut from the end, so turn the stream: even one block then varies it.
        stream = np.roll(stream, random.randint(len(stream)))
        if self.frequencies is not None:
            stream = _repeated(stream, self.frequencies[stream], random)
        lanes = min(self.global_batch_size, MAX_LANES)
        columns = []
        for number in range(lanes):
            slots = share(self.global_batch_size, rank=number, world_size=lanes)
            lane = stream[slots.start * steps : slots.stop * steps]
            for start in range(0, len(lane), window * len(slots)):
                random.shuffle(lane[start : start + window * len(slots)])
            columns.append(lane.reshape(steps, len(slots)))
        return np.concatenate(columns, axis=1)

    def _shuffled_blocks(self, random: np.random.RandomState) -> np.ndarray:
        sizes = self.block_sizes[self.block_sizes > 0]
        starts = np.cumsum(sizes) - sizes
        order = random.permutation(len(sizes))
        sizes, starts = sizes[order], starts[order]
        shifts = starts - (np.cumsum(sizes) - sizes)
        return np.arange(sizes.sum()) + np.repeat(shifts, sizes)


def _repeated(
    stream: np.ndarray, frequencies: np.ndarray, random: np.random.RandomState
) -> np.ndarray:
    """As long as it was and in its order, so that reads stay runs. Each count is within one."""
    ends = np.cumsum(frequencies, dtype=np.float64)
    marks = (np.arange(len(stream)) + random.random_sample()) * (ends[-1] / len(stream))
    return stream[np.searchsorted(ends[:-1], marks, side="right")]
