"""Has the next batch decoded while the model works, within a bound on the memory that waits."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import TypeVar

from dbx_lib.data.parallel.threads import pool_of

T = TypeVar("T")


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
