"""Classification data as a folder per class."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from dbx_lib.config.schema import Location
from dbx_lib.data.sources.base import Request, Source, SourceSettings
from dbx_lib.data.sources.files import FileSource, list_pictures
from dbx_lib.errors import InputError
from dbx_lib.targets.classes import OneClass


@dataclass(frozen=True, kw_only=True)
class ImageFolder(SourceSettings):
    label_kind: ClassVar[str] = "class"

    type: Literal["image_folder"] = "image_folder"  # a folder of pictures for each class
    path: Location  # the folder that holds the classes' folders

    def open(self, request: Request) -> Source:
        files = list_pictures(self.path, "path", request.workspace.parallelizer)
        folders, loose = OneClass.collector(self.path), []
        for name, _ in files:
            folder, slash, _ = name.partition("/")
            folders.add(folder)
            if not slash:
                loose.append(name)
        if loose:
            raise InputError(
                f"{self.path}/{loose[0]} is in no class folder ({len(loose)} such files). "
                "Keep each picture in a folder named after its class."
            )
        labels = OneClass.join([folders.result()], request.class_names, self.path)
        return FileSource.of(files, labels=labels)
