"""Counts the ranks' answers for `predict`, `embed` and `audit`, and refuses a hollow result."""

from dataclasses import dataclass, field

from dbx_lib import console
from dbx_lib.errors import InputError, RunError
from dbx_lib.inference.predictor import NEARLY_BLANK

_MOST_NAMED = 20


@dataclass(kw_only=True)
class Tally:
    total: int
    has_own_range: bool  # the user has stated the scale, so dark pictures are meant
    errors: list[str] = field(default_factory=list)
    answered: int = 0
    blank: int = 0
    doubted: int = 0

    def add(self, name: str, error: str | None, lost: str | None) -> None:
        """The parts are those of an `Answer`."""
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
