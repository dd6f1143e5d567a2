"""Looks at the pixels of masks, and proposes the keys that turn their colours into classes."""

import contextlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from dbx_lib import storage
from dbx_lib.data.formats.sheet import read_sheet
from dbx_lib.data.sources.base import Source
from dbx_lib.errors import InputError
from dbx_lib.tools.init import folders
from dbx_lib.tools.init.findings import Colour, Keys, LayoutFindings

_MOST_COLOURS = 64
_MOST_PEEKED = 20
_PALETTES = ("class_dict.csv", "label_class_dict.csv", "class_dict_seg.csv")
_VOID = ("void", "unknown", "unlabeled", "unlabelled", "ignore")
_UNREADABLE = (InputError, OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def read_palette(folder: str) -> dict[Colour, str]:
    """From a table with the columns name, r, g and b, if the folder has one."""
    if path := folders.find(folder, _PALETTES):
        with contextlib.suppress(InputError, ValueError):
            rows = [row for _, row in read_sheet(path, ["name", "r", "g", "b"]).rows]
            return {(int(r), int(g), int(b)): name for name, r, g, b in rows}
    return {}


def looks_like_masks(paths: Iterable[str]) -> bool:
    """A photo has many colours, and a drawing or noise changes colour at many pixels."""
    counts = []
    for path in paths:
        try:
            image = Image.open(io.BytesIO(storage.read_bytes(path)))
            colours = image.getcolors(_MOST_COLOURS // 2)
            if image.format == "JPEG" or colours is None:
                return False
            pixels = np.asarray(image)
        except _UNREADABLE:
            return False
        counts.append(len(colours) if (pixels[1:] != pixels[:-1]).mean() < 0.25 else 0)
    return min(counts, default=0) > 0 and max(counts) > 1


def _opened(source: Source, positions: Sequence[int]) -> Iterator[Image.Image]:
    for position in positions:
        with contextlib.suppress(*_UNREADABLE):  # `check` names such files
            cell = source.read([position])[0].label
            content = storage.read_bytes(cell) if isinstance(cell, str) else cell
            if isinstance(content, bytes):
                image = Image.open(io.BytesIO(content))
                # A grey TIFF tells nothing here, and may be huge or compressed beyond Pillow.
                if image.format != "TIFF" or image.mode in ("RGB", "RGBA", "P"):
                    image.load()
                    yield image


def _has_colour(image: Image.Image) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False  # a palette's indices are classes already
    spread = np.ptp(np.asarray(image)[..., :3], axis=-1).max()
    return bool(spread > (32 if image.format == "JPEG" else 0))


def propose_mask_keys(sample: Source, findings: LayoutFindings) -> Keys:
    """Nothing for masks that store their classes plainly, or that are too blurred to tell."""
    few = range(0, len(sample), len(sample) // _MOST_PEEKED + 1)
    has_colour = is_jpeg = False
    levels = np.zeros(256)
    for image in _opened(sample, few):
        has_colour, is_jpeg = has_colour or _has_colour(image), is_jpeg or image.format == "JPEG"
        levels += image.convert("L").histogram() if image.format == "JPEG" else 0
    if has_colour:
        return _colour_keys(sample, findings)
    if is_jpeg and levels[224:].any() and levels[48:208].sum() < 0.1 * levels[208:].sum():
        findings.assume("The masks are black and white, blurred by JPEG. `snap` sharpens them.")
        return {"snap": True, "label_map": {0: 0, 255: 1}}
    return {}


def _colour_keys(sample: Source, findings: LayoutFindings) -> Keys:
    seen, is_blurred = Counter[Colour](), False
    for image in _opened(sample, range(len(sample))):
        colours = image.convert("RGB").getcolors(4 * _MOST_COLOURS)
        seen.update({colour: count for count, colour in colours or ()})
        if is_blurred := colours is None or image.format == "JPEG":
            break
    if not (palette := findings.palette):
        if is_blurred or len(seen) > _MOST_COLOURS:
            return {}
        findings.assume(
            f"Each of the {len(seen)} colours in a sample of the masks is a class, in the order of "
            "`colors`. `dbx-lib check` names any colour that the sample lacked."
        )
        return {"colors": sorted(seen)}
    void = [colour for colour, name in palette.items() if name.lower() in _VOID]
    kept = [colour for colour in palette if colour not in void]
    if len(kept) < 2:  # then the void is the background
        kept, void = list(palette), []
    findings.class_names = tuple(palette[colour] for colour in kept)
    findings.assume("The masks' colours are those of the data's table of classes.")
    keys: Keys = {"colors": kept + void}
    if void:
        keys["label_map"] = dict.fromkeys(range(len(kept), len(palette)), 255)
        findings.assume(f"{palette[void[0]]!r} is no class, so label_map has its pixels ignored.")
    if is_blurred or not seen.keys() <= palette.keys():
        keys["snap"] = True
        findings.assume("Some pixels have other colours. `snap` gives them the nearest one.")
    return keys
