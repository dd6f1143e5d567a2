"""Draws boxes over their picture: by class, or by how they were judged."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dbx_lib.portable.pictures import as_rgb, colours_of
from dbx_lib.reports.page import Key
from dbx_lib.targets.boxes import CLASS, CORNERS, SCORE
from dbx_lib.tasks.metrics.matching import OUTCOME, Outcome, is_sure

# From Okabe and Ito's colours, which a colour-blind reader can tell apart.
_FOUND, _MISSED, _FALSE, _IGNORED = (0, 114, 178), (240, 228, 66), (213, 94, 0), (255, 255, 255)
JUDGED_KEYS = [
    Key(_FOUND, "found"),
    Key(_MISSED, "missed"),
    Key(_FALSE, "false"),
    Key(_IGNORED, "ignored"),
]
_LEAST_SIDE = 320


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    from matplotlib import font_manager

    return ImageFont.truetype(str(font_manager.findfont("DejaVu Sans")), size)


def _drawn(
    pixels: np.ndarray,
    boxes: np.ndarray,
    colours: Sequence[Sequence[int]],
    texts: Sequence[str] = (),
) -> np.ndarray:
    image = Image.fromarray(as_rgb(pixels))
    unit, draw = int(np.clip(max(image.size) / _LEAST_SIDE, 1, 3)), ImageDraw.Draw(image)
    corners, font = np.rint(boxes[:, CORNERS] * (image.size * 2)), _font(7 + 3 * unit)
    for (left, top, right, bottom), colour in zip(corners[::-1], colours[::-1], strict=True):
        edges = left, top, max(left, right - 1), max(top, bottom - 1)
        draw.rectangle(
            edges, outline=tuple(colour), width=unit + (min(right - left, bottom - top) > 16)
        )
    for (left, top, _, _), colour, text in reversed([*zip(corners, colours, texts, strict=False)]):
        place = min(left, max(0, image.width - font.getlength(text))), max(0, top - font.size - 2)
        draw.rectangle(draw.textbbox(place, text, font), fill=tuple(colour))
        draw.text(place, text, "black" if np.mean(colour) > 140 else "white", font)
    return np.asarray(image)


def draw_boxes(pixels: np.ndarray, boxes: np.ndarray, names: Sequence[str] = ()) -> np.ndarray:
    """In their classes' colours. With `names`, each says its class and its score."""
    classes = boxes[:, CLASS].astype(int)
    colours = np.where(boxes[:, SCORE, None] > 0, colours_of(classes), _IGNORED).tolist()
    pairs = zip(classes, boxes[:, SCORE], strict=True) if names else ()
    texts = [f"{' '.join(names[n].split())[:40]} {score:.2f}" for n, score in pairs]
    return _drawn(pixels, boxes, colours, texts)


def sort_out(entries: np.ndarray, thresholds: Sequence[float]) -> list[np.ndarray]:
    """Which of the matched entries are found, missed, false and ignored."""
    outcomes, sure = entries[:, OUTCOME], is_sure(entries, thresholds)
    return [
        (outcomes == Outcome.HIT) & sure,
        (outcomes == Outcome.LABELLED) & ~sure,
        (outcomes >= Outcome.DUPLICATE) & sure,
        outcomes == Outcome.IGNORED,
    ]


def draw_judged(pixels: np.ndarray, entries: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """The errors lie on top."""
    parts = [*zip(sort_out(entries, thresholds), JUDGED_KEYS, strict=True)]
    parts = [parts[number] for number in (1, 2, 0, 3)]
    boxes = np.concatenate([entries[which] for which, _ in parts])
    colours = [[*map(int, key.colour)] for which, key in parts for _ in range(which.sum())]
    return _drawn(pixels, boxes, colours)
