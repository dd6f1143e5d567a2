"""A rank's share of `predict`: it writes its masks, and sends the driver its rows of the table."""

import functools
import io
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dbx_lib import storage
from dbx_lib.data.loading.fetching import fetch_in_order, thread_count
from dbx_lib.data.order import share
from dbx_lib.data.parallel.threads import delayed, pool_of
from dbx_lib.data.prepare.unlabelled import MASKS, OVERLAYS, Pictures
from dbx_lib.errors import InputError
from dbx_lib.inference.predictor import Answer, PredictOptions, Predictor
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.launch.membership import current_worker
from dbx_lib.portable.pictures import colours_of, mask_png
from dbx_lib.portable.predictions import MASK, TYPES, Prediction

_LONGEST_STEM = 240  # in bytes: most disks allow a name 255


class Row(NamedTuple):
    rank: int
    cells: list[Any]
    error: str | None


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

    @property
    def mask_column(self) -> str | None:
        """A mask becomes a file, whose name the table has."""
        return next((name for name in self.prediction.table_columns if TYPES[name] == MASK), None)

    def titles(self) -> list[str]:
        files = ["mask", "overlay"][: 1 + self.overlay] if self.mask_column else []
        return ["file", *self.prediction.sheet_titles(), *files, "error"]

    @heartbeat.watching()
    def __call__(self) -> None:
        worker, pictures, settings = current_worker(), self.pictures, self.trained.experiment.loader
        threads = thread_count(settings)
        predictor = Predictor(self.trained, self.predict_options)
        positions = share(len(pictures), rank=worker.rank, world_size=worker.size)
        stems, columns = None, len(self.titles())
        if pictures.files is not None and self.mask_column:
            stems = output_stems(name for name, _ in pictures.files)
        prepared = fetch_in_order(
            pictures.source,
            positions,
            lambda _, record: predictor.prepare(record, pictures.decoder),
            settings,
            ahead=2 * threads,
        )

        def row(position: int, answer: Answer) -> Row:
            name = answer.name if pictures.files is None else pictures.files[position][0]
            cells = self._cells(answer, stems[position] if stems else f"{position:08d}")
            blanks = [None] * (columns - len(cells) - 2)
            return Row(worker.rank, [name, *cells, *blanks, answer.error], answer.error)

        with pool_of(threads) as pool:
            answers = zip(positions, predictor.answers(prepared), strict=True)
            for future in delayed((pool.submit(row, *pair) for pair in answers), threads):
                heartbeat.report(future.result())
                heartbeat.tick()

    def _cells(self, answer: Answer, stem: str) -> list[Any]:
        if answer.fields is None:
            return []
        cells, classes = self.prediction.sheet_cells(answer.fields), len(self.prediction.names)
        if self.mask_column is None:
            return cells
        mask = answer.fields[self.mask_column]
        files = {f"{MASKS}/{stem}.png": mask_png(mask, classes)}
        if self.overlay and answer.pixels is not None:
            tint = Image.fromarray(colours_of(np.arange(classes))[mask])
            blend = Image.blend(Image.fromarray(answer.pixels), tint, 0.45)
            blend.save(file := io.BytesIO(), "JPEG", quality=90)
            files[f"{OVERLAYS}/{stem}.jpg"] = file.getvalue()
        for name, content in files.items():
            try:
                storage.write_bytes(path := storage.join(self.output, name), content)
            except OSError as error:
                raise InputError(
                    f"Cannot write {path}: {error.strerror or error}. Give an output that has room "
                    "and that every worker may write to."
                ) from None
        return [*cells, *files]
