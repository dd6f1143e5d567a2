"""An audit's folder. A later audit replaces only what an earlier one wrote and nobody edited."""

import contextlib
import hashlib
import json
from collections.abc import Mapping

from dbx_lib import storage
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment
from dbx_lib.reports.audit_report import FILES

_RECORD, _FORMAT_VERSION, _LARGEST = "audit.json", 1, 2**30


def check_replaceable(folder: str, experiment: Experiment) -> None:
    storage.refuse_file(folder, "The output")
    if experiment.leave_out in [storage.join(folder, name) for name in FILES]:
        raise InputError(
            f"The audit would replace {experiment.leave_out}, which is the experiment's leave_out. "
            "Give another output."
        )
    present, digests = set(storage.list_names(folder)), {}
    if _RECORD in present:
        with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError, OSError):
            digests = dict(json.loads(_read(folder, _RECORD))["dbx_lib_audit"]["sha256"])
            present.remove(_RECORD)
    for name in sorted(present & {*FILES, _RECORD}):
        if name not in digests or _digest(_read(folder, name)) != digests[name]:
            raise InputError(
                f"{folder} has a {name} that no audit wrote, or that was edited. Move it, or give "
                "another output."
            )


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    """The record goes first, so that a write that is cut off does not block the next."""
    digests = {name: _digest(content) for name, content in files.items()}
    record = {"dbx_lib_audit": {"format_version": _FORMAT_VERSION, "sha256": digests}}
    with storage.writing_to(folder):
        for name in FILES:
            storage.remove(storage.join(folder, name))
    storage.replace_files(folder, {_RECORD: json.dumps(record, indent=2).encode(), **files})


def _read(folder: str, name: str) -> bytes:
    return storage.read_bytes(storage.join(folder, name), limit=_LARGEST)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
