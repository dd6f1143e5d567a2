"""`dbx_lib.sample_data`."""

import os
from typing import Annotated

from dbx_lib import storage
from dbx_lib.config.schema import Count, at_most, convert
from dbx_lib.tools.digits import SampleData, TaskType, write_digits


def sample_data(
    folder: str | os.PathLike[str], task: TaskType = "segmentation", *, examples: int = 1600
) -> SampleData:
    """Write pictures of handwritten digits to try things on, unless they are there already.

    Example:
        keys = dbx_lib.sample_data("data", "classification")

    Args:
        folder: Where the pictures go.
        task: Whether to label the digits' pixels, or whole pictures.
        examples: How many to train on. Validation gets an eighth as many, of other handwriting.

    Returns:
        The keys to put into an experiment.

    Raises:
        InputError: scikit-learn is missing, or the folder cannot be written to.
    """
    task = convert(task, TaskType, "task")
    examples = convert(examples, Annotated[Count, at_most(1_000_000)], "examples")
    return write_digits(storage.absolute(folder), task, examples)
