"""The driver's end of `predict`, `embed` and `audit`: from the ranks' answers to one table."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from dbx_lib import console
from dbx_lib.driver.launching import launch_unless_alone
from dbx_lib.errors import InputError, RunError
from dbx_lib.inference.pipeline import NEARLY_BLANK, Answer, Answered, PictureJob
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.reports.outputs import OutputFolder
from dbx_lib.reports.progress_bar import SceneBars
from dbx_lib.tools.predict.rows import Headway

_MOST_NAMED = 20


@dataclass(kw_only=True)
class _Tally:
    """Counts the answers, and refuses a hollow result."""

    total: int
    has_own_range: bool  # the user has stated the scale, so dark pictures are meant
    errors: list[str] = field(default_factory=list)
    answered: int = 0
    blank: int = 0
    doubted: int = 0

    def add(self, answer: Answer) -> None:
        name, error, lost = answer.name, answer.error, answer.lost
        self.answered += 1
        if error:
            self.errors.append(error)
            if len(self.errors) <= _MOST_NAMED:
                console.warn(error)
        elif lost:
            self.blank, self.doubted = self.blank + (lost == NEARLY_BLANK), self.doubted + 1
            if self.doubted <= _MOST_NAMED:
                console.warn(f"{name} {lost}")

    def check(self, advice: str = "") -> None:
        """`advice` is for when no picture can be read."""
        if self.answered != self.total:
            raise RunError(
                f"The workers answered for {self.answered:,} of {self.total:,} pictures, so there "
                "is no result. Run the command again."
            )
        if not (read := self.total - len(self.errors)):
            raise InputError(
                f"None of {self.total} picture(s) can be read. {self.errors[0]}{advice}"
            )
        # One dark picture among others may well be real, such as an empty well or open water.
        if self.blank == read and not self.has_own_range:
            raise InputError(
                f"Each of the {read:,} picture(s) is nearly blank in the run's pixel_range, so "
                "they are probably on another scale. Pass their values of black and white as "
                "pixel_range, or the run's own if they are right."
            )


def run_pipeline(
    job: PictureJob,
    options: LaunchOptions,
    command: str,
    keep: Callable[[Answered], None],
    advice: str = "",
) -> int:
    """Returns how many pictures were unreadable. `advice` is for when all are."""
    has_own_range = all(part.has_own_range for part in job.parts)
    tally = _Tally(total=sum(map(len, job.parts)), has_own_range=has_own_range)
    title = "Predicting" if command == "predict" else "Embedding"
    with (
        console.progress(title, tally.total, delay=0) as bar,
        contextlib.closing(SceneBars()) as scenes,
    ):

        def note(report: Answered | Headway) -> None:
            if isinstance(report, Headway):
                scenes.show(*report)
                return
            keep(report)
            tally.add(report.answer)
            bar.update()

        launch_unless_alone(job, options, command, note)
    tally.check(advice)
    return len(tally.errors)


# Each picture's name for the column `file` with its answer, and None with each gap in the data.
Rows = Iterator[tuple[str | None, Answer]]


class Counts(NamedTuple):
    answered: int
    unreadable: int


def answer_into_table(
    job: PictureJob,
    options: LaunchOptions,
    command: str,
    output: OutputFolder,
    write: Callable[[IO[bytes], Rows], None],
    advice: str = "",
    further: Mapping[str, Callable[[IO[bytes], Rows], None]] | None = None,
) -> Counts:
    """The table is the first of the output's names. Its rows wait on local disk, by rank.

    `further` tables of the same rows, by name, are written before it.
    """
    (pictures,), waiting = job.parts, dict[int, IO[bytes]]()

    def rows() -> Rows:
        for _, file in sorted(waiting.items()):
            end = file.tell()
            file.seek(0)
            while file.tell() < end:
                _, _, position, answer = pickle.load(file)
                yield pictures.files[position][0] if pictures.files else answer.name, answer
        yield from ((None, Answer("", error=problem)) for problem in pictures.gaps)

    with contextlib.ExitStack() as stack:

        def keep(found: Answered) -> None:
            if found.rank not in waiting:
                waiting[found.rank] = stack.enter_context(tempfile.TemporaryFile())
            pickle.dump(found, waiting[found.rank])

        unreadable = run_pipeline(job, options, command, keep, advice)
        tables = {}
        for name, own in {**(further or {}), next(iter(output.names)): write}.items():
            tables[name] = stack.enter_context(tempfile.TemporaryFile())
            own(tables[name], rows())
        OutputFolder(output.path, [*tables]).write(tables)
    return Counts(len(pictures) - unreadable, unreadable + len(pictures.gaps))
