"""A way to read a folder, and the choice among those that the sources propose."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from dbx_lib.data.stated import SPLITS, TRAIN
from dbx_lib.errors import InputError
from dbx_lib.tools.init.quoting import as_argument

Keys = dict[str, Any]  # of one source
Sources = dict[str, Keys]  # by split
LESSER = 0.89  # the weight of a reading that another would say better; just enough to lose
_CLOSE, _WORTH_ASKING, _MOST_SHOWN = 0.9, 0.3, 6  # the first two are shares of the best score


class Evidence(float, Enum):
    """How strongly something speaks for a reading. Its score is that times its share."""

    KNOWN = 20  # the layout of a data set that cannot be used
    MASK_COLUMN = 10
    PAIRS = 8  # of pictures and masks
    OUTLINES = 7
    TITLE = 6  # of a column, such as "label"; or the column agrees with the folders
    WORD = 5  # in a title, as in "class_code"; or several columns of yes and no
    FOLDERS = 4.3  # of classes, or files of many examples
    HINT = 3.6  # a title such as "level" or "type"
    REPEATS = 3  # in a column's cells
    NUMBERS = 2.4  # with fractions, which mostly only describe a picture
    LAST = 0.1


class Listing(NamedTuple):
    """Stands for a file that `init` is to write, for what no source reads as it is."""

    text: str
    suffix: str


@dataclass(kw_only=True)
class Findings:
    """What `init` learns beside the sources, and what it assumed on the way."""

    notes: list[str] = field(default_factory=list)  # assumptions and questions, for the user
    class_names: tuple[str, ...] | None = None  # where the source itself has none
    groups: tuple[str, int] | None = None  # their column, and how many there are
    unused: list[str] = field(default_factory=list)  # paths named after splits, that may go unread

    def assume(self, text: str) -> None:
        self.notes.append(f"Assumed: {text}")

    def ask(self, text: str) -> None:
        self.notes.append(f"Question: {text}")

    def leave_out(self, path: str) -> None:
        self.assume(f"{path} has no labels like those of the training data, so it is left out.")


@dataclass(frozen=True)
class Reading:
    """Without sources, `why` says why the data cannot be used."""

    why: str
    evidence: Evidence
    share: float  # of the files, that it explains
    sources: Sources = field(default_factory=dict)
    weight: float = 1

    @property
    def score(self) -> float:
        return self.evidence * self.share * self.weight

    @property
    def command(self) -> str:
        whole = {f"{split}_data": keys for split, keys in self.sources.items()}
        return f"dbx-lib init {as_argument(whole if len(whole) > 1 else self.sources[TRAIN])}"

    @property
    def has_command(self) -> bool:
        return bool(self.sources) and not any(
            isinstance(keys.get("path"), Listing) for keys in self.sources.values()
        )


def in_order(sources: Sources) -> Sources:
    """Empty without a source for training."""
    return {s: sources[s] for s in SPLITS if s in sources} if TRAIN in sources else {}


def choose(readings: Iterable[Reading], path: str, findings: Findings) -> Sources:
    best, *rest = sorted(readings, key=lambda reading: -reading.score)
    if not best.sources:
        raise InputError(best.why)
    rest = [other for other in rest if other.has_command and other.sources != best.sources]
    if best.has_command and (close := [r for r in rest if r.score > _CLOSE * best.score]):
        shown = (f"\n{r.why}\n  {r.command}" for r in [best, *close][:_MOST_SHOWN])
        raise InputError(
            f"{path} can be read in several ways. Run the one that you mean:{''.join(shown)}"
        )
    findings.assume(f"{best.why} That explains {min(best.share, 1):.0%} of the files.")
    for other in (other for other in rest[:2] if other.score > _WORTH_ASKING * best.score):
        findings.ask(f"Or is this meant? {other.why} Then run `{other.command}`.")
    return best.sources
