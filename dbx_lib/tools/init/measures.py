"""Measures, in a sample of the data, the facts that decide how to train on it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.loading.fetching import fetch_in_order
from dbx_lib.data.record import Record
from dbx_lib.data.sources.base import Source
from dbx_lib.errors import InputError
from dbx_lib.targets.boxes import CLASS, CORNERS, SCORE, areas

# Masks are shrunk to grids of this many cells a side, as a model's decisions are.
GRIDS = (56, 84, 112)
HALF = 0  # in place of a grid: half of the stored resolution
_MOST_PICTURES, _MOST_PIXELS = 400, 2**26
_MOST_CLASSES = 32  # of a mask, that are measured
_LARGEST_MASK = 2**21  # in pixels; a larger one is measured on every few of them
_LAYOUT_SIDE, _TEXTURE_SIDE, _NEAR_SIDE = 8, 64, 96
_GREY_SPREAD = 2.0  # of 255, between a pixel's bands
_PLAIN = 0.25  # a smaller step between neighbours, in grey levels, is no texture
_LEAST_TO_TELL = 12  # examples of a class, for a verdict on that class alone
_IGNORED = -1

_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "mirror": np.fliplr,
    "upend": np.flipud,
    "turn": np.rot90,
}


@dataclass(frozen=True, kw_only=True)
class Orientation:
    """How often a picture is told from its moved copy. A half is chance."""

    mirror: float = 1.0
    upend: float = 1.0
    turn: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """Of the classes in the masks, other than the commonest."""

    survival: Mapping[int, float]  # by grid, their mean IoU after shrinking and enlarging
    foreground: float  # their share of the pixels
    width: float  # in pixels, of their parts: that of the median class
    rarest_holders: float  # the least share of the pictures that hold one of them


class BoxSizes(NamedTuple):
    """As the side of a square of equal area, over that of its picture."""

    small: float  # the first quartile of the class for which that is least
    large: float  # the ninth decile of all


def pool_boxes(labels: Sequence[Any]) -> BoxSizes | None:
    """From some pictures' stored labels, once they are placed."""
    rows = np.array([row for label in labels for row in label if not row[SCORE]]).reshape(-1, 8)
    if not len(rows):
        return None
    sides, classes = np.sqrt(areas(rows[:, CORNERS])), rows[:, CLASS]
    small = min(np.quantile(sides[classes == own], 0.25) for own in np.unique(classes))
    return BoxSizes(float(small), float(np.quantile(sides, 0.9)))


@dataclass(frozen=True, kw_only=True)
class Measures:
    pictures: int = 1  # that were looked at
    is_grey: bool = False
    whole: Orientation = Orientation()
    near: Orientation = Orientation()  # of crops at the stored resolution
    shapes: Shapes | None = None
    boxes: BoxSizes | None = None


class _Class(NamedTuple):
    pixels: int
    edge: float  # the length of its outline
    kept: np.ndarray  # for each grid, the intersection and the union
    layout: np.ndarray


class _Seen(NamedTuple):
    is_grey: bool
    whole: np.ndarray
    near: np.ndarray
    label: int  # 0 unless the picture has a single class
    classes: dict[int, _Class]
    boxes: Any


def measure(
    sample: Source, decoder: Decoder, pixels: int, classes: Mapping[int, int | None]
) -> Measures:
    """`pixels` are those of a typical picture. `classes` are by stored value; None is ignored."""

    def look(position: int, record: Record) -> _Seen | None:
        try:
            stored = decoder.stored(record)
            picture = np.asarray(decoder.pixels(stored)[0], np.float32)
        except InputError:  # which others report
            return None
        label = np.asarray(stored.label)
        is_one = decoder.target.kind == "class" and label.size == 1
        grey, random = picture.mean(axis=2), np.random.RandomState(position)
        number = int(label.item()) if is_one else 0
        if decoder.target.per_box:
            if not len(label):
                return None
            # Whether an object has a side shows in its box. Around it, the lighting may have one.
            box = label[random.randint(len(label))]
            grey, number = _inside(grey, box[CORNERS]), int(box[CLASS])
        return _Seen(
            is_grey=bool(np.ptp(picture[::4, ::4], axis=2).mean() < _GREY_SPREAD),
            whole=_square(grey, _TEXTURE_SIDE),
            near=_crop(grey, random),
            label=number,
            classes=_measure_mask(label, classes) if decoder.target.per_pixel else {},
            boxes=stored.label if decoder.target.per_box else (),
        )

    count = min(len(sample), _MOST_PICTURES, max(_LEAST_TO_TELL, _MOST_PIXELS // pixels))
    positions = np.arange(count) * len(sample) // count
    seen = [*filter(None, fetch_in_order(sample, positions, look))]
    sample.release()
    if not seen:
        return Measures()
    held = Counter(number for one in seen for number in one.classes)
    blank = np.zeros((_LAYOUT_SIDE, _LAYOUT_SIDE), np.float32)
    layouts = [
        [one.classes[n].layout if n in one.classes else blank for one in seen]
        for n, _ in held.most_common(_MOST_CLASSES)
    ]
    wholes, nears = [one.whole for one in seen], [one.near for one in seen]
    layouts.append([_standardised(_square(one, _LAYOUT_SIDE)) for one in wholes])
    layouts += [[_box_layout(one.boxes, n) for one in seen] for n in _commonest_boxes(seen)]
    labels = np.array([one.label for one in seen])
    return Measures(
        pictures=len(seen),
        is_grey=all(one.is_grey for one in seen),
        whole=find_orientation([wholes, nears], layouts, labels),
        near=find_orientation([nears], [], labels),
        shapes=_pool_shapes([one.classes for one in seen]),
        boxes=pool_boxes([one.boxes for one in seen]),
    )


def _commonest_boxes(seen: Sequence[_Seen]) -> list[int]:
    counts = Counter(row[CLASS] for one in seen for row in one.boxes)
    return [number for number, _ in counts.most_common(_MOST_CLASSES)]


def _box_layout(boxes: Any, number: int) -> np.ndarray:
    """Where the centres of a class's boxes lie."""
    corners = np.array([row[CORNERS] for row in boxes if row[CLASS] == number]).reshape(-1, 2, 2)
    x, y = corners.mean(axis=1).T
    return np.histogram2d(y, x, _LAYOUT_SIDE // 2, [[0, 1]] * 2)[0]


def _square(values: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(values, (side, side), interpolation=cv2.INTER_AREA)


def _inside(grey: np.ndarray, corners: np.ndarray) -> np.ndarray:
    left, top, right, bottom = corners * (grey.shape[::-1] * 2)
    return grey[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))]


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() + 1)


def _crop(grey: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Blurred, since the finest grain comes from the camera and the file, which have sides."""
    side = min(_NEAR_SIDE, *grey.shape)
    top, left = (random.randint(length - side + 1) for length in grey.shape)
    return cv2.GaussianBlur(grey[top : top + side, left : left + side], (0, 0), 1.0)[::2, ::2]


def _measure_mask(stored: np.ndarray, classes: Mapping[int, int | None]) -> dict[int, _Class]:
    stride = int(np.ceil(np.sqrt(stored.size / _LARGEST_MASK)))
    values, places = np.unique(stored := stored[::stride, ::stride], return_inverse=True)
    coded = [_IGNORED if (own := classes.get(v)) is None else own for v in values.tolist()]
    mask = np.array(coded, np.int32)[places].reshape(stored.shape)
    counts = Counter({n: np.count_nonzero(mask == n) for n in set(coded) - {_IGNORED}})
    is_known, found = mask != _IGNORED, {}
    for number, pixels in counts.most_common(_MOST_CLASSES):
        share = (is_own := mask == number).view(np.uint8) * np.uint8(255)
        kept = []
        for grid in (*GRIDS, HALF):
            factor = min(1.0, grid / np.sqrt(mask.size) or stride / 2)
            size = [max(1, round(side * factor)) for side in mask.shape[::-1]]
            small = cv2.resize(share, size, interpolation=cv2.INTER_AREA)
            is_back = (cv2.resize(small, mask.shape[::-1]) >= 128) & is_known
            kept.append([np.count_nonzero(is_back & is_own), np.count_nonzero(is_back | is_own)])
        edge = sum(np.count_nonzero(np.diff(is_own, axis=axis)) for axis in (0, 1))
        layout = _square(share, _LAYOUT_SIDE) / np.float32(255)
        area = stride**2
        found[number] = _Class(pixels * area, edge * stride, np.array(kept) * area, layout)
    return found


def _pool_shapes(masks: Sequence[dict[int, _Class]]) -> Shapes | None:
    held = {n: [mask[n] for mask in masks if n in mask] for n in set().union(*masks)}
    pixels = {number: sum(one.pixels for one in own) for number, own in held.items()}
    if len(held) < 2:
        return None
    commonest = max(sorted(pixels), key=pixels.__getitem__)
    del held[commonest]
    kept = np.array([sum(one.kept for one in own) for own in held.values()])
    # A strip's outline is twice its length, so this is the width of a strip.
    widths = [2 * pixels[n] / max(1, sum(one.edge for one in own)) for n, own in held.items()]
    survival = (kept[..., 0] / kept[..., 1]).mean(axis=0).tolist()
    return Shapes(
        survival=dict(zip((*GRIDS, HALF), survival, strict=True)),
        foreground=1 - pixels[commonest] / sum(pixels.values()),
        width=float(np.median(widths)),
        rarest_holders=min(map(len, held.values())) / len(masks),
    )


def _texture(grey: np.ndarray) -> np.ndarray:
    """How often each pattern of brighter neighbours occurs (Ojala et al., 1996)."""
    if min(grey.shape) < 3:
        return np.zeros(256)
    around = np.lib.stride_tricks.sliding_window_view(grey, (3, 3)).reshape(-1, 9)
    is_brighter = np.delete(around, 4, axis=1) > around[:, 4:5] + _PLAIN
    counts = np.bincount(np.packbits(is_brighter, axis=1)[:, 0], minlength=256)
    return np.sqrt(counts / counts.sum())


def find_orientation(
    textures: Sequence[Sequence[np.ndarray]],
    layouts: Sequence[Sequence[np.ndarray]],
    labels: np.ndarray,
) -> Orientation:
    """Each entry of the first two has a square for each picture.

    Texture shows text and light from above, and layout shows a heart or a horizon.
    """
    told = {}
    patterns = [np.array([*map(_texture, own)]) for own in textures]
    for name, move in _MOVES.items():
        changes = [
            before - [_texture(move(one)) for one in own]
            for before, own in zip(patterns, textures, strict=True)
        ]
        changes += [np.array([(one - move(one)).ravel() for one in own]) for own in layouts]
        told[name] = _share_told(changes, labels)
    return Orientation(**told)


def _share_told(changes: Sequence[np.ndarray], labels: np.ndarray) -> float:
    """How often a ridge regression on the other pictures knows which way one was moved.

    It may learn a rule for each class, so arrows to the left and to the right do not cancel out.
    """
    grams = [own.astype(np.float64) @ own.T.astype(np.float64) for own in changes]
    kernel = sum(gram / (gram.diagonal().mean() + 1e-9) for gram in grams) / len(grams)
    inverse = np.linalg.inv(kernel * (1 + (labels[:, None] == labels)) + np.eye(len(labels)))
    left_out = 1 - inverse.sum(axis=1) / inverse.diagonal()
    is_right = (np.sign(left_out.round(6)) + 1) / 2
    shares = [is_right.mean()]
    for label, count in Counter(labels.tolist()).items():
        if count >= _LEAST_TO_TELL:  # less what chance could give so few
            shares.append(is_right[labels == label].mean() - 0.75 / np.sqrt(count))
    return float(max(shares))
