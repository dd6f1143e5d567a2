"""Has the ranks predict for files or a source, and writes the table of their rows."""

import contextlib
import itertools
import posixpath
import shutil
import tempfile
from dataclasses import dataclass
from typing import IO, Any

from dbx_lib import console, storage
from dbx_lib.data.prepare.unlabelled import FOLDERS, OVERLAYS, TABLE, open_pictures
from dbx_lib.driver.launching import launch_unless_alone
from dbx_lib.driver.preparation import check_apart, temporary_workspace
from dbx_lib.inference.on_files import Headway, PredictionJob, Row
from dbx_lib.inference.predictor import PredictOptions
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.portable.scaling import Ranges
from dbx_lib.reports.outputs import OutputFolder, csv_rows
from dbx_lib.reports.page import NotebookResult
from dbx_lib.reports.progress_bar import SceneBars
from dbx_lib.tools.predict.pipeline import Tally

_MOST_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class Predictions(NotebookResult):
    table: str  # the path of a CSV file with a row for each picture
    checkpoint: str
    predicted: int
    unreadable: int

    def __str__(self) -> str:
        rest = f" {self.unreadable} could not be read: see its error column." * bool(
            self.unreadable
        )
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
    OutputFolder(folder, (TABLE, *FOLDERS)).check()
    if trained.task.target.per_pixel:
        check_apart(trained.experiment, folder, only_pictures=True)
    with temporary_workspace(storage.join(folder, "_work")) as workspace:
        pictures = open_pictures(input, workspace, trained.scaling, ranges)
        job = PredictionJob(
            trained=trained,
            pictures=pictures,
            predict_options=predict_options,
            output=folder,
            overlay=overlay,
        )
        unreadable = _run(job, options)
    return Predictions(
        table=storage.join(folder, TABLE),
        checkpoint=trained.checkpoint.name,
        predicted=len(pictures) - unreadable,
        unreadable=unreadable + len(pictures.gaps),
    )


def _run(job: PredictionJob, options: LaunchOptions) -> int:
    """Returns how many pictures were unreadable. The table is written last."""
    tally = Tally(total=len(job.pictures), has_own_range=job.pictures.has_own_range)
    with contextlib.ExitStack() as stack:
        parts: dict[int, IO[bytes]] = {}
        bar = stack.enter_context(console.progress("Predicting", len(job.pictures), delay=0))

        scenes = stack.enter_context(contextlib.closing(SceneBars()))

        def note(row: Row | Headway) -> None:
            if isinstance(row, Headway):
                scenes.show(*row)
                return
            if row.rank not in parts:
                parts[row.rank] = stack.enter_context(tempfile.TemporaryFile())
            parts[row.rank].write(csv_rows([row.cells]))
            tally.add(row.name, row.error, row.lost)
            bar.update()

        launch_unless_alone(job, options, "predict", note)
        tally.check()
        table = stack.enter_context(tempfile.TemporaryFile())
        table.write(csv_rows([job.titles()]))
        for _, part in sorted(parts.items()):
            part.seek(0)
            shutil.copyfileobj(part, table)
        blanks = [None] * (len(job.titles()) - 1)
        table.write(csv_rows([*blanks, problem] for problem in job.pictures.gaps))
        OutputFolder(job.output, [TABLE]).write({TABLE: table})
    return len(tally.errors)
