"""MLflow's private parts. Each is needed from 2.13 to 3.18, unless it says otherwise."""

import contextlib
import logging.config
from typing import TYPE_CHECKING

from dbx_lib.compat import patching

if TYPE_CHECKING:
    from mlflow.store.artifact.artifact_repo import ArtifactRepository


def keep_log_handlers() -> contextlib.AbstractContextManager[None]:
    """Creating a database would replace the process's log handlers, and close their streams."""
    return patching.attribute(logging.config, "fileConfig", lambda *_, **__: None)


def active_experiment_id() -> str | None:
    """What `mlflow.set_experiment` has set. No public function tells without starting a run."""
    from mlflow.tracking import fluent

    return fluent._active_experiment_id


def databricks_user(tracking_uri: str) -> str:
    """Through MLflow's own requests, so that its credentials are found in the same way."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request_safe

    credentials = get_databricks_host_creds(tracking_uri)
    reply = http_request_safe(credentials, "/api/2.0/preview/scim/v2/Me", "GET")
    return str(reply.json()["userName"])


def served_artifacts(artifact_uri: str, tracking_uri: str) -> "ArtifactRepository":
    """MLflow 2 resolves `mlflow-artifacts:` against its global setting, and not the client's."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

    resolved = MlflowArtifactsRepository.resolve_uri(artifact_uri, tracking_uri)
    return get_artifact_repository(resolved)


def needs_upgrade(error: Exception) -> bool:
    """Whether another version of MLflow made the database. The error has no code of its own."""
    return "out-of-date database schema" in str(error)
