"""Exports a checkpoint as a SavedModel, a Keras file and an MLflow model, under a new number."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dbx_lib import extras, storage
from dbx_lib.driver.launching import launch_unless_alone
from dbx_lib.inference.export_job import KERAS_FILE, MLFLOW_MODEL, SAVED_MODEL, ExportJob, describe
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.launch.options import LaunchOptions

# A server that watches the folder takes a model for whole once it sees these.
_LAST_FILES = ("saved_model.pb", "MLmodel")


@dataclass(frozen=True, kw_only=True)
class Export:
    version: int
    checkpoint: str
    saved_model: str
    keras: str | None
    mlflow_model: str

    def __str__(self) -> str:
        return (
            f"Exported {self.checkpoint} as version {self.version}.\n"
            f"SavedModel:   {self.saved_model}\nKeras:        {self.keras or 'none'}\n"
            f"MLflow model: {self.mlflow_model}"
        )


@contextlib.contextmanager
def exported(trained: TrainedModel) -> Iterator[Path]:
    """A temporary folder that has the exports. Another process makes them, and takes any GPU."""
    extras.require("mlflow")
    with tempfile.TemporaryDirectory() as name:
        job = ExportJob(trained=trained, folder=Path(name))
        launch_unless_alone(job, LaunchOptions(launcher="local"), "export")
        yield job.folder


def write_export(trained: TrainedModel, folder: str) -> Export:
    storage.refuse_file(folder, "The output")
    with exported(trained) as local, storage.writing_to(folder):
        version = _next_version(folder)
        has_keras = (local / KERAS_FILE).exists()
        result = Export(
            version=version,
            checkpoint=trained.checkpoint.name,
            saved_model=storage.join(folder, SAVED_MODEL, str(version)),
            keras=storage.join(folder, f"model-{version}.keras") if has_keras else None,
            mlflow_model=storage.join(folder, MLFLOW_MODEL, str(version)),
        )
        copies = [(local / KERAS_FILE, result.keras)] if result.keras else []
        for name, target in (
            (SAVED_MODEL, result.saved_model),
            (MLFLOW_MODEL, result.mlflow_model),
        ):
            files = filter(Path.is_file, (local / name).rglob("*"))
            copies += [(file, f"{target}/{file.relative_to(local / name)}") for file in files]
        for file, path in sorted(copies, key=lambda copy: copy[0].name in _LAST_FILES):
            with file.open("rb") as source:
                storage.write_file(path, source)
        about = json.dumps(describe(trained), indent=2).encode()
        storage.write_bytes(storage.join(folder, f"export-{version}.json"), about)
    return result


def _next_version(folder: str) -> int:
    places = (folder, storage.join(folder, SAVED_MODEL), storage.join(folder, MLFLOW_MODEL))
    names = (name for place in places for name in storage.list_names(place))
    found = (re.fullmatch(r"(?:model-|export-)?([0-9]+)(?:\.keras|\.json)?", n) for n in names)
    return 1 + max((int(match[1]) for match in found if match), default=0)
