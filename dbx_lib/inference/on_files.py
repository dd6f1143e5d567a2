"""A rank's share of `predict`: it writes its masks, and sends the driver its rows of the table."""

import contextlib
import functools
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dbx_lib.data.loading.fetching import fetch_in_order
from dbx_lib.data.loading.settings import thread_count
from dbx_lib.data.order import share
from dbx_lib.data.prepare.unlabelled import Pictures
from dbx_lib.data.threads import delayed, pool_of
from dbx_lib.errors import InputError
from dbx_lib.inference.mask_files import MaskWriter, WriteError
from dbx_lib.inference.memory import PREDICTION_ADVICE, advising_on_memory
from dbx_lib.inference.predictor import Answer, PredictOptions, Predictor
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.launch.membership import current_worker
from dbx_lib.portable.predictions import MASK_COLUMN, Prediction

_LONGEST_STEM = 240  # in bytes: most disks allow a name 255


class Row(NamedTuple):
    rank: int
    cells: list[Any]
    name: str  # this and the next two are as in its `Answer`
    error: str | None
    lost: str | None


class Headway(NamedTuple):
    """Within a large picture."""

    name: str
    rows: int
    height: int


def output_stems(names: Iterable[str]) -> list[str]:
    """Each name without its suffix, or where two would then be one file, with it or a number."""

    def as_stored(stem: str) -> str:  # some disks tell neither case nor accents' forms apart
        return unicodedata.normalize("NFC", stem).casefold()

    pairs = [(name, posixpath.splitext(name)[0]) for name in names]
    uses = Counter(as_stored(stem) for _, stem in pairs)
    taken = {stem for stem, count in uses.items() if count == 1}
    stems = []
    for name, stem in pairs:
        folder, last = posixpath.split(name)
        is_long = len(last.encode(errors="surrogateescape")) > _LONGEST_STEM
        if uses[as_stored(stem)] > 1 or is_long:
            stem = base = posixpath.join(folder, last[:50]) if is_long else name
            number = 1
            while as_stored(stem) in taken:
                stem = f"{base}-{(number := number + 1)}"
            taken.add(as_stored(stem))
        stems.append(stem)
    return stems


@dataclass(frozen=True, kw_only=True)
class PredictionJob:
    trained: TrainedModel
    pictures: Pictures
    predict_options: PredictOptions
    output: str
    overlay: bool

    @functools.cached_property
    def prediction(self) -> Prediction:
        return self.trained.task.prediction(self.trained.class_names, self.predict_options.top_k)

    @functools.cached_property
    def masks(self) -> MaskWriter | None:
        """A mask becomes a file, whose name the table has."""
        trained = self.trained
        writer = MaskWriter(
            folder=self.output,
            classes=len(trained.class_names),
            labels=trained.mask_values,
            overlay=self.overlay,
        )
        return writer if trained.task.target.per_pixel else None

    def titles(self) -> list[str]:
        files = self.masks.titles if self.masks else []
        return ["file", *self.prediction.sheet_titles(), *files, "error"]

    @heartbeat.watching()
    @advising_on_memory("prediction", PREDICTION_ADVICE)
    def __call__(self) -> None:
        worker, pictures, settings = current_worker(), self.pictures, self.trained.experiment.loader
        settings = replace(settings, threads=(threads := thread_count(settings, worker.local_size)))
        predictor = Predictor(self.trained, self.predict_options, previews=self.overlay)
        positions = share(len(pictures), rank=worker.rank, world_size=worker.size)
        stems, columns = None, len(self.titles())
        if pictures.files is not None and self.masks:
            stems = output_stems(name for name, _ in pictures.files)
        prepared = fetch_in_order(
            pictures.source,
            positions,
            lambda _, record: predictor.prepare(record, pictures.decoder),
            settings,
            ahead=threads if self.masks else 2 * threads,
        )

        def row(position: int, answer: Answer) -> Row:
            name = answer.name if pictures.files is None else pictures.files[position][0]
            cells, error = [], answer.error
            try:
                cells = self._cells(answer, stems[position] if stems else f"{position:08d}")
            except WriteError:
                raise
            except InputError as fault:  # in the middle of a scene
                error = str(fault)
            blanks = [None] * (columns - len(cells) - 2)
            return Row(worker.rank, [name, *cells, *blanks, error], answer.name, error, answer.lost)

        def begin(position: int, answer: Answer) -> Future[Row]:
            future = pool.submit(row, position, answer)
            if answer.strips:  # one large picture at a time
                future.result()
            return future

        with pool_of(threads) as pool, contextlib.closing(predictor.ahead(prepared)) as ready:
            for future in delayed(map(begin, positions, predictor.answers(ready)), threads):
                heartbeat.report(future.result())
                heartbeat.tick()

    def _cells(self, answer: Answer, stem: str) -> list[Any]:
        if self.masks and answer.canvas and answer.strips:
            strips = _reporting(answer.strips, answer.name, answer.canvas.size[0])
            return self.masks.write(strips, answer.canvas, stem)
        if answer.fields is None:
            return []
        if self.masks and answer.canvas:
            return self.masks.write([answer.fields[MASK_COLUMN]], answer.canvas, stem)
        return self.prediction.sheet_cells(answer.fields)


def _reporting(strips: Iterator[np.ndarray], name: str, height: int) -> Iterator[np.ndarray]:
    done = 0
    for strip in strips:
        heartbeat.report(Headway(name, done := done + len(strip), height))
        heartbeat.tick(slow_phase=True)  # a row of windows may take minutes
        yield strip
