"""Copies a run folder's metrics to its one MLflow run, from a thread of the driver.

The folder is the record, so a store that is down delays nothing and loses nothing, and a step
that is run again is logged once. Only the ranks' use of their machines is not in the folder.
"""

import contextlib
import shlex
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from dbx_lib import console
from dbx_lib.compat.mlflow import needs_upgrade
from dbx_lib.errors import InputError, first_line
from dbx_lib.redaction import redact, redact_setting
from dbx_lib.runs import mlflow_store
from dbx_lib.runs.mlflow_store import PARENT_TAG, as_name
from dbx_lib.runs.recorder import METRICS_PREFIX
from dbx_lib.runs.records import MetricRows, MlflowLink, RunDescription
from dbx_lib.runs.run_folder import Attempt, experiment_text, list_attempts
from dbx_lib.runs.settings import MlflowSettings
from dbx_lib.runs.side_run import RunHandle, files_to_send

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_HISTORY_TAG = "dbx_lib.history"
_LINK_PREFIX = "mlflow-"
_POLL_SECONDS = 3.0
_MOST_WAITING_READINGS = 20_000
_OPEN_SECONDS = 10.0
_CLOSE_SECONDS = {"FINISHED": 90.0, "KILLED": 15.0, "FAILED": 10.0, "unchanged": 15.0}


class Tracker:
    def __init__(
        self,
        settings: MlflowSettings,
        run_dir: str,
        description: RunDescription,
        parameters: Mapping[str, object],
        tags: Mapping[str, object],  # what may change on a resume, since a parameter cannot
    ) -> None:
        link = find_link(run_dir, description.history)
        self.run_id = link.run_id if link else None
        self.uri = mlflow_store.resolve_tracking_uri(settings.tracking_uri, link)
        self._shown_uri = redact_setting(self.uri)
        self._settings, self._run_dir, self._history = settings, run_dir, description.history
        self._name = description.experiment["name"]
        self._parameters, self._tags = parameters, dict(tags)
        self._belongs: dict[str, bool] = {}
        self._parent_id = tags.get(PARENT_TAG)
        # Now, because the active run belongs to the caller's thread.
        self._active_id = None if self._parent_id else mlflow_store.active_run_id()
        self._is_connected = False
        self._files = [("experiment.yaml", experiment_text(description.experiment).encode())]
        self._logged: dict[str, set[int]] = {}
        self._copied: set[str] = set()
        self._readings: deque[tuple[str, float, int]] = deque()  # name, value and milliseconds
        self._takes_readings = True
        self._status: str | None = "RUNNING"
        self._sent: dict[str, object] = {}
        self._sent_status: str | None = None
        self._error: Exception | None = None
        self._tried, self._wake, self._closing, self._done = (threading.Event() for _ in range(4))

    def start(self, status: str, *, strict: bool) -> None:
        """If `strict`, a store that refuses us is an error. One that is out of reach never is."""
        self._status = status
        threading.Thread(target=self._work, name="tracker", daemon=True).start()
        self._tried.wait(_OPEN_SECONDS)
        if (error := self._error) is None or mlflow_store.is_outage(error):
            return
        self._done.set()
        cause, fix = f"{_sentence(error)} ", "Check mlflow.tracking_uri and mlflow.experiment."
        if needs_upgrade(error):
            cause = (
                "another version of MLflow made it. Keep a copy, and with the newer of the "
                f"two run: mlflow db upgrade {shlex.quote(self._shown_uri)}\n"
            )
            fix = "Or give another mlflow.tracking_uri."
            strict &= self.run_id is None  # a run that has moved to a new stack goes on
        problem = f"Cannot log to MLflow at {self._shown_uri}: {cause}"
        if strict:
            raise InputError(problem + fix)
        console.warn(f"{problem}Call train again where it can, to send the metrics.")

    def tag(self, **tags: object) -> None:
        self._tags = self._tags | tags

    def attach(self, files: Mapping[str, bytes]) -> None:
        self._files.extend(files_to_send(files, self._settings).items())

    def log_usage(self, rank: int, values: Mapping[str, float]) -> None:
        """Under `system/`, which MLflow shows in a tab of its own."""
        if self._takes_readings and len(self._readings) < _MOST_WAITING_READINGS:
            now = int(time.time() * 1000)
            self._readings.extend([(f"system/rank_{rank}/{k}", v, now) for k, v in values.items()])

    def close(self, status: str | None) -> None:
        """Send what is left, and end the run. None leaves it to the attempt that has taken over."""
        self._status = status
        if status is not None:
            self._closing.set()
            self._wake.set()
            if not self._done.wait(_CLOSE_SECONDS[status]):
                console.warn(
                    f"MLflow at {self._shown_uri} lacks some of this run. It is all in the run "
                    "folder: run the same command again to send it."
                )
        self._done.set()

    def _work(self) -> None:
        while not self._done.is_set():
            last_round = self._closing.is_set()
            try:
                self._synchronise()
            except Exception as error:
                if self._error is None and (self._tried.is_set() or mlflow_store.is_outage(error)):
                    console.warn(f"MLflow is out of reach, and will catch up: {_sentence(error)}")
                # What arrived of the failed request is unknown, so ask again.
                self._error, self._logged = error, {}
            else:
                self._error = None
                if last_round:
                    self._done.set()
            self._tried.set()
            self._wake.wait(_POLL_SECONDS)
            self._wake.clear()

    def _synchronise(self) -> None:
        status = self._status
        if not self._is_connected:
            self._connect()
        self._tried.set()
        self._send_files()
        for name, value in self._tags.items():
            if self._sent.get(name) != value:
                self._handle.tag(name, value)
                self._sent[name] = value
        try:
            self._copy_metrics()
        except OSError:
            if status != "FAILED":  # the lost folder may be the failure
                raise
        self._send_readings()
        if status in (None, "unchanged", self._sent_status) or self.run_id == self._active_id:
            return
        if status == "RUNNING":
            self._client.update_run(self.run_id, status)
        else:
            self._client.set_terminated(self.run_id, status)
        self._sent_status = status

    def _attempts(self) -> list[Attempt]:
        """Those that trained this experiment, and not one that was abandoned before any save."""
        attempts = list_attempts(self._run_dir)
        for attempt in attempts:
            if attempt.name not in self._belongs and (description := attempt.description()):
                self._belongs[attempt.name] = description.history == self._history
        return [attempt for attempt in attempts if self._belongs.get(attempt.name)]

    def _connect(self) -> None:
        client = mlflow_store.open_client(self.uri)
        known = [link.run_id for link in _links(self._attempts())]
        found = (mlflow_store.find_run(client, run_id) for run_id in reversed(known))
        run = next(filter(None, found), None) or self._adopt_or_create(client)
        handle = RunHandle(client, self.uri, run)
        self.run_id, self._sent_status = handle.id, run.info.status
        if handle.id not in known and (attempts := self._attempts()):
            handle.link.write(attempts[-1].path(f"{_LINK_PREFIX}{handle.id}.json"))
        new = {k: v for k, v in self._parameters.items() if as_name(k) not in run.data.params}
        with _warning_if_refused("all the parameters"):  # a store may limit their number
            handle.log(parameters=new)
        self._client, self._handle, self._is_connected = client, handle, True

    def _send_files(self) -> None:
        while self._files:
            name, content = self._files[0]
            with _warning_if_refused(name):
                mlflow_store.log_file(self._client, self.uri, self._handle.run, name, content)
            self._files.pop(0)

    def _send_readings(self) -> None:
        from mlflow.entities import Metric

        # A step is a second of the run, as readings go on while training stalls or repeats steps.
        began = self._handle.run.info.start_time
        batch = [
            Metric(name, value, now, max(0, now - began) // 1000)
            for name, value, now in self._readings.copy()
        ]
        if batch and self._takes_readings:
            with _warning_if_refused("the use of GPUs and memory") as refusals:
                self._client.log_batch(self.run_id, metrics=batch)
            self._takes_readings = not refusals
        for _ in batch:
            self._readings.popleft()

    def _adopt_or_create(self, client: "MlflowClient") -> "Run":
        tags = {_HISTORY_TAG: self._history}
        active = mlflow_store.find_run(client, self._active_id) if self._active_id else None
        if active and active.data.tags.get(_HISTORY_TAG, self._history) == self._history:
            client.set_tag(self._active_id, _HISTORY_TAG, self._history)
            return active
        if active:  # it holds another run folder's curves already
            experiment_id = active.info.experiment_id
            tags[PARENT_TAG] = active.info.run_id
        elif self._parent_id:
            experiment_id = client.get_run(self._parent_id).info.experiment_id
        else:
            configured = self._settings.experiment
            experiment_id = mlflow_store.find_experiment(client, self.uri, configured, self._name)
        # A driver may have been killed between creating the run and noting its id.
        found = client.search_runs([experiment_id], f"tags.`{_HISTORY_TAG}` = '{self._history}'")
        if found:
            return found[0]
        return client.create_run(experiment_id, tags=tags, run_name=self._name)

    def _copy_metrics(self) -> None:
        from mlflow.entities import Metric

        paths = [path for attempt in self._attempts() for path in attempt.records(METRICS_PREFIX)]
        for path in paths:
            is_due = path not in self._copied and not self._done.is_set()
            if not (record := is_due and MetricRows.read_if_whole(path)):
                continue
            batch = [
                Metric(as_name(key), value, int(row.time * 1000), row.step)
                for row in record.rows
                for key, value in row.values.items()
                if self._is_new(as_name(key), row.step)
            ]
            if batch:
                self._client.log_batch(self.run_id, metrics=batch)
            self._copied.add(path)

    def _is_new(self, key: str, step: int) -> bool:
        if key not in self._logged:
            self._logged[key] = {m.step for m in self._client.get_metric_history(self.run_id, key)}
        is_new = step not in self._logged[key]
        self._logged[key].add(step)
        return is_new


@contextlib.contextmanager
def _warning_if_refused(what: str) -> Iterator[list[Exception]]:
    """For what must not hold up the metrics. After an outage it is sent again."""
    refusals: list[Exception] = []
    try:
        yield refusals
    except Exception as error:
        if mlflow_store.is_outage(error):
            raise
        refusals.append(error)
        console.warn(f"MLflow did not take {what}: {_sentence(error)}")


def _links(attempts: list[Attempt]) -> list[MlflowLink]:
    paths = [path for attempt in attempts for path in attempt.records(_LINK_PREFIX)]
    return [link for path in paths if (link := MlflowLink.read_if_whole(path))]


def _attempts_of(run_dir: str, history: str) -> list[Attempt]:
    return [a for a in list_attempts(run_dir) if (d := a.description()) and d.history == history]


def read_metrics(run_dir: str, history: str) -> dict[str, dict[int, float]]:
    """By metric and step. A step that was made again has its later value."""
    metrics: dict[str, dict[int, float]] = {}
    attempts = _attempts_of(run_dir, history)
    paths = [path for attempt in attempts for path in attempt.records(METRICS_PREFIX)]
    records = filter(None, map(MetricRows.read_if_whole, paths))
    for row in (row for record in records for row in record.rows):
        for key, value in row.values.items():
            metrics.setdefault(key, {})[row.step] = value
    return metrics


def find_link(run_dir: str, history: str) -> MlflowLink | None:
    """The run that a run folder logs to, without asking MLflow."""
    links = _links(_attempts_of(run_dir, history))
    return links[-1] if links else None


def linked_run_id(run_dir: str, history: str) -> str | None:
    link = find_link(run_dir, history)
    return link.run_id if link else None


def _sentence(error: Exception) -> str:
    return redact(first_line(error))[:300].rstrip(".") + "."
