"""Looks at the pixels of masks, and proposes the keys that turn them into classes."""

import contextlib
import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dbx_lib.data.decode import rasters
from dbx_lib.data.decode.image_files import decode_image
from dbx_lib.data.decode.masks import Colour, MaskReader, StoredMask
from dbx_lib.data.prepare.looks import LIKELY_MASK, SURELY_MASK, Look, edge_values, inner_values
from dbx_lib.data.prepare.palettes import Palettes, Shown
from dbx_lib.data.record import fetch
from dbx_lib.data.sources.base import Source
from dbx_lib.errors import InputError
from dbx_lib.targets.classes import count_values
from dbx_lib.tools.init.legends import find_legends
from dbx_lib.tools.init.readings import Findings, Keys
from dbx_lib.tools.init.tree import Folder

_MOST_COLOURS, _PEEKED, _MOST_BYTES = 64, 20, 16 << 20
_APART, _LEAST_SOFT_COLOURS = 32, 16  # levels between two classes, and colours on soft edges
_VOID, _UNNAMED = ("void", "ignore", "__ignore__"), ("unknown", "unlabeled", "unlabelled")
_PACKING = np.array([1 << 16, 1 << 8, 1], np.int32)


def share_like_masks(home: Folder, names: Sequence[str], *, strictly: bool = False) -> float:
    """In a sample. `strictly` is for where no name speaks for masks: blank ones do not count."""
    found = []
    for name in random.Random(0).sample(names, min(len(names), _PEEKED)):
        with contextlib.suppress(InputError):
            if len(content := fetch(home.file(name))) <= _MOST_BYTES:
                values = (picture := decode_image(content, name)).array()
                if values.dtype == np.uint8:
                    plainness = Look.of(picture, values, None).plainness
                    is_sure = plainness >= SURELY_MASK and (values != values[0, 0]).any()
                    found.append(bool(is_sure if strictly else plainness >= LIKELY_MASK))
    return sum(found) / max(1, len(found))


def _masks_of(sample: Source) -> Iterator[tuple[str, StoredMask, bool]]:
    """Those in image files of 8 bits, and whether each is a JPEG. `check` names what is faulty."""
    for position in random.Random(0).sample(range(len(sample)), len(sample)):
        with contextlib.suppress(InputError):
            record = sample.read([position])[0]
            if not isinstance(content := fetch(record.label), bytes) or len(content) > _MOST_BYTES:
                return
            if not rasters.is_image_file(content):
                return
            mask = MaskReader().read(content, record.label_name)
            if mask.colours is None and (mask.values.dtype != np.uint8 or mask.values.ndim < 3):
                return
            yield record.label_name, mask, content[:2] == b"\xff\xd8"


class _Survey:
    """The colours that a sample of masks shows, packed into numbers."""

    def __init__(self, sample: Source) -> None:
        self.pixels, self.peeked, self.inner = Counter[int](), Counter[int](), Counter[int]()
        self.has_colour = self.is_jpeg = False
        self.palettes, filled = Palettes(MaskReader()), 0
        for name, mask, is_jpeg in _masks_of(sample):
            values = np.atleast_3d(mask.values).astype(np.int32)
            if mask.colours is not None:
                shown = Shown.of(name, mask, np.unique(values).tolist())
                self.palettes.add(shown)
                packed = (mask.colours @ _PACKING).take(values[..., 0], mode="clip")
            else:
                is_grey = np.ptp(values[..., :3], axis=-1).max() <= _APART * is_jpeg
                self.has_colour |= not is_grey
                packed = values[..., [0, 0, 0] if is_grey else [0, 1, 2]] @ _PACKING
            self.is_jpeg |= is_jpeg
            self.pixels.update(own := _counted(packed))
            if filled < _PEEKED and len(own) > 1:
                filled += 1
                self.peeked.update(own)
                self.inner.update(_counted(inner_values(packed)))
            if filled == _PEEKED and (self.is_jpeg or not (self.has_colour or mask.is_indexed)):
                break

    def true_colours(self) -> list[Colour]:
        """Of masks whose edges are soft, those that fill areas. Empty for sharp ones."""
        edges = edge_values(self.peeked, self.inner)
        solid = [value for value, _ in self.peeked.most_common() if value not in edges]
        ends = [] if self.has_colour or not edges else [min(self.peeked), max(self.peeked)]
        kept: list[Colour] = []
        for colour in map(_unpacked, (*ends, *solid)):
            kept += [colour] * _is_apart(colour, kept)
        is_soft = len(edges) > max(len(solid), _LEAST_SOFT_COLOURS * self.has_colour)
        # A few such values between two solid ones are a coarse blend, and otherwise thin classes.
        is_soft &= len(edges) >= _LEAST_SOFT_COLOURS // 2 or {*solid} == {*ends}
        is_soft = is_soft and any(_is_apart(_unpacked(value), kept) for value in edges)
        return sorted(kept) if 1 < len(kept) <= _MOST_COLOURS and (is_soft or self.is_jpeg) else []


def _counted(packed: np.ndarray) -> dict[int, int]:
    return dict(zip(*(part.tolist() for part in count_values(packed)), strict=True))


def _unpacked(value: int) -> Colour:
    return tuple(value.to_bytes(3))


def _is_apart(colour: Colour, others: Collection[Colour]) -> bool:
    return all(np.abs(np.subtract(colour, other)).max() > _APART for other in others)


def _by_legend(
    names: dict[Any, str], pixels: Mapping[Any, int], path: str, findings: Findings
) -> dict[Any, int]:
    """Each colour's or number's class. The void is ignored, unless it is the background."""
    commonest = max(pixels, key=pixels.__getitem__, default=None)
    void = {
        name
        for key, name in (names.items() if pixels else ())
        if name.lower() in _VOID or (name.lower() in _UNNAMED and key != commonest)
    }
    kept = [*dict.fromkeys(name for name in names.values() if name not in void)]
    findings.class_names = tuple(kept if len(kept) > 1 else dict.fromkeys(names.values()))
    findings.assume(f"The classes are those of {path}.")
    for name in sorted({*names.values()} - {*findings.class_names}):
        findings.assume(f"{name!r} is no class, so label_map has its pixels ignored.")
    return {
        key: findings.class_names.index(n) if n in findings.class_names else 255
        for key, n in names.items()
    }


def propose_mask_keys(sample: Source, home: str, findings: Findings) -> Keys:
    """Nothing for masks that store their classes plainly. `home` is where to look for a legend."""
    survey = _Survey(sample)
    seen, true = {_unpacked(value): n for value, n in survey.pixels.items()}, survey.true_colours()
    keys: Keys = {"snap": True} if true else {}
    for path, entries in find_legends(home) if seen else ():
        names = {entry.colour: entry.name for entry in entries if entry.colour}
        covered = sum(n for colour, n in seen.items() if colour in names) / survey.pixels.total()
        is_near = true and names and not any(_is_apart(colour, names) for colour in true)
        if len(names) > 1 and (covered == 1 or is_near or (survey.has_colour and covered > 0.9)):
            classes = _by_legend(names, seen, path, findings)
            colours = sorted(classes, key=classes.__getitem__)
            mapped = {
                n: classes[colour] for n, colour in enumerate(colours) if classes[colour] != n
            }
            if covered < 1:
                findings.assume(
                    "Some pixels have other colours. `snap` gives them the nearest one."
                )
            found = {"colors": colours, "label_map": mapped, "snap": covered < 1}
            return {key: value for key, value in found.items() if value}
        if survey.has_colour:
            findings.ask(f"Is {path} the masks' legend? It lacks their colours, so it is not used.")
    if true:
        findings.assume(
            f"The masks have {len(true)} classes with soft edges, which `snap` sharpens."
        )
    if true and not survey.has_colour:
        levels = [0 if c[0] < 8 else 255 if c[0] > 247 else c[0] for c in true]  # JPEG shifts them
        return keys | {"label_map": {level: n for n, level in enumerate(levels)}}
    if (survey.has_colour or survey.palettes.conflict()) and len(true or seen) <= _MOST_COLOURS:
        findings.assume(
            f"Each of the {len(true or seen)} colours in a sample of the masks is a class, in the "
            "order of `colors`. `dbx-lib check` names any colour that the sample lacked."
        )
        return keys | {"colors": sorted(true or seen)}
    return {}


def name_numbers(
    values: Collection[int], pixels: Mapping[int, int], home: str, findings: Findings
) -> Keys:
    """From a legend that fits the stored values; `pixels` are by value, for masks."""
    for path, entries in find_legends(home):
        names = dict(sorted((one.value, one.name) for one in entries if one.value is not None))
        if pixels and len(names) == 2 and {*values} == {0, 255}:
            names = dict(zip((0, 255), names.values(), strict=True))
        # A sample of masks may lack rare classes.
        known = names.keys() & values
        has_most = pixels and len(known) >= max(2, len(names) / 2) and {*values} <= {*known, 255}
        if has_most or {*values} == names.keys():
            classes = _by_legend(names, pixels, path, findings)
            return {"label_map": classes} if any(key != own for key, own in classes.items()) else {}
    return {}
