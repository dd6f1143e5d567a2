"""Lets a report replace an earlier one, but not a user's file that has the same name."""

import contextlib
import json
from collections.abc import Sequence

from dbx_lib import storage
from dbx_lib.errors import InputError

_LARGEST_REPORT = 2**24


def check_replaceable(folder: str, names: Sequence[str], key: str, summary: str = "") -> None:
    """`summary`, by default the first of `names`, is JSON and has `key` if we wrote them."""
    if not (present := sorted(set(names) & set(storage.list_names(folder)))):
        return
    with contextlib.suppress(OSError, ValueError, OverflowError):
        found = json.loads(
            storage.read_bytes(storage.join(folder, summary or names[0]), limit=_LARGEST_REPORT)
        )
        if isinstance(found, dict) and key in found:
            return
    raise InputError(
        f"{folder} has a {present[0]} that is no earlier report's. Move it, or give another output."
    )
