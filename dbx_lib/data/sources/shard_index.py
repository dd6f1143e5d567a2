"""Scans each shard once, and keeps the result until a shard changes."""

import functools
import hashlib
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dbx_lib import storage
from dbx_lib.data.formats.names import find_split, is_sidecar
from dbx_lib.data.sources.base import Request
from dbx_lib.data.sources.sharded import Shards
from dbx_lib.data.spark_jobs import is_large
from dbx_lib.data.stated import may_state_splits
from dbx_lib.errors import InputError
from dbx_lib.redaction import redact
from dbx_lib.targets.box_index import BoxLabels
from dbx_lib.targets.index import Labels

# In each index's name, so that one of another version is built again and never misread.
FORMAT_VERSION = 3


def _nothing() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class ShardIndex:
    counts: np.ndarray = field(default_factory=_nothing)  # bytes by record, or rows by row group
    labels: Labels | None = None  # None for masks
    problem: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # the format's own, as JSON holds them

    @classmethod
    def of_stranger(cls, path: str, problem: str) -> "ShardIndex":
        """For a file that is not of the format at all."""
        name = path.lower()
        is_harmless = name.endswith((".idx", ".index", ".pbtxt")) or is_sidecar(
            name.removesuffix(".gz")
        )
        return cls(problem=None if is_harmless else f"{path} {problem}. Move or remove it.")


Scan = Callable[[str, int], ShardIndex]


def _scan_one(scan: Scan, folder: str, file: storage.FileInfo) -> ShardIndex:
    path = storage.join(folder, file.name)
    if not file.size:  # as a task that had no rows leaves it
        is_there = bool(file.stamp) or storage.exists(path)
        return ShardIndex(problem=None if is_there else f"{path} links to nothing. Remove it.")
    return scan(path, file.size)


def index_shards(shards: Shards, scan: Scan, request: Request) -> list[ShardIndex]:
    """`scan` is picklable, and its `repr` has all that its results depend on."""
    workspace, files = request.workspace, shards.files
    key = json.dumps([FORMAT_VERSION, repr(scan), shards.folder, files]).encode()
    name = f"index-{hashlib.sha256(key).hexdigest()[:24]}.npz"
    for content in workspace.find_index(name):
        if (indexes := _from_bytes(content)) is not None:
            break
    else:
        work = f"Indexing {len(files)} file(s)"
        large = is_large(count=len(files), size=sum(file.size for file in files))
        scan_one = functools.partial(_scan_one, scan, shards.folder)
        indexes = list(workspace.parallelizer.map(scan_one, files, work, large=large))
        content = _to_bytes(indexes)
    workspace.keep_index(name, content)
    return indexes


def _to_bytes(indexes: Sequence[ShardIndex]) -> bytes:
    arrays: list[np.ndarray] = []

    def plain(value: Any) -> Any:
        """For what JSON cannot hold. All arrays are stored as one, in the order of their turns."""
        if not isinstance(value, np.ndarray):
            return vars(value)
        arrays.append(value)
        return {"array_length": len(value)}

    safe = [replace(index, problem=index.problem and redact(index.problem)) for index in indexes]
    entries = np.frombuffer(json.dumps(safe, default=plain).encode(), np.uint8)
    values = np.concatenate([_nothing(), *arrays])
    np.savez_compressed(buffer := io.BytesIO(), entries=entries, values=values)
    return buffer.getvalue()


def _from_bytes(content: bytes) -> list[ShardIndex] | None:
    rest = _nothing()

    def restored(entry: dict[str, Any]) -> Any:
        nonlocal rest
        if "array_length" in entry:
            array, rest = np.split(rest, [entry["array_length"]])
            return array
        if "values" in entry:
            kind = BoxLabels if "places" in entry else Labels
            return replace(kind(**entry), names=entry["names"] and tuple(entry["names"]))
        return ShardIndex(**entry) if "counts" in entry else entry

    try:
        with np.load(io.BytesIO(content)) as stored:
            rest = stored["values"]
            return json.loads(stored["entries"].tobytes(), object_hook=restored)
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def _refuse_mixed_splits(shards: Shards, filled: list[int]) -> None:
    found = filter(None, (find_split(shards.files[number].name) for number in filled))
    patterns = {split: f"{start}*" for split, start in found}
    if len(patterns) > 1:
        example = patterns.get("train") or min(patterns.values())
        raise InputError(
            f"{shards.folder} has files of the splits {' and '.join(sorted(patterns))}, which must "
            f"not mix. Give each a source, such as path: {shards.folder}/{example}. To read them "
            f"as one, write path: {shards.folder}/*."
        )


def _packed_groups(shards: Shards, counts: Sequence[int]) -> dict[str, Any]:
    """An example of a file that was added since the packing is a group of its own."""
    if not (shards.manifest and (stored := shards.manifest.get("groups"))):
        return {}
    names = shards.manifest.get("group_names", [])
    highest = max(max(numbers, default=0) for numbers in stored.values())
    unused = itertools.count(max(highest + 1, len(names)))
    parts = zip(shards.files, counts, strict=True)
    groups = (itertools.islice(stored.get(file.name, unused), count) for file, count in parts)
    numbers = np.fromiter(itertools.chain.from_iterable(groups), np.int64)
    unnamed = map(str, range(len(names), next(unused)))
    return {"groups": numbers, "group_names": (*names, *unnamed)}


def describe(
    shards: Shards,
    indexes: Sequence[ShardIndex],
    counts: Sequence[int],
    request: Request,
    stored_names: Sequence[str] | None = None,
) -> dict[str, Any]:
    """The fields of `Source` that all sharded formats fill alike. `counts` are of examples."""
    filled = [number for number, index in enumerate(indexes) if index.counts.sum()]
    parts = [part for number in filled if (part := indexes[number].labels)]
    if 0 < len(parts) < len(filled):
        raise InputError(
            f"{shards.folder} has files with masks and others with classes. Part them."
        )
    if len(lengths := sorted({indexes[n].facts["list_length"] for n in filled} - {0})) > 1:
        raise InputError(
            f"{shards.folder} has lists of {lengths[0]} and of {lengths[1]} numbers for labels, so "
            "they are not one class each. Use task: multilabel."
        )
    is_chosen = shards.is_chosen or any(map(may_state_splits, request.where.given))
    if request.wants_labels and not (is_chosen or request.workspace.has_trained):
        _refuse_mixed_splits(shards, filled)
    digest = hashlib.sha256()
    for number in filled:
        digest.update(json.dumps(shards.files[number][:2]).encode())
    labels = None
    if parts or not (filled or request.target.per_pixel):
        order = request.class_names
        if stored_names := stored_names or (shards.manifest or {}).get("class_names"):
            parts = [replace(part, names=tuple(stored_names)) for part in parts]
            order = order or tuple(stored_names)
        labels = request.target.join(parts, order, shards.folder)
        labels.add_to(digest)
    stating = [indexes[number].facts["stating"] for number in filled] or [[]]
    return {
        "columns": tuple(title for title in stating[0] if all(title in own for own in stating)),
        "listing_digest": digest.hexdigest(),
        "labels": labels,
        "mask_names": None
        if labels
        else tuple((shards.manifest or {}).get("class_names") or ()) or None,
        **_packed_groups(shards, counts),
        "packed_range": (shards.manifest or {}).get("pixel_range"),
        "places": tuple(shards.path(number) for number in filled[:1]),
        "left_out": tuple(index.problem for index in indexes if index.problem),
    }
