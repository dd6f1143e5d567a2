"""What is known of the data when a recipe is chosen, and the moves that leave its labels right."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dbx_lib.tools.init.measures import Measures
from dbx_lib.tools.init.readings import Keys

_PLAINLY_TOLD, _UP_MARGIN = 0.85, 0.12


@dataclass(frozen=True, kw_only=True)
class Problem:
    kind: str  # of the target
    examples: int  # to train on
    validated: int  # 0 without validation
    classes: int
    imbalance: float = 1.0  # the commonest class's examples over the rarest's, where that is known
    bands: int = 3
    shorter_side: int  # of a typical picture
    pixels: int  # of a typical picture
    aspect: float | None = None  # width over height, if most pictures agree on it
    is_tiled: bool = False
    sided_name: str | None = None  # a class such as "left lung"
    measures: Measures = field(default_factory=Measures)

    @property
    def has_masks(self) -> bool:
        return self.kind == "mask"

    @property
    def told(self) -> float:
        """From this share on, a moved picture is another kind. Few pictures reach 0.7 by luck."""
        return min(max(0.7, 0.5 + 1.5 / self.measures.pictures**0.5), _PLAINLY_TOLD)

    @property
    def is_photos(self) -> bool:
        """Everyday photos have colour and an up, and look as right in a mirror."""
        whole = self.measures.whole
        return not self.measures.is_grey and whole.upend >= self.told > whole.mirror


class Choice(NamedTuple):
    why: str
    keys: Keys  # of the experiment


def choose_moves(problem: Problem, *, of_crops: bool = False) -> tuple[str, list[str]]:
    """Why, and the flips and turns that give pictures like those that the data has."""
    whole, told = problem.measures.whole, problem.told
    seen = problem.measures.near if of_crops else whole
    if problem.kind == "values":
        return "Add random_flip, unless a number is a place or an angle, which it would change.", []
    if problem.sided_name:
        return f"The class {problem.sided_name!r} has a side, so nothing is mirrored or turned.", []
    side_bar = up_bar = told
    if problem.kind == "boxes":
        # In a box, light from one corner shows a little both ways. An up shows in one way alone.
        side_bar, up_bar = _PLAINLY_TOLD, min(max(told, whole.mirror + _UP_MARGIN), _PLAINLY_TOLD)
    may_mirror, has_up = whole.mirror < side_bar, seen.upend >= up_bar
    bars = " and ".join(dict.fromkeys(f"{bar:.0%}" for bar in (side_bar, up_bar)))
    moves = {
        "random_flip": may_mirror,
        "random_vertical_flip": may_mirror and not has_up,
        # A whole picture would be turned out of its frame, unless that is a square.
        "random_quarter_turn": of_crops and not has_up and seen.turn < told,
    }
    thing = "a crop" if of_crops else "one"
    why = (
        f"A simple test told a picture from its mirror image {whole.mirror:.0%} of the time, and "
        f"{thing} that was upside down {seen.upend:.0%}"
        + f" or turned {seen.turn:.0%}" * of_crops
        + f". Chance is 50%, and from {bars} on that move is not made."
        + " Remove the flips if left and right matter all the same." * may_mirror
    )
    return why, [name for name, is_safe in moves.items() if is_safe]
