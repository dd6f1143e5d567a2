"""Has a loader's batches ready as tensors, so that nothing is assembled between two steps."""

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from dbx_lib.data.loading.filling import Arrays
from dbx_lib.data.loading.helpers import borrowed_stream
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.loading.tf_dataset import SpareArrays
from dbx_lib.data.threads import delayed, pool_of
from dbx_lib.specs import Batch
from dbx_lib.training.objective import Tensors

LARGE_BATCH_BYTES = 2**23


class TensorMaker:
    """Copies a loader's batches, for one thread.

    `tf.constant` holds Python's lock while it copies, which for a large batch takes long. NumPy
    does not, and what a `numpy_function` returns becomes a tensor as it is.
    """

    def __init__(self, loader: Loader) -> None:
        layout = loader.filler.layout(mixed=bool(loader.mixings))
        self._spares = [SpareArrays() for _ in layout]
        self._to_gpu = loader.settings.prefetch_to_gpu and tf.config.get_visible_devices("GPU")
        self._waiting = waiting = list[list[np.ndarray]]()

        def take() -> list[tf.Tensor]:
            with tf.device("CPU"):
                return tf.numpy_function(lambda: waiting.pop(), [], [kind for _, kind in layout])

        self._take = tf.function(take, autograph=False).get_concrete_function()

    def __call__(self, batch: Arrays) -> Tensors:
        with tf.device("CPU"):
            if batch.images.nbytes < LARGE_BATCH_BYTES:
                tensors = batch.map(tf.constant)
            else:
                pairs = zip(self._spares, batch.parts, strict=True)
                self._waiting.append([spare.copy(part, part.dtype) for spare, part in pairs])
                tensors = Batch(*self._take())
        if not self._to_gpu:
            return tensors
        with tf.device("GPU"):
            return tensors.map(tf.identity)


def feed(loader: Loader, steps: range, ahead: int = 1) -> Generator[Tensors, None, None]:
    """The batches of `steps`, which count from the run's first and may span epochs."""
    heard, as_tensors = list[str](), TensorMaker(loader)
    batches = borrowed_stream(replace(loader, on_skip=heard.append), steps.start)

    def prepare(stream: Iterator[Arrays]) -> tuple[Tensors, list[str]]:
        heard.clear()
        return as_tensors(next(stream)), heard.copy()

    with pool_of(1) as pool:
        for future in delayed((pool.submit(prepare, batches) for _ in steps), ahead):
            tensors, problems = future.result()
            for problem in problems:  # only now, so that a checkpoint counts those that it has met
                loader.on_skip(problem)
            yield tensors
