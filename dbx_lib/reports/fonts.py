"""Finds fonts for the names in a PNG file. A page needs none, since the browser sets its text."""

import functools
import unicodedata
from collections.abc import Sequence

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from dbx_lib import console

USUAL = "DejaVu Sans"  # comes with Matplotlib
# Earlier ones set letter after letter from the left, which garbles Arabic, Hebrew and Hindi.
_SHAPES_TEXT = matplotlib.__version_info__ >= (3, 11)


@functools.cache
def _usual_font() -> FT2Font:
    return FT2Font(str(font_manager.findfont(USUAL)))


@functools.cache
def _system_fonts() -> list[tuple[str, frozenset[int]]]:
    """Each family and its characters. Matplotlib's own list lacks what was installed after it."""
    families: dict[str, frozenset[int]] = {}
    paths = sorted(font_manager.findSystemFonts(), key=lambda p: ("Regular" not in p, p))
    for path in paths:
        try:
            font = FT2Font(path)
            if font.scalable and font.family_name not in families:
                font_manager.fontManager.addfont(path)
                families[font.family_name] = frozenset(font.get_charmap())
        except (OSError, RuntimeError, NotImplementedError):
            continue  # a damaged font, or one of bitmaps
    return list(families.items())


@functools.cache
def family_for(character: str) -> str | None:
    is_shaped = unicodedata.bidirectional(character) in ("R", "AL") or (
        unicodedata.category(character) == "Mc"
    )
    if is_shaped and not _SHAPES_TEXT:
        return None
    if character.isspace() or _usual_font().get_char_index(ord(character)):
        return USUAL
    return next((family for family, has in _system_fonts() if ord(character) in has), None)


def drawable_names(names: Sequence[str]) -> list[str]:
    """A class whose name cannot be drawn goes by its number."""
    lost = {number for number, name in enumerate(names) if not all(map(family_for, name))}
    if lost:
        _advise(len(lost), names[min(lost)])
    return [f"class {number}" if number in lost else name for number, name in enumerate(names)]


@functools.cache  # so that it is said once, and not for each picture
def _advise(count: int, name: str) -> None:
    console.warn(
        f"The PNG files show {count} class(es) by number, since names such as {name!r} cannot be "
        "drawn here. Install a font for them, such as fonts-noto-cjk (scripts that join or run "
        "from the right also need Matplotlib 3.11), or read the report.html of `evaluate`."
    )
