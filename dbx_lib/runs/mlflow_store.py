"""Which MLflow store a run logs to, and the quirks of opening it."""

import contextlib
import functools
import os
import secrets
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from dbx_lib import extras
from dbx_lib.redaction import redact

_SQLITE = "sqlite:///"
_LONGEST_VALUE = 500


def resolve_tracking_uri(configured: str | None, earlier: str | None) -> str:
    """The experiment's, else MLflow's own setting, else this run's or a new embedded store."""
    extras.require("mlflow")
    import mlflow

    if configured:
        return configured
    if mlflow.is_tracking_uri_set() or "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return str(mlflow.get_tracking_uri())
    if earlier and (file := _database_file(earlier)) and file.exists():
        return earlier
    return _SQLITE + os.path.abspath("mlflow.db")


def _database_file(uri: str) -> Path | None:
    is_file = uri.startswith(_SQLITE) and not {"?", ":"} & set(uri.removeprefix(_SQLITE))
    return Path(uri.removeprefix(_SQLITE)).absolute() if is_file else None


def open_client(uri: str, registry_uri: str | None = None) -> Any:
    from mlflow import MlflowClient

    # Creating a database would replace the process's log handlers, and close their streams.
    with mock.patch("logging.config.fileConfig"):
        if (file := _database_file(uri)) and not file.exists():
            _create_database(file)
        return MlflowClient(uri, registry_uri)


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
    if not uri.startswith("databricks") or name.startswith("/"):
        return name
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request_safe

    me = http_request_safe(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET")
    return f"/Users/{me.json()['userName']}/{name}"


def find_experiment(client: Any, uri: str, name: str) -> str:
    """The experiment's id. A new one keeps its files beside an embedded database."""
    from mlflow.exceptions import MlflowException

    name = experiment_path(uri, name)
    if (found := client.get_experiment_by_name(name)) is None:
        file = _database_file(uri)
        try:
            return str(client.create_experiment(name, file and str(file.parent / "mlruns")))
        except MlflowException:
            if (found := client.get_experiment_by_name(name)) is None:  # not a race, then
                raise
    return str(found.experiment_id)


def artifacts_of(client: Any, uri: str, run: Any) -> Any:
    """What has a run's `log_artifact(file)` and `log_artifacts(folder, path)`."""
    if not (run.info.artifact_uri.startswith("mlflow-artifacts:") and uri.startswith("http")):
        return SimpleNamespace(
            log_artifact=functools.partial(client.log_artifact, run.info.run_id),
            log_artifacts=functools.partial(client.log_artifacts, run.info.run_id),
        )
    # MLflow 2 resolves these addresses against its global setting, not the client's.
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

    return get_artifact_repository(
        MlflowArtifactsRepository.resolve_uri(run.info.artifact_uri, uri)
    )


def log_file(client: Any, uri: str, run: Any, name: str, content: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, name)).write_bytes(content)
        artifacts_of(client, uri, run).log_artifact(str(file))


def find_run(client: Any, run_id: str) -> Any:
    """None if it is not there, or has been deleted."""
    from mlflow.exceptions import MlflowException

    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST" or "not found" in str(error):
            return None
        raise
    return run if run.info.lifecycle_stage == "active" else None


def as_value(value: Any) -> str:
    """For a parameter or a tag."""
    return redact(str(value))[:_LONGEST_VALUE]


def needs_upgrade(error: Exception) -> bool:
    """A database that another version of MLflow made. Migrating it would lock that version out."""
    return "out-of-date database schema" in str(error)


def is_outage(error: Exception) -> bool:
    """Whether trying again later may help."""
    symptoms = ("Max retries", "timeout", "timed out", "Connection", "database is locked")
    return isinstance(error, ConnectionError | TimeoutError) or any(
        symptom in str(error) for symptom in symptoms
    )
