"""`dbx-lib predict`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dbx_lib import storage
from dbx_lib.data.sources import Table
from dbx_lib.data.sources.base import SourceSettings
from dbx_lib.driver.addresses import find_run
from dbx_lib.errors import InputError
from dbx_lib.inference.predictor import PredictOptions
from dbx_lib.inference.trained import find_trained
from dbx_lib.inference.tta import TtaSettings
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result
from dbx_lib.tools.predict.predicting import Predictions, predict_to_folder

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def predict(
    run_dir: str | os.PathLike[str] | Result,
    input: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str = "best",
    top_k: int = 5,
    overlay: bool = False,
    sliding_window: bool = False,
    flip: bool = False,
    scales: Sequence[float] = (1.0,),
    batch_size: int = 32,
    image_column: str = "image",
    pixel_range: tuple[float, float] | None = None,
    prefix: str = "",
    overrides: Sequence[str] = (),
    builder: str | Builder | None = None,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> "Predictions | DataFrame":
    """Predict for files or a source, or add predictions to a Spark DataFrame.

    Example:
        print(dbx_lib.predict("runs/pets", "photos", "runs/masks", overlay=True).table)

    Args:
        run_dir: A run's folder, the result of `train`, or a name such as `models:/pets@champion`.
        input: A picture, a folder, an array of pictures, a source or a Spark DataFrame.
        output: The folder for `predictions.csv` and any masks. A DataFrame needs none.
        top_k: How many of the likeliest classes a classifier lists.
        overlay: Also draw each mask over its picture.
        batch_size: How many pictures a worker gives the model at once.
        image_column: The DataFrame's column of files' bytes, paths or arrays.
        pixel_range: The input's values of black and white, where they are not the run's.
        prefix: Text to put before the name of each column that the DataFrame gains.
        checkpoint, sliding_window, flip, scales, overrides, builder: As in `evaluate`.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        The table's path and its counts. Without `output`, the DataFrame with more columns.

    Raises:
        InputError: A part of the input is lost, such as a file of rows that is cut short; no
            picture can be read; or `output` has predictions already.
    """
    options, tta = LaunchOptions.from_arguments(locals()), TtaSettings.from_arguments(locals())
    predict_options = PredictOptions(tta=tta, top_k=top_k, batch_size=batch_size)
    trained = find_trained(*find_run(run_dir, checkpoint, overrides), overrides, builder)
    tta.check_fits(trained.task.target)
    if overlay and not (trained.task.target.per_pixel and output):
        raise InputError("overlay draws a segmenter's masks into an output folder. Drop it.")
    ranges = SourceSettings(pixel_range=pixel_range).ranges
    if Table.adopt(input):
        input = Table(dataframe=input, image_column=image_column, pixel_range=pixel_range)
        if output is None:
            from dbx_lib.inference.on_spark import with_predictions

            return with_predictions(input, trained, predict_options, prefix)
    if output is None:
        raise InputError("Give an output folder. Only a Spark DataFrame is predicted without one.")
    folder = storage.absolute(output)
    return predict_to_folder(
        trained, input, folder, predict_options, options, overlay=overlay, ranges=ranges
    )
