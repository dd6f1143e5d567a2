"""Sheets that `init` writes itself, for layouts that no source can read as they are."""

import contextlib
import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dbx_lib import storage
from dbx_lib.errors import InputError
from dbx_lib.tools.init.findings import Keys, LayoutFindings, Sources


@dataclass(frozen=True)
class Listing:
    """Stands for a source's `path` until it is saved."""

    rows: Sequence[Sequence[str]]
    titles: Sequence[str] = ("image", "label")


def listed(root: str, rows: Sequence[Sequence[str]]) -> Keys:
    return {"type": "csv", "path": Listing(rows), "root": root}


@contextlib.contextmanager
def saved_listings(sources: Sources, prefix: str, findings: LayoutFindings) -> Iterator[None]:
    """Gives each listing a file, whose path starts with `prefix`. A failure removes them again."""
    with contextlib.ExitStack() as undo:
        for key, source in sources.items():
            if not isinstance(listing := source.get("path"), Listing):
                continue
            if storage.exists(path := f"{prefix}_{key.removesuffix('_data')}.csv"):
                raise InputError(
                    f"{path} exists, and init overwrites nothing. Give another output."
                )
            csv.writer(text := io.StringIO()).writerows([listing.titles, *listing.rows])
            with storage.writing_to(path):
                storage.write_bytes(path, text.getvalue().encode(errors="replace"))
            undo.callback(storage.remove, path)
            source["path"] = path
            findings.assume(f"{key} is the list that init wrote to {path}. Keep that file.")
        yield
        undo.pop_all()
