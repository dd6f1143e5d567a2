"""Work in threads that keeps its order, and runs only a bounded distance ahead."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def pool_of(threads: int, *, wait: bool = False) -> Iterator[ThreadPoolExecutor]:
    """Leaving it cancels what has not begun, and with `wait` waits for the rest."""
    pool = ThreadPoolExecutor(threads, "dbx-lib-loader")
    try:
        yield pool
    finally:
        pool.shutdown(wait=wait, cancel_futures=True)


def delayed(items: Iterable[T], ahead: int) -> Iterator[T]:
    """Each item only once `ahead` more have been drawn, and so set going."""
    pending: deque[T] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > ahead:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def in_groups(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while group := list(itertools.islice(items, size)):
        yield group
