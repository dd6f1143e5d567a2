"""A rank's share of `embed` and of `audit`: it sends the driver a vector for each picture."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dbx_lib.data.loading.fetching import fetch_in_order
from dbx_lib.data.loading.settings import thread_count
from dbx_lib.data.order import share
from dbx_lib.data.prepare.unlabelled import Pictures
from dbx_lib.data.threads import in_groups
from dbx_lib.inference.embedder import Embedder
from dbx_lib.inference.features import Features
from dbx_lib.inference.memory import PREDICTION_ADVICE, advising_on_memory
from dbx_lib.inference.predictor import Answer
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.launch.membership import current_worker


class Embedded(NamedTuple):
    """Of pictures that follow one another."""

    rank: int
    part: int  # of the job's
    first: int  # the position in that part
    answers: list[Answer]


@dataclass(frozen=True, kw_only=True)
class EmbeddingJob:
    features: Features
    parts: Sequence[Pictures]
    batch_size: int
    marks: bool = False

    @heartbeat.watching()
    @advising_on_memory("embedding", PREDICTION_ADVICE)
    def __call__(self) -> None:
        current_worker()  # it pins the GPU
        embedder = Embedder(self.features, self.batch_size, marks=self.marks)
        for part in range(len(self.parts)):
            self._embed(embedder, part)

    def _embed(self, embedder: Embedder, part: int) -> None:
        worker, pictures, settings = current_worker(), self.parts[part], self.features.loader
        threads, is_windowed = thread_count(settings, worker.local_size), self.features.is_windowed
        positions = share(len(pictures), rank=worker.rank, world_size=worker.size)
        prepared = fetch_in_order(
            pictures.source,
            positions,
            lambda _, record: embedder.prepare(record, pictures.decoder),
            replace(settings, threads=threads),
            ahead=threads if is_windowed else 2 * threads,
        )
        with contextlib.closing(embedder.ahead(prepared)) as ready:
            size = 1 if is_windowed else self.batch_size
            groups = in_groups(embedder.whole_answers(ready), size)
            for first, answers in zip(positions[::size], groups, strict=True):
                heartbeat.report(Embedded(worker.rank, part, first, answers))
                heartbeat.tick(slow_phase=is_windowed)  # a scene may take minutes
        pictures.source.release()
