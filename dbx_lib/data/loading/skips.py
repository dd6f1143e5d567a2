"""Names the examples that a rank skips, each once, and counts every time."""

from dbx_lib import console

_MOST_NAMED = 20


class SkipLog:
    def __init__(self) -> None:
        self.problems: set[str] = set()
        self._count = 0

    def __call__(self, problem: str) -> None:
        self._count += 1
        if problem not in self.problems:
            self.problems.add(problem)
            if len(self.problems) <= _MOST_NAMED:
                last = len(self.problems) == _MOST_NAMED
                console.warn(f"Skipped: {problem}" + " `dbx-lib check` names the rest." * last)

    def take_count(self) -> int:
        """How many were skipped since this was last asked."""
        count, self._count = self._count, 0
        return count
