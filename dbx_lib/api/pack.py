"""`dbx-lib pack`."""

import os
from collections.abc import Sequence

from dbx_lib.experiment.definition import ExperimentLike, load_experiment
from dbx_lib.tools.pack.packing import PackedData, PackRequest, pack_experiment
from dbx_lib.tools.pack.shards import Format


def pack(
    experiment: ExperimentLike,
    output: str | os.PathLike[str],
    *,
    format: Format = "parquet",
    shards: int | None = None,
    resize: int | tuple[int, int] | None = None,
    shorter_side: int | None = None,
    lossless: bool = False,
    overrides: Sequence[str] = (),
) -> PackedData:
    """Rewrite an experiment's data as evenly sized, shuffled shards.

    Example:
        keys = dbx_lib.pack("pets.yaml", "data/packed", shorter_side=256)

    Args:
        output: The folder that gets a new folder for each split.
        format: The shards' file format.
        shards: How many files each split gets. The default is one for each 128 MiB.
        resize: Resize every picture to exactly this size, or to this height and width.
        shorter_side: Shrink larger pictures in proportion, until their shorter side is this long.
        lossless: Save a resized JPEG as a PNG, and not as a JPEG again.
        experiment, overrides: As in `train`.

    Returns:
        The keys to put into the experiment in place of its sources.

    Raises:
        InputError: The data is wrong, or a split's folder is in use. Nothing is overwritten.
    """
    request = PackRequest.from_arguments(locals())
    return pack_experiment(load_experiment(experiment, overrides), request)
