"""A rank's side of being watched: it shows that it is getting on, and learns when to stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Listener = Callable[[Any], None]


def ignore(report: object) -> None:
    pass


class Heartbeat:
    """A `DriverConnection` carries it to the driver. Without one, nobody listens."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.report: Listener = ignore
        self.announce: Callable[[], None] = lambda: None
        self.last_tick = time.monotonic()
        self.slow_phase = True
        self.watched = False  # whether this rank has promised to tick regularly
        self.waiting = False

    def tick(self, *, slow_phase: bool = False) -> None:
        """Note progress. `slow_phase` allows the next step longer, as for tracing a graph."""
        changed = slow_phase != self.slow_phase
        self.last_tick, self.slow_phase = time.monotonic(), slow_phase
        if changed:  # at once, or a rank that froze now would be given a slow phase's time-out
            self.announce()

    @contextlib.contextmanager
    def with_peers(self) -> Iterator[None]:
        """Mark work that ends only if every rank joins it, so that a stall is blamed on others."""
        before, self.waiting = self.waiting, True
        self.tick(slow_phase=self.slow_phase)
        try:
            yield
        finally:
            self.waiting = before
            self.tick(slow_phase=self.slow_phase)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Mark work that promises to tick regularly, after a start that may be slow."""
        self.tick(slow_phase=True)
        self.watched = True
        try:
            yield
        finally:
            self.watched = False

    @contextlib.contextmanager
    def reporting_to(self, listener: Listener) -> Iterator[None]:
        """For a process that is its own driver."""
        before, self.report = self.report, listener
        try:
            yield
        finally:
            self.report = before


heartbeat = Heartbeat()  # a process is one rank


@contextlib.contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Turn SIGTERM and the first Ctrl-C into a request to stop. A further Ctrl-C interrupts."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        # Schedulers repeat SIGTERM, to the process and to its group; only a person insists.
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
