"""`dbx-lib export`."""

import os
from collections.abc import Sequence

from dbx_lib import storage
from dbx_lib.driver.exporting import Export, write_export
from dbx_lib.inference.trained import find_trained
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result, folder_of


def export(
    run_dir: str | os.PathLike[str] | Result,
    output: str | os.PathLike[str],
    *,
    checkpoint: str = "best",
    overrides: Sequence[str] = (),
    builder: str | Builder | None = None,
) -> Export:
    """Write a checkpoint as a SavedModel, a Keras file and an MLflow model.

    Example:
        print(dbx_lib.export("runs/pets", "models/pets").saved_model)

    Args:
        output: The folder for the exports. Each export there gets the next free number.
        run_dir, checkpoint, overrides, builder: As in `evaluate`.

    Returns:
        The export's number, and the paths of its three forms.

    Raises:
        InputError: The run has no such checkpoint, or a SavedModel cannot hold the model.
    """
    trained = find_trained(folder_of(run_dir), checkpoint, overrides, builder)
    return write_export(trained, storage.absolute(output))
