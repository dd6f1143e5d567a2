"""Classification data as a folder per class."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from dbx_lib.config.schema import Location
from dbx_lib.data.sources.base import Request, Source, SourceSettings
from dbx_lib.data.sources.files import FileList, FileSource, list_pictures
from dbx_lib.data.sources.lists import listed_files
from dbx_lib.data.stated import Where
from dbx_lib.errors import InputError
from dbx_lib.targets.classes import ClassCollector, OneClass


@dataclass(frozen=True, kw_only=True)
class ImageFolder(SourceSettings):
    label_kinds: ClassVar[tuple[str, ...]] = ("class",)

    type: Literal["image_folder"] = "image_folder"  # a folder of pictures for each class
    path: Location  # the folder that holds the classes' folders
    list: Location | None = None  # a text file that names the pictures to use, one on each line

    def chosen(self, files: FileList) -> tuple[FileList, tuple[str, ...]]:
        """Those that `list` and `where` leave, and a message for each missing picture."""
        if not (self.list or self.where):
            return files, ()
        every = {name for name, _ in files}
        names, missing = listed_files(self.list, every, self.path) if self.list else (every, [])
        where = Where(self.where)
        kept = {name for name in names if where.takes_file(name, skipped=1)}
        return files.only(kept), tuple(missing)

    def open(self, request: Request) -> Source:
        files, missing = self.chosen(
            list_pictures(self.path, "path", request.workspace.parallelizer)
        )
        folders, loose = ClassCollector(self.path), []
        for name, _ in files:
            folder, slash, _ = name.partition("/")
            folders.add_name(folder)
            if not slash:
                loose.append(name)
        if loose:
            raise InputError(
                f"{self.path}/{loose[0]} is in no class folder ({len(loose)} such files). "
                "Keep each picture in a folder named after its class."
            )
        labels = OneClass.join([folders.result()], request.class_names, self.path)
        return FileSource.of(files, labels=labels, left_out=missing)
