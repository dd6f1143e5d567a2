"""`dbx_lib.data.load`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dbx_lib.config import document
from dbx_lib.config.schema import convert, to_plain
from dbx_lib.tools.datasets import DatasetRequest, open_dataset

if TYPE_CHECKING:
    import tensorflow as tf


def load(
    source: Any,
    *,
    image_size: int | Sequence[int],
    global_batch_size: int,
    training: bool = False,
    augment: Sequence[Any] = (),
    loader: Mapping[str, Any] | None = None,
    seed: int = 0,
    initial_epoch: int = 0,
    task: str | Mapping[str, Any] | None = None,
    classes_from: Any = None,
    work_dir: str | os.PathLike[str] | None = None,
    bands: str | Sequence[int] | None = None,
    tiles: bool | Mapping[str, Any] | None = None,
) -> "tf.data.Dataset":
    """Open any source as this rank's `tf.data.Dataset`, for a training loop of your own.

    Every rank must call it, since rank 0 indexes the data for all.

    Example:
        train = dbx_lib.data.load(source, image_size=64, global_batch_size=32, training=True)

    Args:
        source: The data, in any form that an experiment's `train_data` takes.
        training: Shuffle and augment each pass anew. Otherwise each example comes once, in order.
        initial_epoch: The epoch whose order the first pass has, for a loop that resumes.
        classes_from: The training data set, whose classes, bands and range this one takes.
        work_dir: A folder that every rank sees, for the snapshot of a table.
        image_size, global_batch_size, augment, loader, seed, task: As in an experiment.
        bands, tiles: As in an experiment.

    Returns:
        Batches of float32 pixels (0 to 255) and int32 labels. The data set also has the
        attributes `steps_per_epoch`, `num_examples`, `class_names` and `skipped`.

    Raises:
        InputError: The data or an argument is wrong.
    """
    arguments = to_plain(dict(locals()))
    del arguments["classes_from"]
    request = convert(document.expand_variables(arguments), DatasetRequest, "")
    return open_dataset(request, classes_from)
