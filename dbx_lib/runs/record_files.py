"""The small JSON files of a run folder. Each has a format version and a checksum of its own."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self, get_args, get_origin, get_type_hints

from dbx_lib import storage
from dbx_lib.errors import refuse_newer_format

FORMAT_VERSION = 2


class DamagedError(Exception):
    """A file is cut short or altered."""


def _checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True, kw_only=True)
class StoredRecord:
    """Its fields' names are the file's keys, so none may be renamed. A new one needs a default."""

    def write(self, path: str) -> None:
        # Through JSON first, so that the checksum is of what a reader will see.
        plain = json.loads(
            json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})
        )
        storage.write_bytes(path, json.dumps({**plain, "sha256": _checksum(plain)}).encode())

    @classmethod
    def read(cls, path: str) -> Self:
        """Raise `FileNotFoundError` or `DamagedError` unless the file is whole."""
        name = path.rsplit("/", 1)[-1]
        try:
            plain = json.loads(storage.read_bytes(path))
            version = int(plain["format_version"])
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            raise DamagedError(f"{name} cannot be read") from None
        refuse_newer_format(path, version, FORMAT_VERSION)
        if plain.pop("sha256", None) != _checksum(plain):
            raise DamagedError(f"{name} does not match its checksum")
        return _from_plain(plain, cls)

    @classmethod
    def read_if_whole(cls, path: str) -> Self | None:
        try:
            return cls.read(path)
        except (FileNotFoundError, NotADirectoryError, DamagedError):
            return None


def _from_plain(value: Any, hint: Any) -> Any:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is list:
        return [_from_plain(item, inner[0]) for item in value]
    if origin is dict:
        return {key: _from_plain(item, inner[1]) for key, item in value.items()}
    # Of a union, the record is meant if the value is a mapping.
    record = next(filter(dataclasses.is_dataclass, (hint, *inner)), None)
    if not (isinstance(record, type) and isinstance(value, dict)):
        return value
    hints = get_type_hints(record)
    return record(**{key: _from_plain(value[key], hints[key]) for key in hints if key in value})
