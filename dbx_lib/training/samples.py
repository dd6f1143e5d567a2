"""The evaluated examples that are shown. They wait on the device, and are read many at a time."""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dbx_lib.data.decode.example import Example
from dbx_lib.portable.pictures import as_rgb
from dbx_lib.specs import Size
from dbx_lib.training.jobs import Sample

SAMPLES, _SIDE = 12, 256
_MOST_WAITING_BYTES = 2**28  # on the host and the device together


class Subject(NamedTuple):
    name: str
    labels: np.ndarray
    thumbnail: np.ndarray | None  # if it may become a sample
    position: int  # in the split


def _thumbnail_size(size: Size) -> Size:
    height, width = (max(1, side * _SIDE // max(size)) for side in size)
    return height, width


def make_thumbnail(example: Example) -> np.ndarray:
    return as_rgb(example.resized(_thumbnail_size(example.size)).pixels())


def thumbnail_grid(size: Size) -> list[np.ndarray]:
    """The rows and the columns of a mask that its thumbnail shows."""
    sides = zip(size, _thumbnail_size(size), strict=True)
    return [(2 * np.arange(small) + 1) * side // (2 * small) for side, small in sides]


class SampleKeeper:
    """Keeps each subject that has a thumbnail, or with `worst` that many of the highest losses."""

    def __init__(self, *, worst: int) -> None:
        self._worst, self._kept = worst, list[Sample]()
        self._waiting: list[tuple[list[Subject], tf.Tensor, tf.Tensor]] = []
        self._waiting_bytes = 0

    def add(self, subjects: Sequence[Subject], losses: tf.Tensor, decisions: tf.Tensor) -> None:
        """Both tensors have a row for each subject."""
        rows = []
        for row, (_, labels, thumbnail, _) in enumerate(subjects):
            if thumbnail is not None:
                rows.append(row)
                self._waiting_bytes += thumbnail.nbytes + labels.nbytes + 8 * labels.size
        if rows:
            shown = [subjects[row] for row in rows]
            self._waiting.append((shown, tf.gather(losses, rows), tf.gather(decisions, rows)))
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self.read()

    def read(self) -> list[Sample]:
        """All that are kept so far. It waits for the device, and reads only their decisions."""
        if self._waiting:
            losses = tf.concat([own for _, own, _ in self._waiting], 0).numpy().tolist()
            places = [
                (subject, decisions, row)
                for subjects, _, decisions in self._waiting
                for row, subject in enumerate(subjects)
            ]
            keys = [(-one.loss, one.name) for one in self._kept]
            keys += [(-loss, one.name) for loss, (one, _, _) in zip(losses, places, strict=True)]

            def sample(number: int) -> Sample:
                if (new := number - len(self._kept)) < 0:
                    return self._kept[number]
                subject, decisions, row = places[new]
                return _as_sample(subject, losses[new], decisions[row].numpy())

            self._kept = [*map(sample, self._chosen(keys))]
            self._waiting, self._waiting_bytes = [], 0
        return self._kept

    def choose(self, samples: Sequence[Sample]) -> list[Sample]:
        """Among those that the ranks have kept."""
        return [samples[n] for n in self._chosen([(-one.loss, one.name) for one in samples])]

    def _chosen(self, keys: Sequence[tuple[float, str]]) -> Iterable[int]:
        if not self._worst:
            return range(len(keys))
        return heapq.nsmallest(self._worst, range(len(keys)), key=keys.__getitem__)


def _as_sample(subject: Subject, loss: float, said: np.ndarray) -> Sample:
    name, truth, pixels, position = subject
    assert pixels is not None
    size, labels = (pixels.shape[0], pixels.shape[1]), (truth, said.astype(np.int32))
    truth, said = (Example(image=pixels, label=one, size=size).labels().copy() for one in labels)
    return Sample(name, loss, pixels, truth, said, position)
