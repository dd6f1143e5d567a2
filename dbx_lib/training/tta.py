"""The ways to look at a picture more than once, and where the windows then lie."""

from dataclasses import dataclass
from typing import Annotated

from dbx_lib.config.schema import Must, Settings
from dbx_lib.errors import InputError

_Scale = Annotated[float, Must("between 0.1 and 8", lambda value: 0.1 <= value <= 8)]


@dataclass(frozen=True, kw_only=True)
class TtaSettings(Settings):
    sliding_window: bool = False
    flip: bool = False
    scales: Annotated[tuple[_Scale, ...], Must("one or more factors", bool)] = (1.0,)
    full_resolution: bool = False

    def check_fits(self, *, has_masks: bool) -> None:
        for key in ("sliding_window", "full_resolution"):
            if getattr(self, key) and not has_masks:
                raise InputError(f"{key} is for segmentation, and this is a classifier. Drop it.")


def window_starts(length: int, window: int, *, overlapping: bool) -> list[int]:
    """Overlapping windows share a third, as PSPNet's do, and the last ends at the edge."""
    if not overlapping:
        return list(range(0, length, window))
    return [*range(0, length - window, max(1, 2 * window // 3)), max(0, length - window)]
