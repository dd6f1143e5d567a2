"""What `init` learns from a layout beside its sources, and what it assumed on the way."""

from dataclasses import dataclass, field
from typing import Any

Keys = dict[str, Any]  # of one source
Sources = dict[str, Keys]  # by the experiment's key
Colour = tuple[int, ...]


@dataclass(kw_only=True)
class LayoutFindings:
    notes: list[str] = field(default_factory=list)  # assumptions and questions, for the user
    is_multilabel: bool = False
    class_names: tuple[str, ...] | None = None  # where the source itself has none
    palette: dict[Colour, str] = field(default_factory=dict)  # from a table of classes
    group_column: str | None = None
    group_count: int = 0

    def assume(self, text: str) -> None:
        self.notes.append(f"Assumed: {text}")

    def ask(self, text: str) -> None:
        self.notes.append(f"Question: {text}")

    def leave_out(self, path: str) -> None:
        self.assume(f"{path} has no labels like those of the training data, so it is left out.")
