"""MLflow runs that no training logs to: a benchmark's, a report's or a search's."""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dbx_lib import console
from dbx_lib.errors import InputError, first_line
from dbx_lib.redaction import redact_setting
from dbx_lib.runs import mlflow_store
from dbx_lib.runs.mlflow_store import as_name, as_value
from dbx_lib.runs.records import MlflowLink
from dbx_lib.runs.settings import MlflowSettings

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

Point = tuple[str, float, int]  # a metric's name, value and step
# Any other file may show the user's pictures, and more people may read MLflow than the data.
_WITHOUT_PICTURES = re.compile(
    r".*\.(json|yaml|csv)|(curves|confusion_matrix|input|train|predict)\.png"
)


def files_to_send(files: Mapping[str, bytes], settings: MlflowSettings) -> dict[str, bytes]:
    return {n: c for n, c in files.items() if settings.pictures or _WITHOUT_PICTURES.fullmatch(n)}


@dataclass
class RunHandle:
    client: "MlflowClient"
    uri: str
    run: "Run"
    settings: MlflowSettings = field(default_factory=MlflowSettings)
    status: str = "FINISHED"  # to end it with

    @property
    def id(self) -> str:
        return str(self.run.info.run_id)

    @property
    def link(self) -> MlflowLink:
        return MlflowLink(run_id=self.id, tracking_uri=redact_setting(self.uri))

    def log(
        self,
        *,
        parameters: Mapping[str, object] | None = None,
        metrics: Sequence[Point] = (),
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        self.client.log_batch(
            self.id,
            metrics=[Metric(as_name(name), value, now, step) for name, value, step in metrics],
            params=[Param(as_name(k), as_value(v)) for k, v in (parameters or {}).items()],
        )
        sent = files_to_send(files or {}, self.settings)
        for name, content in sent.items():
            mlflow_store.log_file(self.client, self.uri, self.run, name, content)
        if kept := [name for name in files or () if name not in sent]:
            console.say(
                f"MLflow does not get the files that show your pictures: {', '.join(kept)}. "
                "To send them, set mlflow.pictures=true."
            )

    def tag(self, name: str, value: object) -> None:
        self.client.set_tag(self.id, as_name(name), as_value(value))


def _connect(settings: MlflowSettings, link: MlflowLink | None) -> tuple["MlflowClient", str]:
    uri = mlflow_store.resolve_tracking_uri(settings.tracking_uri, link)
    return mlflow_store.open_client(uri), uri


def linked(settings: MlflowSettings, link: MlflowLink | None) -> RunHandle | None:
    if link is None:
        return None
    client, uri = _connect(settings, link)
    run = mlflow_store.find_run(client, link.run_id)
    return run and RunHandle(client, uri, run, settings)


def _create(
    settings: MlflowSettings, name: str, purpose: str, parent: MlflowLink | None
) -> RunHandle:
    client, uri = _connect(settings, parent)
    parent_id, tags = parent.run_id if parent else mlflow_store.active_run_id(), {}
    if above := parent_id and mlflow_store.find_run(client, parent_id):
        experiment_id, tags = above.info.experiment_id, {mlflow_store.PARENT_TAG: parent_id}
    else:
        experiment_id = mlflow_store.find_experiment(client, uri, settings.experiment, name)
    run = client.create_run(experiment_id, tags=tags, run_name=f"{name}: {purpose}")
    return RunHandle(client, uri, run, settings)


@contextlib.contextmanager
def _ended(run: RunHandle) -> Iterator[RunHandle]:
    try:
        yield run
    except BaseException as error:
        run.status = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        raise
    finally:
        with contextlib.suppress(Exception):  # the store's failure must not hide the result
            run.client.set_terminated(run.id, run.status)


def opened(
    settings: MlflowSettings, name: str, purpose: str, parent: MlflowLink | None = None
) -> contextlib.AbstractContextManager[RunHandle]:
    """A new run: a child of `parent`, or else of the caller's active run, if there is one."""
    return _ended(_create(settings, name, purpose, parent))


def continued(
    settings: MlflowSettings, name: str, purpose: str, link: MlflowLink | None
) -> contextlib.AbstractContextManager[RunHandle]:
    try:
        run = linked(settings, link) or _create(settings, name, purpose, None)
        run.client.update_run(run.id, "RUNNING")
    except Exception as error:
        raise InputError(
            f"Cannot log to MLflow: {first_line(error)} Check mlflow.tracking_uri "
            "and mlflow.experiment."
        ) from None
    return _ended(run)
