"""A source whose masks are drawn from shapes, each when its example is read."""

import hashlib
import json
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dbx_lib import storage
from dbx_lib.config.schema import suggest
from dbx_lib.data.decode.image_files import check_pixel_count
from dbx_lib.data.record import Identity, Record
from dbx_lib.data.sources.base import Request
from dbx_lib.data.sources.files import FileSource, PictureFinder
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.specs import Size

BACKGROUND = "background"
# A picture's size, and its shapes in the order of painting, each after its class's name.
Drawing = tuple[Size, list[tuple[str, Any]]]
Paint = Callable[[list[tuple[int, Any]], np.ndarray], None]  # shapes with their values, on a mask
MAX_POINTS = 100_000
_MAX_OUTLINE_PIXELS = 5_000_000  # pycocotools takes 80 bytes for each


def read_json(path: str) -> Any:
    try:
        return json.loads(storage.read_text(path, "annotations"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UnreadableError(f"{path} is not JSON ({error}). Export it again.") from None
    except InputError:
        raise
    except ValueError:
        raise UnreadableError(
            f"{path} has a number of over {sys.get_int_max_str_digits():,} digits, which is the "
            "limit. Export it again."
        ) from None


def outline(points: Any, size: Size) -> np.ndarray:
    """As (points, 2). Raises `ValueError` for one that would take minutes or gigabytes to draw."""
    found = np.array(points, np.float64).reshape(-1, 2)
    if len(found) > MAX_POINTS:
        raise ValueError(f"a shape has {len(found):,} points, and the limit is {MAX_POINTS:,}")
    if not (np.abs(found) <= 16 * max(size)).all():
        raise ValueError("a shape has a point far outside the picture")
    if (length := np.abs(np.diff(found, axis=0)).max(axis=1).sum()) > _MAX_OUTLINE_PIXELS:
        raise ValueError(
            f"an outline is {length:,.0f} pixels long, and the limit is {_MAX_OUTLINE_PIXELS:,}"
        )
    return found


def is_background(name: str) -> bool:
    return name.strip("_").casefold() == BACKGROUND


@dataclass(frozen=True, kw_only=True, eq=False)
class DrawnSource(FileSource):
    drawings: list[bytes]  # compressed, since every rank gets them all
    paint: Paint
    origin: str

    def read(self, positions: Sequence[int]) -> list[Record]:
        return list(map(self._drawn, positions))

    def _drawn(self, position: int) -> Record:
        path = self.images.path(position)
        name = f"the annotation of {self.images[position][0]} in {self.origin}"
        size, shapes = json.loads(zlib.decompress(self.drawings[position]))
        try:
            check_pixel_count(size[0], size[1], name)
            mask = np.zeros(size, np.min_scalar_type(max([255, *(n for n, _ in shapes)])))
            self.paint(shapes, mask)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            return Record.damaged(
                Identity(path), f"Cannot draw {name}: {error}. Correct or remove it."
            )
        return Record(image=path, identity=Identity(path), label=mask, label_name=name)


def open_drawings(
    drawings: Mapping[str, Drawing],
    classes: Sequence[str],
    finder: PictureFinder,
    request: Request,
    fixed: Mapping[str, int],
    **fields: Any,
) -> DrawnSource:
    """`classes` come after the background. Names in `fixed` have that value, and are no class."""
    order = request.class_names or (BACKGROUND, *(n for n in classes if not is_background(n)))
    values = {name: 0 for name in classes if is_background(name)}
    values |= {name: number for number, name in enumerate(order)} | dict(fixed)
    names = sorted(filter(request.where.takes_file, drawings))
    packed, digest = [], hashlib.sha256()
    for name in names:
        size, shapes = drawings[name]
        if unknown := [label for label, _ in shapes if label not in values]:
            raise InputError(
                f"{fields['origin']} has the class '{unknown[0]}', which the training data lacks, "
                "or task.class_names does. Rename or remove it. "
                + suggest(unknown[0], order[:1000])
            )
        content = json.dumps([size, [(values[label], shape) for label, shape in shapes]]).encode()
        digest.update(content)
        packed.append(zlib.compress(content, 1))
    if order[0] in classes and not is_background(order[0]):
        raise InputError(
            f"Class 0 is all that no shape covers, so it cannot be '{order[0]}'. Start "
            "task.class_names with background."
        )
    source = DrawnSource.of(
        finder.files(names), labels=None, mask_names=tuple(order), drawings=packed, **fields
    )
    digest.update(source.listing_digest.encode())
    return replace(source, listing_digest=digest.hexdigest())
