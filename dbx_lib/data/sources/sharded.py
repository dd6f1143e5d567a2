"""What the sources that read large files have in common."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from dbx_lib import storage
from dbx_lib.data.formats.delta_log import Version
from dbx_lib.data.scratch.staging import Stage
from dbx_lib.data.sources.base import Source, Subset
from dbx_lib.data.sources.shard_listing import Shards
from dbx_lib.errors import InputError


def vacuumed(path: str, version: Version) -> InputError:
    return InputError(
        f"Version {version.number} of the Delta table can no longer be read, because VACUUM or "
        f"someone else has removed {path}. Put the files back, or train on the table as it is now "
        "in a new run folder. The table's delta.deletedFileRetentionDuration says how long VACUUM "
        "spares a version."
    )


@contextlib.contextmanager
def reading(path: str, delta: Version | None = None) -> Iterator[None]:
    """Around each read of a large file. One that was replaced must not pass for damaged."""
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        if delta and isinstance(error, FileNotFoundError):
            raise vacuumed(path, delta) from None
        raise InputError(
            f"Cannot read {path}: {error.strerror or 'it is missing or forbidden'}. The data must "
            "be where every worker can read it, such as a Volume, and stay there during the run."
        ) from None
    except Exception:
        storage.check_unchanged(path)
        raise
    storage.check_unchanged(path, once_for=path)


@dataclass(frozen=True, kw_only=True, eq=False)
class ShardedSource(Source):
    shards: Shards
    shard_starts: np.ndarray  # the first position of each, and then the length
    stage: Stage = field(default_factory=Stage)

    def locate(self, position: int) -> tuple[int, str, int]:
        """The number, path and first position of the shard that holds `position`."""
        shard = int(np.searchsorted(self.shard_starts, position, side="right")) - 1
        return shard, self.shards.path(shard), int(self.shard_starts[shard])

    def ids(self) -> Iterator[str]:
        """Each example's id, or an empty text where it has none."""
        raise TypeError(f"{type(self).__name__} does not define ids().")

    def release(self) -> None:
        self.stage.clear()


def find_ids(source: Source) -> list[str]:
    """The id of each whole picture, or an empty text where the data states none."""
    if isinstance(source, Subset):
        return [*map(find_ids(source.whole).__getitem__, source.positions)]
    return [*source.ids()] if isinstance(source, ShardedSource) else [""] * len(source)


def find_gaps(source: Source) -> tuple[str, ...]:
    """What could not be indexed, and each empty Parquet file, which is cut short at its start."""
    whole = source
    while (inner := getattr(whole, "whole", None)) is not None:
        whole = inner
    if not isinstance(whole, ShardedSource):
        return source.left_out
    paths = (whole.shards.path(n) for n, file in enumerate(whole.shards.files) if not file.size)
    empty = (path for path in paths if path.lower().endswith(".parquet") and storage.exists(path))
    return (*source.left_out, *(f"{path} is empty. Copy it again, or remove it." for path in empty))
