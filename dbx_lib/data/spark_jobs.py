"""Runs a function over many items: as a Spark job if the work is large and Spark is there."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dbx_lib import console, storage
from dbx_lib.compat.pyspark import is_missing_module
from dbx_lib.data.threads import delayed, pool_of
from dbx_lib.errors import InputError, RunError

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext
    from pyspark.sql import SparkSession

T = TypeVar("T")
R = TypeVar("R")

# Below both, a Spark job takes longer to start than the driver takes to do the work.
LARGE_BYTES = 256 * 2**20
LARGE_COUNT = 2000
_THREADS = 8


def is_large(*, count: int, size: int) -> bool:
    return count >= LARGE_COUNT or size >= LARGE_BYTES


@dataclass(frozen=True)
class OnExecutor(Generic[R]):
    """Wraps a function: it sees the driver's stores, and returns our errors for `run_job`."""

    function: Callable[..., R]
    variables: dict[str, str]

    @classmethod
    def of(cls, function: Callable[..., R]) -> "OnExecutor[R]":
        return cls(function, storage.current_settings())

    def __call__(self, *arguments: object) -> R | Exception:
        os.environ.update(self.variables)
        try:
            return self.function(*arguments)
        except (InputError, RunError) as error:
            return error
        except OSError as error:
            return InputError(
                f"A Spark executor failed on a file: {error}. The data and the folder that is "
                "written to must be where every executor can reach them, such as a Volume."
            )

    def pairs(self, *arguments: object, error_key: int) -> Iterator[tuple[Any, object]]:
        """For a generator of keys and values. An error ends it, as the value of `error_key`."""
        pairs, advance = self(*arguments), OnExecutor(lambda pairs: next(pairs, None), {})
        while (pair := advance(pairs)) is not None:
            yield (error_key, pair) if isinstance(pair, Exception) else pair


def as_tasks(context: "SparkContext", items: Sequence[T]) -> "RDD[T]":
    """An RDD with a few tasks for each core, each of neighbouring items."""
    return context.parallelize(items, min(len(items), 4 * context.defaultParallelism))


def run_job(action: Callable[[], Sequence[R | Exception]]) -> list[R]:
    """The results of a Spark action over `OnExecutor`, or its first error."""
    try:
        results = action()
    except Exception as error:
        if is_missing_module(str(error), "dbx_lib"):
            message = "The executors lack dbx-lib. Install it on the whole cluster."
            raise RunError(message) from None
        raise
    values = []
    for result in results:
        if isinstance(result, Exception):
            raise result
        values.append(result)
    return values


@dataclass(frozen=True)
class Parallelizer:
    # Gives the SparkSession: with True at any cost, with False only where Spark is set up.
    find_spark: Callable[[bool], "SparkSession | None"] = lambda required: None

    def context(self, work: str, *, large: bool) -> "SparkContext | None":
        """The SparkContext to do `work` on, or None for this process."""
        session = self.find_spark(False) if large else None
        try:
            context = session.sparkContext if session else None
        except Exception:  # Spark Connect and shared clusters have none
            return None
        if context:
            console.say(f"{work} as a Spark job.")
        return context

    def map(
        self, function: Callable[[T], R], items: Sequence[T], work: str, *, large: bool
    ) -> Iterator[R]:
        """The results in order. They must be small, since the driver gets them all."""
        if context := self.context(work, large=large and len(items) > 1):
            return iter(run_job(as_tasks(context, items).map(OnExecutor.of(function)).collect))
        return in_threads(function, items)


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    with pool_of(_THREADS, wait=True) as pool:
        for future in delayed((pool.submit(function, item) for item in items), 2 * _THREADS):
            yield future.result()
