"""Stands in for Databricks' HorovodRunner, by its documented contract.

`main` goes by cloudpickle to separate processes that have neither the caller's working folder nor
its environment. Their output is hidden, and only rank 0's result comes back. It uses MPI where
Horovod was built with it, as the real one does.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle

_RANK = """
import os, pickle, cloudpickle
main, kwargs = pickle.load(open("main.pkl", "rb"))
result = main(**kwargs)
if os.environ.get("HOROVOD_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "0":
    open("result.pkl", "wb").write(cloudpickle.dumps(result))
"""


class HorovodRunner:
    def __init__(self, *, np, driver_log_verbosity="log_callback_only"):
        if np == 0:
            raise ValueError("np must not be 0")
        self._count = abs(np)

    def run(self, main, **kwargs):
        kept = ("PATH", "HOME", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "main.pkl").write_bytes(cloudpickle.dumps((main, kwargs)))
            Path(folder, "rank.py").write_text(_RANK)
            hosts = ["-np", str(self._count), "-H", f"localhost:{self._count}"]
            ended = subprocess.run(
                ["horovodrun", *hosts, "--network-interface", "lo", sys.executable, "rank.py"],
                cwd=folder,
                env={name: os.environ[name] for name in kept if name in os.environ},
                capture_output=True,
                text=True,
            )
            if ended.returncode:
                raise RuntimeError(f"The Horovod job failed:\n{ended.stderr[-2000:]}")
            return pickle.loads(Path(folder, "result.pkl").read_bytes())
