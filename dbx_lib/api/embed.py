"""`dbx-lib embed`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, get_args

from dbx_lib import storage
from dbx_lib.config.schema import BatchSize, convert, suggest
from dbx_lib.data.sources import Table
from dbx_lib.data.sources.base import SourceSettings
from dbx_lib.driver.addresses import find_run
from dbx_lib.errors import InputError
from dbx_lib.inference.features import BACKBONE_SIDE, Features, RunFeatures
from dbx_lib.inference.trained import find_trained
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.models.backbones import BackboneName
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result
from dbx_lib.runs import checkpoints
from dbx_lib.tools.predict.embedding import (
    Embeddings,
    backbone_features,
    check_free,
    embed_to_folder,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def embed(
    run_dir: str | os.PathLike[str] | Result,
    input: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str = "best",
    weights: str | None = None,
    image_size: int | tuple[int, int] | None = None,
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
) -> "Embeddings | DataFrame":
    """Give each picture a vector of features, from a run or from a pretrained backbone.

    Example:
        print(dbx_lib.embed("dinov2_small", "photos", "runs/features").table)

    Args:
        run_dir: A backbone's name, or a run as for `predict`.
        output: The folder for `embeddings.parquet`. A DataFrame needs none.
        weights: A backbone's weights, as under an experiment's `model`. The default is its own.
        image_size: The side or (height, width) at which a backbone sees a picture; by default 224.
        input, batch_size, image_column, pixel_range, prefix: As in `predict`.
        checkpoint, overrides, builder: As in `evaluate`.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        The table's path and its counts. Without `output`, the DataFrame with the further columns
        `embedding` and `error`.

    Raises:
        InputError: There is no such run or backbone, a part of the input is lost, no picture can
            be read, or `output` has embeddings already.
    """
    options = LaunchOptions.from_arguments(locals())
    batch_size = convert(batch_size, BatchSize, "batch_size")
    ranges, is_table = SourceSettings(pixel_range=pixel_range).ranges, Table.adopt(input)
    if output is not None:
        check_free(storage.absolute(output))
    elif not is_table:
        raise InputError("Give an output folder. Only a Spark DataFrame is embedded without one.")
    features: Features
    if isinstance(run_dir, str) and _is_backbone(run_dir):
        if overrides or builder or checkpoint != "best":
            raise InputError(f"{run_dir} is a backbone, so drop checkpoint, builder and --set.")
        size = BACKBONE_SIDE if image_size is None else image_size
        features = backbone_features(run_dir, weights or "pretrained", size)
    elif weights or image_size is not None:
        raise InputError("A run has its own weights and image_size. Drop them, or name a backbone.")
    else:
        features = RunFeatures.of(
            find_trained(*find_run(run_dir, checkpoint, overrides), overrides, builder)
        )
    if is_table:
        input = Table(dataframe=input, image_column=image_column, pixel_range=pixel_range)
    if output is None:
        from dbx_lib.inference.on_spark import with_embeddings

        return with_embeddings(input, features, batch_size, prefix)
    return embed_to_folder(features, input, storage.absolute(output), batch_size, options, ranges)


def _is_backbone(name: str) -> bool:
    """A run folder that is called like one goes first."""
    folder, backbones = storage.absolute(name), get_args(BackboneName)
    if name in backbones:
        return not (storage.is_folder(folder) and checkpoints.list_checkpoints(folder))
    if "/" not in name and not storage.exists(folder):
        raise InputError(f"'{name}' is neither a run nor a backbone. {suggest(name, backbones)}")
    return False
