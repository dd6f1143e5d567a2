"""Collects a record for each evaluated example, and keeps only the counts that are not zero."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf
from scipy import sparse

from dbx_lib.data.split import Split
from dbx_lib.launch.worker import Worker
from dbx_lib.tasks.scores import Scores, by_example
from dbx_lib.training.example_records import ExampleRecords
from dbx_lib.training.origins import find_origins
from dbx_lib.training.samples import Subject


def measure_examples(scores: Scores) -> tuple[tf.Tensor, tf.Tensor]:
    """For `RecordKeeper.add`."""
    values = scores.cross_entropies(), scores.is_right, scores.counted, scores.confidences()
    sums = [by_example(tf.cast(one, tf.float64)) for one in values]
    return tf.stack(sums, axis=1), scores.example_counts()


class RecordKeeper:
    def __init__(self, split: Split) -> None:
        self._split, self._parts = split, list[ExampleRecords]()

    def add(self, subjects: Sequence[Subject], sums: tf.Tensor, counts: tf.Tensor) -> None:
        sums, counts = sums.numpy(), counts.numpy().astype(np.int64)
        counts *= np.arange(counts.shape[-1]) != self._split.target.ignore_label  # it is no class
        names = np.array([subject.name for subject in subjects], object)
        part = ExampleRecords(
            positions=np.array([subject.position for subject in subjects]),
            names=names,
            files=names,
            groups=None,
            totals=sums[:, :3],
            counts=sparse.csr_matrix(counts.reshape(len(subjects), -1)),
            confidences=sums[:, 3] / np.maximum(sums[:, 2], 1),
        )
        self._parts.append(part)

    def gather(self, worker: Worker) -> ExampleRecords:
        """Every rank must call it. The windows of one example become one record."""
        own = [ExampleRecords.joined(self._parts)] if self._parts else []
        found = ExampleRecords.joined([*itertools.chain(*worker.gather(own))])
        found, origins = found.pooled(found.positions), find_origins(self._split.source)
        files = [
            origins.file(n) or name for n, name in zip(found.positions, found.names, strict=True)
        ]
        groups = None if origins.groups is None else origins.groups[found.positions]
        return replace(found, files=np.array(files, object), groups=groups)
