"""Writes a model's three exports into a folder on this machine's own disk."""

import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dbx_lib import console, portable
from dbx_lib.errors import InputError, first_line
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.portable.mlflow_model import ABOUT_FILE

FORMAT_VERSION = 1
SAVED_MODEL, KERAS_FILE, MLFLOW_MODEL = "saved_model", "model.keras", "mlflow"
# With the version, so that models of two formats can be loaded into one process.
_PACKAGE = f"dbx_lib_model_{FORMAT_VERSION}"


def describe(trained: TrainedModel) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "task": trained.experiment.task.type,
        "image_size": list(trained.experiment.height_width),
        "class_names": trained.class_names,
        "checkpoint": trained.checkpoint.name,
    }


@dataclass(frozen=True, kw_only=True)
class ExportJob:
    trained: TrainedModel
    folder: Path

    def __call__(self) -> None:
        from dbx_lib.inference import saved_model

        model, saved = self.trained.open(), self.folder / SAVED_MODEL
        saved_model.save(model, self.trained, str(saved))
        if b"PyFunc" in (saved / "saved_model.pb").read_bytes():
            raise InputError(
                "The model calls Python (tf.py_function or tf.numpy_function), which a SavedModel "
                "cannot hold. Write that layer with TensorFlow's or Keras' operations."
            )
        (about := saved / ABOUT_FILE).parent.mkdir()
        about.write_text(json.dumps(describe(self.trained)))
        self._save_keras(model)
        self._save_mlflow(saved)

    def _save_keras(self, model: Any) -> None:
        from dbx_lib.models.saving import is_miswired

        try:
            if is_miswired(model):
                raise ValueError("Keras would misdescribe a layer that is nested or used twice")
            model.save(self.folder / KERAS_FILE)
        except Exception as error:  # a user's layer need not be serialisable
            (self.folder / KERAS_FILE).unlink(missing_ok=True)
            reason = first_line(error)
            console.warn(f"There is no .keras file: {reason}. The other exports are whole.")

    def _save_mlflow(self, saved: Path) -> None:
        import mlflow.pyfunc
        import pandas as pd
        import PIL
        import tensorflow as tf

        code = self.folder / "code" / _PACKAGE
        shutil.copytree(portable.__path__[0], code, ignore=shutil.ignore_patterns("__pycache__"))
        # Not a picture of the user's, which would leave their data's access rules behind.
        Image.radial_gradient("L").resize((32, 32)).save(example := io.BytesIO(), "JPEG")
        needed = {"tensorflow": tf, "numpy": np, "pandas": pd, "pillow": PIL}
        mlflow.pyfunc.save_model(
            str(self.folder / MLFLOW_MODEL),
            loader_module=f"{_PACKAGE}.mlflow_model",
            data_path=str(saved),
            code_paths=[str(code)],
            signature=_signature(has_masks=self.trained.has_masks),
            input_example=pd.DataFrame({"image": [example.getvalue()]}),
            pip_requirements=[f"{name}=={module.__version__}" for name, module in needed.items()],
            metadata=describe(self.trained),
        )


def _signature(*, has_masks: bool) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, DataType, Schema
    from mlflow.types.schema import Array

    outputs: dict[str, Any] = {"predicted_mask": "string"}
    if not has_masks:
        outputs = {"class_name": "string", "class_index": "long", "probability": "double"}
        outputs["probabilities"] = Array(DataType.double)
    columns = [ColSpec(kind, name) for name, kind in (outputs | {"error": "string"}).items()]
    return ModelSignature(Schema([ColSpec("binary", "image")]), Schema(columns))
