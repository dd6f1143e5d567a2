"""Work in threads that keeps its order, and runs only a bounded distance ahead."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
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


def read_ahead(
    items: Generator[T, None, None], *, most: int, most_bytes: int, bytes_of: Callable[[T], int]
) -> Generator[T, None, None]:
    """The same items, drawn in a thread that pauses while `most` or `most_bytes` are waiting."""
    waiting, changed = deque[tuple[T, int]](), threading.Condition()
    held_bytes, is_over = 0, False

    def has_room() -> bool:
        return len(waiting) < most and held_bytes < most_bytes

    def draw() -> None:
        nonlocal held_bytes
        try:
            for item in items:
                with changed:
                    waiting.append((item, size := bytes_of(item)))
                    held_bytes += size
                    changed.notify()
                    changed.wait_for(lambda: is_over or has_room())
                    if is_over:
                        return
        finally:
            items.close()
            end()

    def end() -> None:
        nonlocal is_over
        with changed:
            is_over = True
            changed.notify()

    with pool_of(1) as pool:
        drawing = pool.submit(draw)
        try:
            while True:
                with changed:
                    changed.wait_for(lambda: is_over or waiting)
                    if not waiting:
                        break
                    item, size = waiting.popleft()
                    held_bytes -= size
                    changed.notify()
                yield item
        finally:
            end()
        drawing.result()
