"""Which MLflow store a run logs to, the quirks of opening it, and the names that it takes."""

import contextlib
import functools
import hashlib
import logging
import os
import posixpath
import re
import secrets
import sqlite3
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Protocol

from dbx_lib import console, extras, storage
from dbx_lib.compat.mlflow import (
    active_experiment_id,
    databricks_user,
    keep_log_handlers,
    served_artifacts,
)
from dbx_lib.errors import InputError, StoreError
from dbx_lib.redaction import is_masked, keep_secret, redact, redact_setting, without_masked
from dbx_lib.runs.records import MlflowLink

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

PARENT_TAG = "mlflow.parentRunId"
_SQLITE = "sqlite:///"
_NOT_FOUND = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND")
_QUOTING_LOGGERS = ("urllib3.connectionpool", "mlflow.store.db.utils")  # each time that they retry
_LONGEST_NAME_BYTES = 250  # MLflow counts characters, but a folder store makes each name a file
_LONGEST_VALUE = 500


class Artifacts(Protocol):
    """Where a run's files go."""

    def log_artifact(self, file: str, /) -> None: ...
    def log_artifacts(self, folder: str, path: str, /) -> None: ...


def resolve_tracking_uri(configured: str | None, earlier: MlflowLink | None) -> str:
    """The experiment's, else MLflow's own setting, else this run's or a new embedded store."""
    extras.require("mlflow")
    import mlflow

    if configured:
        return _completed(configured) if is_masked(configured) else configured
    if mlflow.is_tracking_uri_set() or "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return str(mlflow.get_tracking_uri())
    if earlier and (file := _database_file(earlier.tracking_uri)) and file.exists():
        return without_masked(earlier.tracking_uri)
    return _SQLITE + os.path.abspath("mlflow.db")


def _completed(stored: str) -> str:
    """A stored address lacks its secrets. MLflow's own setting has them, if it is that address."""
    import mlflow

    rest = without_masked(stored)
    own = str(mlflow.get_tracking_uri()) if mlflow.is_tracking_uri_set() else ""
    if redact_setting(own) == redact_setting(stored):
        return own
    advice = f"{stored} was stored without its secrets. Put it whole in MLFLOW_TRACKING_URI"
    if is_masked(rest) or rest.rstrip("/").endswith(":"):  # as when an ODBC string named the server
        raise InputError(f"{advice}, or give another mlflow.tracking_uri.")
    if not _database_file(rest):
        console.say(f"{advice}, if MLflow needs them and has no other credentials.")
    return rest


def active_run_id() -> str | None:
    import mlflow

    return str(run.info.run_id) if (run := mlflow.active_run()) else None


def _database_file(uri: str) -> Path | None:
    name = uri.removeprefix(_SQLITE).partition("?")[0]
    return Path(name).absolute() if uri.startswith(_SQLITE) and ":" not in name else None


def open_client(uri: str, registry_uri: str | None = None) -> "MlflowClient":
    from mlflow import MlflowClient

    for address in filter(None, (uri, registry_uri)):
        keep_secret(address)
    for name in _QUOTING_LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)
    with keep_log_handlers():
        if (file := _database_file(uri)) and not file.exists():
            _create_database(file)
        return MlflowClient(uri, registry_uri)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


def _create_database(file: Path) -> None:
    """Under another name first: MLflow cannot open a database whose creation was cut short."""
    from mlflow import MlflowClient

    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    try:
        MlflowClient(f"{_SQLITE}{draft}").search_experiments(max_results=1)
        with contextlib.suppress(OSError):  # another run was quicker, or the disk has no links
            os.link(draft, file)
    finally:
        draft.unlink(missing_ok=True)


def experiment_path(uri: str, name: str) -> str:
    """Databricks takes only absolute names, so a bare one goes in the user's home folder."""
    is_bare = uri.startswith("databricks") and not name.startswith("/")
    return f"/Users/{databricks_user(uri)}/{name}" if is_bare else name


def _callers_experiment() -> str | None:
    """What `mlflow.set_experiment` or MLflow's variables have chosen, in MLflow's own order.

    By name, because the id is of MLflow's own store, and the run may log to another.
    """
    import mlflow
    from mlflow.exceptions import MlflowException

    chosen = active_experiment_id()
    if not chosen and (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
        return name
    if not (chosen := chosen or os.environ.get("MLFLOW_EXPERIMENT_ID")):
        return None
    uri = mlflow.get_tracking_uri()
    try:
        return str(open_client(uri).get_experiment(chosen).name)
    except MlflowException as error:
        if error.error_code not in _NOT_FOUND:
            raise
    console.warn(f"{uri} lacks the active experiment {chosen}. Call mlflow.set_experiment again.")
    return None


def find_experiment(client: "MlflowClient", uri: str, configured: str | None, default: str) -> str:
    """The id of the configured experiment, else of the caller's, else of the default one.

    A new one keeps its files beside an embedded database.
    """
    from mlflow.exceptions import MlflowException

    name = experiment_path(uri, configured or _callers_experiment() or default)
    if (found := client.get_experiment_by_name(name)) is None:
        file = _database_file(uri)
        try:
            return str(client.create_experiment(name, file and str(file.parent / "mlruns")))
        except MlflowException:
            if (found := client.get_experiment_by_name(name)) is None:  # not a race, then
                raise
    return str(found.experiment_id)


def artifacts_of(client: "MlflowClient", uri: str, run: "Run") -> Artifacts:
    if run.info.artifact_uri.startswith("mlflow-artifacts:") and uri.startswith("http"):
        return served_artifacts(run.info.artifact_uri, uri)
    return SimpleNamespace(
        log_artifact=functools.partial(client.log_artifact, run.info.run_id),
        log_artifacts=functools.partial(client.log_artifacts, run.info.run_id),
    )


def log_file(client: "MlflowClient", uri: str, run: "Run", name: str, content: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, name)).write_bytes(content)
        artifacts_of(client, uri, run).log_artifact(str(file))


def find_run(client: "MlflowClient", run_id: str) -> "Run | None":
    """None if it is not there, or has been deleted."""
    from mlflow.exceptions import MlflowException

    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code in _NOT_FOUND:
            return None
        raise
    return run if run.info.lifecycle_stage == "active" else None


def is_outage(error: Exception) -> bool:
    """Whether trying again later may help. MLflow wraps errors, so their causes count too."""
    from mlflow.exceptions import MlflowException
    from requests import exceptions as http

    transient = http.ConnectionError, http.ChunkedEncodingError, http.RetryError, http.Timeout
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, sqlite3.Error):  # MLflow calls a read-only file unavailable too
            return getattr(cause, "sqlite_errorname", "").startswith("SQLITE_BUSY")
        if isinstance(cause, (*transient, TimeoutError, StoreError)):
            return True
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, MlflowException):
        return error.get_http_status_code() in (429, 503, 504)
    return isinstance(error, ConnectionError)


def as_name(name: str) -> str:
    """For a parameter, a metric or a tag. A name that MLflow takes stays as it is.

    Users' words reach MLflow inside our keys, as class names do in `class_weights`, and one name
    that it refuses fails a whole batch. So any other is cleaned, and ends with its digest. It then
    stays apart from names that are cleaned to the same text, and is the same on a resume, whatever
    is logged beside it.
    """
    if _is_allowed_name(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    cleaned = re.sub(r"[^\w. -]|^\.", "_", name).encode()[: _LONGEST_NAME_BYTES - len(digest) - 1]
    return f"{cleaned.decode(errors='ignore')}-{digest}"


def _is_allowed_name(name: str) -> bool:
    # Later versions allow a colon too, but the server may be older than the client.
    return (
        re.fullmatch(r"(?!\.\.|\.$|/)[\w. /-]+", name) is not None
        and posixpath.normpath(name) == name
        and len(name.encode()) <= _LONGEST_NAME_BYTES
    )


def as_value(value: object) -> str:
    """For a parameter or a tag."""
    return storage.storable(redact(str(value)))[:_LONGEST_VALUE]
