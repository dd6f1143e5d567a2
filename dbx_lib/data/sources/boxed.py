"""What the formats that keep boxes beside their pictures' files have in common."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dbx_lib.data.sources.base import Request, SourceSettings
from dbx_lib.data.sources.files import FileSource, PictureFinder
from dbx_lib.errors import InputError
from dbx_lib.targets.base import UNLABELLED
from dbx_lib.targets.box_index import Box, BoxFormat, BoxIndexer
from dbx_lib.targets.boxes import Boxes
from dbx_lib.targets.classes import doubt_names


@dataclass(frozen=True, kw_only=True)
class BoxSettings(SourceSettings):
    """Of the formats that may write a box as a list of four numbers."""

    box_format: BoxFormat | None = None  # how a box's four numbers are meant; by default as in COCO


def open_boxes(
    boxes: Mapping[str, Sequence[Box]],
    finder: PictureFinder,
    request: Request,
    *,
    origin: str,
    classes: Sequence[str] | None = None,
    is_listed: bool = False,
    **fields: Any,
) -> FileSource:
    """`boxes` are by the picture's name. `classes` are all that the format lists, in its order."""
    names = sorted(filter(request.where.takes_file, boxes))
    if not request.wants_labels:
        return FileSource.of(finder.files(names), labels=UNLABELLED.index(len(names)), **fields)
    indexer = BoxIndexer(origin, is_listed=is_listed)
    for name in names:
        try:
            indexer.add_boxes(boxes[name])
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The labels of {name} in {origin} cannot be read: {error}. Correct or remove them."
            ) from None
    labels = Boxes.join([indexer.result()], request.class_names or classes, origin)
    source = FileSource.of(finder.files(names), labels=labels, **fields)
    labels.add_to(digest := hashlib.sha256(source.listing_digest.encode()))
    notes = source.notes + doubt_names(labels.names or ())
    return replace(source, listing_digest=digest.hexdigest(), notes=notes)
