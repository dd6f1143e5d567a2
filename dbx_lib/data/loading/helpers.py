"""A rank's training batches from helper processes, so that Python's lock limits no loader."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection

import cloudpickle
import fsspec
import numpy as np

from dbx_lib import console
from dbx_lib.data.loading.filling import Arrays
from dbx_lib.data.loading.helper_process import Division, Orders, Report, divide, map_ring
from dbx_lib.data.loading.loader import Loader, Step
from dbx_lib.errors import first_line

_PROGRAM = "from dbx_lib.data.loading.helper_process import main; main()"
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Or the memory of each picture goes back to the system, and is faulted in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}
_ENDING_SECONDS = 2
_STEPS_WORTH_A_RESTART = 100  # helpers that fail sooner would fail again
_IN_THREADS = "It goes on in threads, with the same batches, as it does with loader.processes: 0."


class _HelperError(Exception):
    pass


def borrowed_stream(loader: Loader, first_step: int) -> Generator[Arrays, None, None]:
    """Epoch after epoch. Each batch is valid only until the next is asked for."""
    return loader.reported(_steps(loader, first_step))


def _steps(loader: Loader, step: int) -> Generator[Step, None, None]:
    """Where a helper fails, the rank makes that step, and so meets any fault of the data itself."""
    division = divide(loader)
    while True:
        first, failure = step, None
        if division:
            try:
                with _started(loader, division, step) as steps:
                    for found in steps:
                        yield found
                        step += 1
            except _HelperError as error:
                failure = f"The loader's helper processes have stopped. {error}"
        alone = loader.steps(*divmod(step, loader.order.steps_per_epoch), goes_on=True)
        with contextlib.closing(alone):
            yield next(alone)
            if step - first < _STEPS_WORTH_A_RESTART:
                if failure:
                    console.warn(f"{failure} {_IN_THREADS}")
                yield from alone
        console.warn(f"{failure} New ones go on, with the same batches.")
        step += 1


@contextlib.contextmanager
def _started(loader: Loader, division: Division, first_step: int) -> Iterator[Iterator[Step]]:
    with contextlib.ExitStack() as stack:
        try:
            line, far = map(stack.enter_context, multiprocessing.Pipe())
            stack.callback(os.close, memory := os.memfd_create("dbx-lib-batches"))
            ring = map_ring(memory, loader, division.ring_length)
            cache = None if loader.cache is None else loader.cache.descriptor
            whole, *parts = (
                replace(one, cache=None, on_skip=print) for one in (loader, *division.parts)
            )
            division = division._replace(parts=parts)
            orders = Orders(whole, division, first_step, memory, cache, fsspec.config.conf)
            paths = os.pathsep.join(map(os.path.abspath, sys.path))
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(os.getpid()), str(far.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": paths},
                pass_fds=[far.fileno(), memory, *([] if cache is None else [cache])],
                start_new_session=True,
            )
            stack.callback(_end, process, os.getpid())
            far.close()
            line.send_bytes(cloudpickle.dumps(orders))
        except Exception as error:
            raise _HelperError(f"They cannot start: {first_line(error)}.") from None
        yield _received(line, ring)


def _received(line: Connection, ring: list[Arrays]) -> Iterator[Step]:
    for batch in itertools.cycle(ring):
        try:
            report: Report = line.recv()
        except (OSError, EOFError):
            raise _HelperError("One of them has died.") from None
        if report.failure:
            raise _HelperError(report.failure)
        if report.output:
            console.say(report.output.rstrip("\n"))
        yield Step(batch, report.problems)
        with contextlib.suppress(OSError):  # the next report tells
            line.send_bytes(b"")


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() != owner:  # a fork of the rank is tidying up
        return
    try:
        process.communicate(b"end", _ENDING_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Passes:
    """Epochs for a caller who asks for one at a time, from a stream that runs on between them."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._waiting: dict[int, Generator[Arrays, None, None]] = {}  # one, by its next epoch

    def borrowed(self, epoch: int) -> Generator[Arrays, None, None]:
        """Each batch is valid only until the next is asked for."""
        if divide(self.loader) is None:  # threads start at once, and see what the caller changes
            yield from self.loader.training_batches(epoch)
            return
        steps = self.loader.order.steps_per_epoch
        stream = self._waiting.pop(epoch, None) or borrowed_stream(self.loader, epoch * steps)
        with contextlib.ExitStack() as stack:
            stack.callback(stream.close)
            for _ in range(steps - 1):
                yield next(stream)
            last = next(stream).map(np.copy)
            # Before the last batch, since Keras counts the steps and never asks for the end.
            stack.pop_all()
        self._waiting = {epoch + 1: stream}
        yield last
