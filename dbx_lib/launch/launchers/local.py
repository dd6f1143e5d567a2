"""Processes on this machine. It needs neither Spark nor Horovod."""

import threading
from typing import TextIO

from dbx_lib import extras
from dbx_lib.launch.launchers.base import Launcher
from dbx_lib.launch.messages import Rendezvous
from dbx_lib.launch.process import run_rank


class Local(Launcher):
    backend = "tensorflow"
    _threads: tuple[threading.Thread, ...] = ()

    @classmethod
    def require(cls) -> None:
        extras.require("tensorflow")

    @classmethod
    def uses_spark(cls) -> bool:
        return False

    def run(self, rendezvous: Rendezvous, workers: int, log: TextIO) -> None:
        def keep(rank: int) -> None:
            log.write(run_rank(rendezvous, rank))

        threads = [threading.Thread(target=keep, args=(n,), daemon=True) for n in range(workers)]
        for thread in threads:
            thread.start()
        self._threads = tuple(threads)
        for thread in threads:
            thread.join()
        self._threads = ()

    def has_lost_a_rank(self) -> bool:
        return not all(thread.is_alive() for thread in self._threads)
