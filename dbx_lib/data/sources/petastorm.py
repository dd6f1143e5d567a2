"""Petastorm's data sets and converters.

Its codecs write image files, `.npy` and `.npz`, which are all known by their content. So its
pickled schema is never loaded, and the data stays readable where Petastorm is not installed.
"""

import functools
import posixpath
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from dbx_lib import console, storage
from dbx_lib.config.schema import Location
from dbx_lib.data.sources import same_rows
from dbx_lib.data.sources.base import Request, Source, object_is_gone
from dbx_lib.data.sources.sharded import Shards, find_shards
from dbx_lib.data.sources.tables import ColumnSettings
from dbx_lib.data.spark_jobs import is_large
from dbx_lib.errors import InputError

_ORIGIN = {"type": "converter"}


@dataclass(frozen=True, kw_only=True)
class Petastorm(ColumnSettings):
    object_keys: ClassVar[tuple[str, ...]] = ("converter",)

    type: Literal["petastorm"] = "petastorm"  # data that Petastorm wrote
    url: Location | None = None  # the folder that `materialize_dataset` filled
    converter: object = None  # or else, in Python, the result of `make_spark_converter`

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        return cls(converter=value) if hasattr(value, "file_urls") else None

    def check(self) -> None:
        super().check()
        if (self.url is None) == (self.converter is None):
            raise InputError("Give the data set's 'url', or in Python a 'converter', but not both.")
        if self.objects() and not hasattr(self.converter, "file_urls"):
            raise InputError("'converter' takes the result of Petastorm's make_spark_converter.")

    def open(self, request: Request) -> Source:
        if self.url is not None:
            return self.open_shards(find_shards(self.url), request)
        workspace = request.workspace
        if folder := workspace.find_snapshot(request.snapshot, _ORIGIN):
            if self.objects():
                _check_same_rows(_list_cache(self.converter), folder, request)
            console.say(f"Using the run's copy of the converter's data, in {folder}.")
        elif not self.objects():
            raise object_is_gone("converter")
        else:
            shards = _list_cache(self.converter)
            if not workspace.is_driver:
                return self.open_shards(shards, request)
            # Petastorm deletes its cache when Python exits, and a run must outlive that.
            folder = workspace.take_snapshot(_ORIGIN, functools.partial(_copy, shards, request))
        source = self.open_shards(find_shards(folder), request)
        return replace(source, snapshot=posixpath.basename(folder))


def _list_cache(converter: Any) -> Shards:
    urls = sorted(converter.file_urls)
    folder = posixpath.dirname(urls[0]) if urls else converter.cache_dir_url
    return Shards(folder=folder, files=[storage.stat(url) for url in urls])


def _check_same_rows(given: Shards, folder: str, request: Request) -> None:
    columns = same_rows.columns_of(kept := find_shards(folder))
    if given.files and {*columns} <= {*same_rows.columns_of(given)}:
        parallelizer = request.workspace.parallelizer
        if len({same_rows.sum_of_shards(own, columns, parallelizer) for own in (given, kept)}) == 1:
            return
    raise same_rows.other_rows("converter", folder)


def _copy(shards: Shards, request: Request, folder: str) -> list[str]:
    count = len(shards.files)
    large = is_large(count=count, size=sum(file.size for file in shards.files))
    copy, work = functools.partial(_copy_one, shards, folder), f"Copying {count} file(s)"
    return list(request.workspace.parallelizer.map(copy, range(count), work, large=large))


def _copy_one(shards: Shards, folder: str, number: int) -> str:
    name = f"part-{number:05d}.parquet"
    storage.remove(path := storage.join(folder, name))  # a task may be tried again
    storage.write_file(path, storage.open_reader(shards.path(number), shards.files[number].size))
    return name
