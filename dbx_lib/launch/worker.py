"""The Worker: a rank's place in its group, and the collectives that every back end offers.

A back end supplies one operation, a sum. Everything else is built on it here, so all launchers
behave alike.
"""

import math
import pickle
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import tensorflow as tf

from dbx_lib.launch.heartbeat import heartbeat

T = TypeVar("T")
Sum = Callable[[tf.Tensor, str], tf.Tensor]  # a back end's, of a flat tensor and its name

BUCKET_ELEMENTS = 2**22
_SMALL_ELEMENTS = 4096
# By name, since the tensor itself would keep its graph alive.
_last_sums: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()


def plan_buckets(shapes: Sequence[tuple[str, int]], limit: int) -> list[list[int]]:
    """Group tensors, given as (dtype, size), into messages of one dtype and about `limit` size."""
    buckets: list[list[int]] = []
    filling: dict[str, tuple[list[int], int]] = {}
    for index, (dtype, size) in enumerate(shapes):
        bucket, held = filling.get(dtype, ([], 0))
        if not bucket or held + size > limit:
            bucket, held = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[dtype] = (bucket, held + size)
    return buckets


class Buckets:
    """Many tensors as a few flat ones, since each message between workers has a cost of its own.

    `split` undoes the last `join`. It keeps only shapes, so each can be in its own graph.
    """

    def join(self, tensors: object) -> list[tf.Tensor]:
        """`tensors` may be nested, and may hold `None`."""
        present = [tensor for tensor in tf.nest.flatten(tensors) if tensor is not None]
        self._is_present = tf.nest.map_structure(lambda tensor: tensor is not None, tensors)
        self._shapes = [tensor.shape for tensor in present]
        self._plan = plan_buckets([(t.dtype.name, _size_of(t)) for t in present], BUCKET_ELEMENTS)
        return [tf.concat([tf.reshape(present[i], [-1]) for i in b], axis=0) for b in self._plan]

    def split(self, flats: Sequence[tf.Tensor]) -> Any:
        found = {}
        for bucket, flat in zip(self._plan, flats, strict=True):
            pieces = tf.split(flat, [self._shapes[i].num_elements() for i in bucket])
            for i, piece in zip(bucket, pieces, strict=True):
                found[i] = tf.reshape(piece, self._shapes[i])
        in_order = (found[i] for i in range(len(found)))
        return tf.nest.map_structure(lambda has: next(in_order) if has else None, self._is_present)


def _size_of(tensor: tf.Tensor) -> int:
    if not tensor.shape.is_fully_defined():
        raise ValueError(
            f"all_reduce got the shape {tensor.shape}, which may differ between ranks. "
            "Reduce the unknown axes first, or fix them with tf.ensure_shape."
        )
    return int(tensor.shape.num_elements())


def sum_key(tensor: tf.Tensor, name: str) -> int:
    """The number by which a back end matches one rank's sum with the others'."""
    return zlib.crc32(f"{name} {tensor.dtype.name} {tensor.shape[0]}".encode()) >> 1


class Worker:
    """One process of a group, as `dbx_lib.current_worker()` returns it.

    Every rank must call the same methods in the same order, or the others wait for it.

    Example:
        if dbx_lib.current_worker().rank == 0:
            model.save("model.keras")

    Attributes:
        rank: This process's number in the group, counted from 0.
        size: How many processes the group has.
        local_rank: This process's number among those on its own machine.
        local_size: How many of the group's processes that machine has.
    """

    def __init__(
        self,
        *,
        rank: int = 0,
        size: int = 1,
        local_rank: int = 0,
        local_size: int = 1,
        add_up: Sum | None = None,
    ) -> None:
        self.rank, self.size, self.local_rank, self.local_size = rank, size, local_rank, local_size
        self._add_up = add_up
        self._zero = tf.Variable(0.0, trainable=False)

    def __repr__(self) -> str:
        return f"Worker(rank={self.rank}, size={self.size}, local_rank={self.local_rank})"

    def all_reduce(self, tensors: object, *, name: str = "sum") -> Any:
        """Add up tensors over all ranks. It works eagerly and in a `tf.function`, but not in XLA.

        Example:
            total, count = worker.all_reduce((tf.reduce_sum(losses), tf.size(losses)))

        Args:
            tensors: A tensor, or nested lists, tuples and dicts of them. `None` stays `None`.
            name: A label by which the ranks match this sum. It must be the same on all of them.

        Returns:
            The same structure, with each tensor's sum, on every rank.

        Raises:
            ValueError: A tensor's shape is not static, so it may differ between the ranks.
        """
        own = tf.nest.map_structure(lambda t: t if t is None else tf.convert_to_tensor(t), tensors)
        if self.size == 1:
            return own
        buckets = Buckets()
        flats = enumerate(buckets.join(own))
        return buckets.split([self._sum_in_order(flat, f"{name}.{n}") for n, flat in flats])

    def broadcast(self, value: object, *, root: int = 0) -> Any:
        """Send one rank's Python value to all ranks. It does not work in a `tf.function`.

        Example:
            seed = worker.broadcast(random.randrange(1000))

        Args:
            value: Anything that can be pickled. Only the root's value is used.
            root: The rank that sends.

        Returns:
            The root's value, on every rank.
        """
        if self.size == 1:
            return value
        content = cloudpickle.dumps(value) if self.rank == root else b""
        with tf.device("CPU"):
            length = int(self.all_reduce(np.int64(len(content)), name="broadcast.length"))
            words = _as_words(content, length)
            for start in range(0, len(words), BUCKET_ELEMENTS):
                part = words[start : start + BUCKET_ELEMENTS]
                part[:] = self.all_reduce(part, name="broadcast").numpy()
        return value if self.rank == root else pickle.loads(words.data)

    def gather(self, value: T) -> list[T]:
        """Collect a Python value from each rank. It does not work in a `tf.function`.

        Example:
            hosts = worker.gather(socket.gethostname())

        Args:
            value: Anything small that can be pickled.

        Returns:
            The values in the order of the ranks, on every rank.
        """
        if self.size == 1:
            return [value]
        content = cloudpickle.dumps(value)
        with tf.device("CPU"):
            lengths = len(content) * (np.arange(self.size, dtype=np.int64) == self.rank)
            longest = int(self.all_reduce(lengths, name="gather.length").numpy().max())
            own = _as_words(content, longest)
            rows = np.zeros((self.size, len(own)), own.dtype)
            rows[self.rank] = own
            rows = self.all_reduce(rows, name="gather").numpy()
        return [pickle.loads(row.tobytes()) for row in rows]

    def _sum_in_order(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        assert self._add_up is not None
        if tf.executing_eagerly():
            with heartbeat.with_peers():
                return self._add_up(tensor, name)
        if tensor.shape[0] <= _SMALL_ELEMENTS:
            # Or the graph optimiser may run a collective of constants itself, once and too early.
            tensor += tf.cast(self._zero, tensor.dtype)
        # A graph runs independent operations in any order; NCCL hangs unless all ranks agree.
        graph = tensor.graph
        last = [graph.get_tensor_by_name(_last_sums[graph])] if graph in _last_sums else []
        with tf.control_dependencies(last):
            total = self._add_up(tensor, name)
        _last_sums[graph] = total.name
        return total


def _as_words(content: bytes, length: int) -> np.ndarray:
    """`content`, padded to `length` bytes, as integers: adding zeros to those changes no bit."""
    words = np.zeros(math.ceil(length / 8), np.int64)
    words.view(np.uint8)[: len(content)] = np.frombuffer(content, np.uint8)
    return words
