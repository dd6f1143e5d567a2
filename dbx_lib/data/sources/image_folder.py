"""Classification data as a folder per class."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from dbx_lib.config.schema import Location, suggest
from dbx_lib.data.sources.base import Source, SourceSettings
from dbx_lib.data.sources.files import FileList, FileSource, list_pictures
from dbx_lib.errors import InputError


def sort_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Alphabetical, or numeric where every name is a number, so that 10 follows 9."""
    ordered = sorted(set(names))
    if all(name.removeprefix("-").isdecimal() for name in ordered):
        ordered.sort(key=int)
    return tuple(ordered)


@dataclass(frozen=True, kw_only=True)
class ImageFolder(SourceSettings):
    has_masks: ClassVar[bool] = False

    type: Literal["image_folder"] = "image_folder"
    path: Location

    def open(self, class_names: tuple[str, ...] | None = None) -> Source:
        sizes = list_pictures(self.path, "path")
        if loose := [name for name in sizes if "/" not in name]:
            raise InputError(
                f"{self.path}/{loose[0]} is in no class folder ({len(loose)} such files). "
                "Keep each picture in a folder named after its class."
            )
        # macOS saves accents decomposed, so two splits may spell one class differently.
        folders = [unicodedata.normalize("NFC", name.split("/")[0]) for name in sizes]
        class_names = class_names or sort_classes(folders)
        index = {name: number for number, name in enumerate(class_names)}
        if unknown := sorted(set(folders) - set(index)):
            raise InputError(
                f"{self.path} has the class '{unknown[0]}', which the training data lacks. "
                f"Rename or remove the folder. {suggest(unknown[0], class_names[:1000])}"
            )
        labels = np.array([index[folder] for folder in folders], np.int32)
        return FileSource(
            FileList(folder=self.path, sizes=sizes, names=list(sizes)), labels, class_names
        )
