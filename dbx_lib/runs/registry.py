"""Logs a model to a run, and registers it, in MLflow's own registry or in Unity Catalog."""

import hashlib
import re
from typing import Any

from dbx_lib import extras
from dbx_lib.errors import InputError
from dbx_lib.redaction import redact_setting
from dbx_lib.runs import mlflow_store
from dbx_lib.runs.checkpoints import Checkpoint
from dbx_lib.runs.side_run import RunHandle

# Unity Catalog allows no dot in a tag's key.
_RUN_TAG, _CHECKPOINT_TAG = "dbx_lib_run_dir", "dbx_lib_checkpoint"


def choose_registry(name: str, default: str) -> str:
    """On Databricks, a name of three parts means Unity Catalog, whatever the default is."""
    has_three_parts = bool(re.fullmatch(r"[^.\s/]+\.[^.\s/]+\.[^.\s/]+", name))
    if has_three_parts and re.match(r"databricks(?!-uc)", default):
        return default.replace("databricks", "databricks-uc", 1)
    if default.startswith("databricks-uc") and not has_three_parts:
        raise InputError(
            f"Unity Catalog takes a name of three parts, not '{name}'. Use catalog.schema.model."
        )
    return default


def check_names(name: str, alias: str | None) -> None:
    if not name.strip() or re.search(r"[/:@]", name):
        raise InputError(f"'{name}' cannot be part of a model's address. Leave out /, : and @.")
    if alias is not None and not re.fullmatch(r"(?i)(?!latest$|v\d+$)[\w-]{1,255}", alias):
        raise InputError(
            f"'{alias}' cannot be an alias. Use letters, digits, _ and -, such as champion; MLflow "
            "keeps 'latest' and 'v1' for itself."
        )


def _registry_uri(name: str, tracking_uri: str) -> str:
    import mlflow

    # Unless it has been set, MLflow's registry is at its own tracking address, not the run's.
    default = mlflow.get_registry_uri()
    if default.replace("databricks-uc", "databricks") == mlflow.get_tracking_uri() != tracking_uri:
        default = tracking_uri
    return choose_registry(name, default)


def find_origin(model_uri: str) -> tuple[str, str]:
    """The run folder and the checkpoint that a registered version was made from."""
    extras.require("mlflow")
    from mlflow.exceptions import MlflowException

    if not (match := re.fullmatch(r"models:/([^/@]+)(?:@(.+)|/(\d+))", model_uri)):
        raise InputError(f"Write '{model_uri}' as models:/NAME@ALIAS or models:/NAME/VERSION.")
    (name, alias, number), uri = match.groups(), mlflow_store.resolve_tracking_uri(None, None)
    try:
        client = mlflow_store.open_client(uri, _registry_uri(name, uri))
        find = client.get_model_version_by_alias if alias else client.get_model_version
        tags = find(name, alias or number).tags
    except MlflowException as error:
        raise InputError(
            f"Cannot find {model_uri} in {uri}: {error.message} Check the name, and "
            "MLFLOW_TRACKING_URI."
        ) from None
    if _RUN_TAG not in tags:
        raise InputError(f"dbx-lib did not register {model_uri}. Give a run folder instead.")
    return tags[_RUN_TAG], tags[_CHECKPOINT_TAG]


class Registry:
    def __init__(self, run: RunHandle, name: str) -> None:
        self.uri = _registry_uri(name, run.uri)
        self._run, self._name = run, name
        self._client = mlflow_store.open_client(run.uri, self.uri)

    def _tag(self, checkpoint: str) -> str:
        key = hashlib.sha256(f"{self.uri} {self._name} {checkpoint}".encode()).hexdigest()
        return f"dbx_lib.version.{key[:16]}"

    def find(self, checkpoint: str) -> Any:
        """The version that this checkpoint already is, so that a retried job adds none."""
        from mlflow.exceptions import MlflowException

        if (number := self._run.run.data.tags.get(self._tag(checkpoint))) is None:
            return None
        try:
            version = self._client.get_model_version(self._name, number)
        except MlflowException:
            return None
        return version if version.source.endswith(checkpoint) else None

    def add(self, checkpoint: Checkpoint, folder: str, description: str) -> Any:
        from mlflow.exceptions import MlflowException

        run, path = self._run, f"models/{checkpoint.name}"
        mlflow_store.artifacts_of(run.client, run.uri, run.run).log_artifacts(folder, path)
        try:
            self._client.create_registered_model(self._name)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
                raise
        source = f"{run.run.info.artifact_uri}/{path}"
        tags = {_RUN_TAG: redact_setting(checkpoint.run_dir), _CHECKPOINT_TAG: checkpoint.name}
        version = self._client.create_model_version(
            self._name, source, run.id, tags=tags, description=description
        )
        run.client.set_tag(run.id, self._tag(checkpoint.name), version.version)
        return version

    def point(self, alias: str, version: Any) -> None:
        self._client.set_registered_model_alias(self._name, alias, version.version)
