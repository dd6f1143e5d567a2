"""Turns running out of memory into an error that names what helps, and that nothing restarts."""

import contextlib
from collections.abc import Iterator

from dbx_lib.compat.tensorflow import memory_failure
from dbx_lib.errors import RunError

EVALUATION_ADVICE = (
    "Set a smaller evaluation.global_batch_size. By default it is the size of one training pass."
)
PREDICTION_ADVICE = "Lower --batch-size, which is batch_size in Python."


def uses_gpu() -> bool:
    import tensorflow as tf  # late, since the driver imports this module

    return bool(tf.config.get_visible_devices("GPU"))


@contextlib.contextmanager
def advising_on_memory(work: str, advice: str) -> Iterator[None]:
    """Also a decorator. The failure may abort a sum, and would then pass for a lost peer."""
    try:
        yield
    except Exception as error:
        if (cause := memory_failure(error)) is None:
            raise
        raise RunError(
            f"{'The GPU' if uses_gpu() else 'A worker'} ran out of memory in {work}. {advice}\n"
            f"TensorFlow says: {cause}"
        ) from error
