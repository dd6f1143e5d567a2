"""What MLflow calls to score image files with an exported SavedModel."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from .pictures import mask_png, upright_rgb
from .predictions import MASK, PREDICTIONS, TYPES

ABOUT_FILE = "assets.extra/dbx_lib.json"
_BLANKS = {"string": "", MASK: "", "int": -1, "double": 0.0, "array<string>": []}


class _Model:
    def __init__(self, folder: str) -> None:
        import tensorflow as tf

        about = json.loads(Path(folder, ABOUT_FILE).read_bytes())
        self._prediction = PREDICTIONS[about["task"]](about["class_names"])
        self._saved, self._classes = tf.saved_model.load(folder), len(about["class_names"])
        # With no nulls, which would change a column's type.
        blanks = _BLANKS | {"array<double>": [0.0] * self._classes}
        self._blank = {n: blanks[TYPES[n]] for n in (*self._prediction.served_columns, "error")}

    def predict(self, rows: Any, params: Any = None) -> Any:
        import pandas as pd

        answers = [self._blank | self._answer(content) for content in rows["image"]]
        return pd.DataFrame(answers, columns=list(self._blank))

    def _answer(self, content: Any) -> dict[str, Any]:
        try:
            content = base64.b64decode(content) if isinstance(content, str) else content
            pixels = np.asarray(upright_rgb(Image.open(io.BytesIO(content))), np.float32)
        except UnidentifiedImageError:
            return {"error": "The value is not a picture."}
        except Exception as error:  # a decoder may raise anything, and one row must not fail all
            return {"error": f"The picture cannot be decoded ({error})."}
        logits = self._saved.signatures["serving_default"](images=pixels[None])["logits"]
        fields = self._prediction.fields(logits.numpy()[0])
        return {
            name: self._plain(fields[name], TYPES[name]) for name in self._blank if name in fields
        }

    def _plain(self, value: Any, kind: str) -> Any:
        if kind == MASK:  # as text, since MLflow's Spark function cannot return bytes
            return base64.b64encode(mask_png(value, self._classes)).decode()
        return value.tolist() if isinstance(value, np.ndarray) else value


def _load_pyfunc(folder: str) -> _Model:
    return _Model(folder)
