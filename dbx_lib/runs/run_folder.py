"""A run's folder and its attempts. Each launch is an attempt, and writes under its own name."""

import re
import secrets
from dataclasses import dataclass

import yaml

from dbx_lib import storage
from dbx_lib.errors import InputError, SupersededError
from dbx_lib.runs.records import AttemptRecord, RunDescription

ATTEMPT_PATTERN = r"(\d{4,})-([0-9a-f]{6})"
_HEADER = "# The resolved experiment. dbx-lib rewrites this file whenever the run goes on.\n"


def _attempt_order(name: str) -> tuple[int, str]:
    number, _, tag = name.partition("-")
    return int(number), tag


def experiment_text(record: dict[str, object]) -> str:
    return _HEADER + yaml.safe_dump(record, sort_keys=False, allow_unicode=True)


@dataclass(frozen=True)
class Attempt:
    run_dir: str
    name: str

    def path(self, *names: str) -> str:
        return storage.join(self.run_dir, "attempts", self.name, *names)

    def description(self) -> RunDescription | None:
        record = AttemptRecord.read_if_whole(self.path("attempt.json"))
        return record.description if record else None

    def records(self, prefix: str) -> list[str]:
        return [self.path(n) for n in storage.list_names(self.path()) if n.startswith(prefix)]

    def write(self, name: str, content: bytes) -> None:
        with storage.writing_to(f"the run folder {self.run_dir}"):
            storage.write_bytes(self.path(name), content)

    def is_superseded(self) -> bool:
        others = list_attempts(self.run_dir)
        return bool(others) and _attempt_order(others[-1].name) > _attempt_order(self.name)

    def check_current(self) -> None:
        if self.is_superseded():
            raise SupersededError(
                f"A newer attempt has started on {self.run_dir}, so this one has stopped. "
                "Give runs that should go on side by side a folder each."
            )


def list_attempts(run_dir: str) -> list[Attempt]:
    """Oldest first."""
    names = storage.list_names(storage.join(run_dir, "attempts"))
    ours = [name for name in names if re.fullmatch(ATTEMPT_PATTERN, name)]
    return [Attempt(run_dir, name) for name in sorted(ours, key=_attempt_order)]


def latest_description(run_dir: str, description: RunDescription) -> RunDescription:
    """Of the same run's last attempt, which knows where the data has moved to."""
    for attempt in reversed(list_attempts(run_dir)):
        if (later := attempt.description()) and later.history == description.history:
            return later
    return description


def data_folder(run_dir: str) -> str:
    return storage.join(run_dir, "data")


def check_usable(run_dir: str) -> None:
    storage.refuse_file(run_dir, "The run folder")
    path = storage.join(run_dir, "experiment.yaml")
    if storage.exists(path) and not _HEADER.encode().startswith(
        storage.read_bytes(path)[: len(_HEADER)]
    ):
        raise InputError(
            f"{path} is a file of your own, and the run would overwrite it with the resolved "
            "experiment. Move or rename it, or use another run folder."
        )


def _is_as_written(content: bytes, run_dir: str) -> bool:
    """Whether an attempt wrote this experiment.yaml, or began to, and nobody has edited it."""
    described = filter(None, (attempt.description() for attempt in list_attempts(run_dir)[::-1]))
    texts = (experiment_text(description.experiment).encode() for description in described)
    # A record has a label_map's numbers as text, which YAML then quotes.
    return any(text.replace(b"'", b"").startswith(content.replace(b"'", b"")) for text in texts)


def begin_attempt(run_dir: str, description: RunDescription, *, after: str | None) -> Attempt:
    """Claim the folder. `after` is the newest attempt that has a checkpoint there, if any."""
    names = [attempt.name for attempt in list_attempts(run_dir)] + ([after] if after else [])
    number = max((_attempt_order(name)[0] for name in names), default=0) + 1
    attempt = Attempt(run_dir, f"{number:04d}-{secrets.token_hex(3)}")
    path = storage.join(run_dir, "experiment.yaml")
    text = experiment_text(description.experiment).encode()
    with storage.writing_to(f"the run folder {run_dir}"):
        AttemptRecord(description=description).write(attempt.path("attempt.json"))
        found = storage.read_bytes(path) if storage.exists(path) else b""
        if found != text and _is_as_written(found, run_dir):
            storage.remove(path)
            storage.write_bytes(path, text)
    return attempt
