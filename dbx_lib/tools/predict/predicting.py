"""Has the ranks predict for files or a source, and writes the table of their rows."""

import functools
import itertools
import posixpath
from dataclasses import dataclass
from typing import IO, Any

from dbx_lib import storage
from dbx_lib.data.prepare.unlabelled import BOX_TABLE, FOLDERS, OVERLAYS, TABLE, open_pictures
from dbx_lib.driver.preparation import temporary_workspace
from dbx_lib.inference.pipeline import PictureJob
from dbx_lib.inference.predictor import PredictOptions, Predictor
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.portable.scaling import Ranges
from dbx_lib.reports.outputs import OutputFolder, csv_rows
from dbx_lib.reports.page import NotebookResult
from dbx_lib.tools.predict import box_files
from dbx_lib.tools.predict.mask_files import MaskWriter
from dbx_lib.tools.predict.pipeline import Rows, answer_into_table
from dbx_lib.tools.predict.rows import RowMaker

_MOST_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class Predictions(NotebookResult):
    table: str  # the path of a CSV file with a row for each picture
    checkpoint: str
    predicted: int
    unreadable: int
    boxes: str | None = None  # from a detector, the path of a CSV file with a row for each box

    def __str__(self) -> str:
        rest = f" {self.unreadable} could not be read: see its error column." * bool(
            self.unreadable
        )
        rest += f"\n{self.boxes}" if self.boxes else ""
        return f"Predicted {self.predicted} picture(s) with {self.checkpoint}.\n{self.table}{rest}"

    def _pictures(self) -> list[str]:
        folder = storage.join(posixpath.dirname(self.table), OVERLAYS)
        files = storage.walk_files(folder) if storage.is_folder(folder) else iter(())
        return [storage.join(folder, file.name) for file in itertools.islice(files, _MOST_SHOWN)]


def predict_to_folder(
    trained: TrainedModel,
    input: Any,
    folder: str,
    predict_options: PredictOptions,
    options: LaunchOptions,
    *,
    overlay: bool,
    ranges: Ranges,
) -> Predictions:
    names, masks, overlays = trained.class_names, None, None
    further = {BOX_TABLE: _write_boxes} if trained.task.target.per_box else {}
    if trained.task.target.per_pixel:
        labels = trained.mask_values
        masks = MaskWriter(folder=folder, classes=len(names), labels=labels, overlay=overlay)
    elif overlay:
        from dbx_lib.reports.drawing import USUAL, family_for

        drawn = [
            x if {*map(family_for, x)} <= {USUAL} else f"class {n}" for n, x in enumerate(names)
        ]
        overlays = box_files.BoxDrawer(folder=folder, names=drawn)
    files = TABLE, *further, *FOLDERS
    output = OutputFolder(folder, files, holds="pictures" if masks or overlays else None)
    output.check(trained.experiment.sources)
    with temporary_workspace(storage.join(folder, "_work")) as workspace:
        pictures = open_pictures(input, workspace, trained.scaling, ranges)
        prediction = trained.prediction(predict_options.top_k)
        maker = RowMaker(
            prediction=prediction, masks=masks, overlays=overlays, files=pictures.files
        )
        job = PictureJob(
            open=functools.partial(Predictor, trained, predict_options, previews=overlay),
            parts=[pictures],
            settings=trained.experiment.loader,
            finish=maker,
        )
        write = functools.partial(_write_csv, maker.titles)
        counts = answer_into_table(job, options, "predict", output, write, further=further)
    return Predictions(
        table=storage.join(folder, TABLE),
        checkpoint=trained.checkpoint.name,
        predicted=counts.answered,
        unreadable=counts.unreadable,
        boxes=storage.join(folder, BOX_TABLE) if further else None,
    )


def _write_csv(titles: list[str], file: IO[bytes], rows: Rows) -> None:
    file.write(csv_rows([["file", *titles, "error"]]))
    for name, answer in rows:
        file.write(csv_rows([[name, *(answer.cells or [None] * len(titles)), answer.error]]))


def _write_boxes(file: IO[bytes], rows: Rows) -> None:
    file.write(csv_rows([box_files.TITLES]))
    for name, answer in rows:
        file.write(csv_rows([name, *box] for box in answer.details))
