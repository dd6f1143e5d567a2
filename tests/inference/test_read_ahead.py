"""Prediction decodes ahead of the model, but only so far."""

import contextlib
import itertools
import threading
import time

import pytest

from dbx_lib.data.threads import read_ahead
from tests import runs


@pytest.mark.parametrize(("size", "ahead"), [(1, 8), (40, 3), (1000, 1)])
def test_it_runs_ahead_by_a_batch_or_by_the_bytes_and_ends_when_closed(size, ahead):
    drawn, closed = [], threading.Event()

    def numbers():
        try:
            for number in itertools.count():
                drawn.append(number)
                yield number
        finally:
            closed.set()

    ready = read_ahead(numbers(), most=8, most_bytes=100, bytes_of=lambda _: size)
    with contextlib.closing(ready):
        assert list(itertools.islice(ready, 20)) == list(range(20))
        runs.wait_for(lambda: len(drawn) >= 20 + ahead, seconds=30)
        time.sleep(0.05)
        assert len(drawn) == 20 + ahead
    assert closed.wait(30)


def test_an_error_comes_after_the_items_before_it():
    def failing():
        yield from "ab"
        raise OSError("The store is gone.")

    ready = read_ahead(failing(), most=8, most_bytes=100, bytes_of=len)
    assert [next(ready), next(ready)] == ["a", "b"]
    with pytest.raises(OSError, match="gone"):
        next(ready)
