"""A search's folder. It holds write-once records, since Optuna's own stores need to append."""

from dataclasses import dataclass, field
from typing import Any, Literal

from dbx_lib import storage
from dbx_lib.config.schema import flatten, to_plain
from dbx_lib.errors import InputError
from dbx_lib.experiment.changes import list_differences
from dbx_lib.experiment.definition import Experiment, load_experiment, to_record
from dbx_lib.runs.records import MlflowLink, RunDescription, StoredRecord
from dbx_lib.tools.tune.space import Point, Space

# These may change while a search goes on.
_FREE_KEYS = ("name", "test_data", "checkpoint", "reports", "mlflow")

TrialStatus = Literal["running", "finished", "pruned", "failed"]


@dataclass(frozen=True, kw_only=True)
class Trial:
    number: int
    point: Point
    status: TrialStatus = "running"
    scores: list[tuple[int, float]] = field(default_factory=list)  # by epoch, the best so far
    error: str | None = None
    mlflow_run_id: str | None = None
    listings: dict[str, str] = field(default_factory=dict)  # by split, what recognises its data

    @property
    def score(self) -> float | None:
        """Higher is better."""
        return self.scores[-1][1] if self.scores else None


@dataclass(frozen=True, kw_only=True)
class _SearchRecord(StoredRecord):
    experiment: dict[str, Any]
    space: Space
    edition: int = 1  # of all its trials


@dataclass(frozen=True, kw_only=True)
class _LinkRecord(StoredRecord):
    link: MlflowLink


@dataclass(frozen=True, kw_only=True)
class _TrialRecord(StoredRecord):
    trial: Trial


def _compared(search: _SearchRecord) -> dict[str, Any]:
    """More than a resume compares: trials must be ranked on equal terms, and on the same data."""
    plain = to_record(load_experiment(search.experiment, edition=search.edition))
    plain["loader"] = {"fast_decoding": plain["loader"]["fast_decoding"]}
    fixed = {key: value for key, value in plain.items() if key not in _FREE_KEYS}
    return flatten(fixed) | {"search": to_plain(search.space)}


def stored_search(path: str) -> RunDescription | None:
    """What the search in this folder began with."""
    stored = _SearchRecord.read_if_whole(storage.join(path, "search.json"))
    return RunDescription(experiment=stored.experiment, edition=stored.edition) if stored else None


class SearchFolder:
    """Reads the trials so far, and refuses a folder that holds anything but this search."""

    def __init__(self, path: str, experiment: Experiment, space: Space) -> None:
        self.path = path
        self._search = _SearchRecord(
            experiment=to_record(experiment), space=space, edition=experiment.edition
        )
        linked = _LinkRecord.read_if_whole(self._file("mlflow.json"))
        self.link = linked.link if linked else None
        self.trials: list[Trial] = []
        stored = _SearchRecord.read_if_whole(self._file("search.json"))
        self._is_begun = stored is not None
        if stored is None:
            if foreign := set(storage.list_names(path)) & {"attempts", "trials", "best.yaml"}:
                raise InputError(
                    f"{path} has {min(foreign)}, but is no search's folder. Give a new one."
                )
            return
        if changes := list_differences(_compared(stored), _compared(self._search)):
            lines = "".join(f"\n  {line}" for line in changes)
            raise InputError(
                f"{path} holds another search:{lines}\nUndo the change, or use a new folder."
            )
        while record := self._read_trial(len(self.trials)):
            self.trials.append(record.trial)

    def _file(self, *names: str) -> str:
        return storage.join(self.path, *names)

    def _read_trial(self, number: int) -> _TrialRecord | None:
        read, stem = _TrialRecord.read_if_whole, self.run_dir(number)
        return read(f"{stem}-ended.json") or read(f"{stem}-begun.json")

    def _write(self, path: str, record: StoredRecord) -> None:
        with storage.writing_to(self.path):
            storage.remove(path)  # whatever a kill has left of it
            record.write(path)

    def begin(self, link: MlflowLink) -> None:
        if not self._is_begun:
            self._write(self._file("search.json"), self._search)
        if link != self.link:  # also where the MLflow run has been deleted
            self._write(self._file("mlflow.json"), _LinkRecord(link=link))

    def run_dir(self, number: int) -> str:
        return self._file("trials", f"{number:04d}")

    def note(self, trial: Trial) -> None:
        stage = "begun" if trial.status == "running" else "ended"
        self._write(f"{self.run_dir(trial.number)}-{stage}.json", _TrialRecord(trial=trial))
        self.trials[trial.number : trial.number + 1] = [trial]

    def forget_failures(self) -> None:
        """So that they are tried again once their cause is mended."""
        for trial in self.trials:
            if trial.status == "failed":
                storage.remove(f"{self.run_dir(trial.number)}-ended.json")
