"""Which columns of a table or a Parquet file hold an example's parts."""

import posixpath
import re
import urllib.parse
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dbx_lib.data.formats import clutter
from dbx_lib.data.sources import fields
from dbx_lib.data.sources.identity import Identity

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_CLUTTER_NAMES = "|".join(map(re.escape, (*clutter.CLUTTER_NAMES, *clutter.SIDECAR_NAMES)))
_CLUTTER_SUFFIXES = "|".join(map(re.escape, clutter.SIDECAR_SUFFIXES))
# Spark's `binaryFile` loads whatever lies among the pictures.
CLUTTER_PATH = f"(?i)(/({_CLUTTER_NAMES})|{_CLUTTER_SUFFIXES})$"


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Which columns of one file or table hold what."""

    image: str
    label: str
    labels_are_folders: bool  # `label` holds each picture's path, as in Spark's `binaryFile`
    identity: Identity
    sides: fields.Sides | None

    @property
    def are_binary_files(self) -> bool:
        return (self.image, self.identity.name) == ("content", "path")

    def all(self) -> list[str]:
        """Their bytes decide the order of training, so stored runs need this list to stay."""
        named = (self.image, self.label, self.identity.name, *(self.sides or ()))
        return list(dict.fromkeys(name for name in named if name and isinstance(name, str)))

    def with_ids(self) -> list[str]:
        return list(dict.fromkeys([*self.all(), *self.identity.further_fields()]))

    def label_in(self, row: dict[str, Any]) -> Any:
        cell = row.get(self.label)
        if self.labels_are_folders and isinstance(cell, str):
            return posixpath.basename(posixpath.dirname(cell))
        return cell


@dataclass(frozen=True)
class ColumnChoice:
    image_column: str
    label_column: str
    shape: fields.Sides | None

    def find(self, present: Collection[str], where: str) -> Columns:
        image, label = self.image_column, self.label_column
        if image == "image" and image not in present and "content" in present:
            image = "content"
        fields.require(image, "image_column", present, where)
        by_folder = (image, label) == ("content", "label") and label not in present
        if by_folder := by_folder and "path" in present:
            label = "path"
        fields.require(label, "label_column", present, where)
        return Columns(
            image=image,
            label=label,
            labels_are_folders=by_folder,
            identity=Identity.find(present, [image] if by_folder else [image, label]),
            sides=fields.find_sides(self.shape, present, where),
        )


def partitions_of(path: str) -> dict[str, str | None]:
    """The columns that Spark moves into folder names, such as `label=cat`."""
    pairs = (part.partition("=") for part in path.split("/")[:-1] if "=" in part)
    return {
        urllib.parse.unquote(name): None if text == NULL_PARTITION else urllib.parse.unquote(text)
        for name, _, text in pairs
    }


def is_whole_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}(\.0)?", text))
