"""`dbx-lib export`."""

import os
from collections.abc import Sequence

from dbx_lib import storage
from dbx_lib.driver.addresses import find_run
from dbx_lib.inference.trained import find_trained
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result
from dbx_lib.tools.export import Export, choose_formats, write_export


def export(
    run_dir: str | os.PathLike[str] | Result,
    output: str | os.PathLike[str],
    *,
    checkpoint: str = "best",
    overrides: Sequence[str] = (),
    builder: str | Builder | None = None,
    format: str | Sequence[str] | None = None,
    int8: bool = False,
) -> Export:
    """Write a checkpoint as a SavedModel, a Keras file and an MLflow model, and in each `format`.

    Example:
        print(dbx_lib.export("runs/pets", "models/pets", format="onnx,tflite").onnx)

    Args:
        output: The folder for the exports. Each export there gets the next free number.
        format: `onnx`, `tflite` or both, as a list or with a comma. Each is checked against the
            Keras model on the run's data.
        int8: Also write the TFLite file in int8, calibrated on the training data, and score it
            on the validation data.
        run_dir, checkpoint, overrides, builder: As in `evaluate`.

    Returns:
        The export's number, the path of each of its forms, and what the checks found.

    Raises:
        InputError: The run has no such checkpoint, a format cannot hold the model or lacks its
            extra, or the data for the check is gone.
        RunError: A converted file disagrees with the Keras model. Nothing is written then.
    """
    formats = choose_formats(format, int8=int8)
    trained = find_trained(*find_run(run_dir, checkpoint, overrides), overrides, builder)
    return write_export(trained, storage.absolute(output), formats, int8=int8)
