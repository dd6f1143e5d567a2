"""Opens a run's model in the calling process."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dbx_lib import extras
from dbx_lib.driver.addresses import find_run
from dbx_lib.experiment.changes import FoundBuilder
from dbx_lib.reports.result import Result
from dbx_lib.runs.checkpoints import find_checkpoint

if TYPE_CHECKING:
    import keras


def load_model(
    run_dir: str | os.PathLike[str] | Result,
    checkpoint: str = "best",
    *,
    builder: str | Callable[..., Any] | None = None,
) -> "keras.Model":
    """Open a checkpoint's model in this process.

    Example:
        logits = dbx_lib.load_model("runs/pets")(pictures)

    Args:
        run_dir, checkpoint: As in `evaluate`.
        builder: The function that built a model with layers of your own. A checkpoint has no code.

    Returns:
        A model that returns logits. It takes the run's `image_size` and `bands` (by default
        RGB), from 0 to 255.

    Raises:
        InputError: The run has no such checkpoint, or the model needs the `builder` that it was
            trained with.
    """
    found = find_checkpoint(*find_run(run_dir, checkpoint))
    extras.require("tensorflow")
    from dbx_lib.inference.stored_model import open_model

    return open_model(found, FoundBuilder.of(builder, found) if builder else None)
