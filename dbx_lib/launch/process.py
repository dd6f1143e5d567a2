"""Starts a rank as a child process: TensorFlow joins a group only once, and keeps its memory."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from dbx_lib.launch.messages import Rendezvous

_LOG_TAIL_BYTES = 20_000


def run_rank(rendezvous: Rendezvous, rank: int, gpus: Sequence[str] = ()) -> str:
    """Wait for the rank to end. If it ends badly, return how, with its last native output."""
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    with tempfile.TemporaryFile() as log:
        code = subprocess.run(
            [sys.executable, "-P", "-c", "from dbx_lib.launch.rank import main; main()"],
            input=pickle.dumps((rendezvous, rank, list(gpus))),
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONPATH": paths},
            start_new_session=True,  # Ctrl-C is for the driver, which asks for a checkpoint
        ).returncode
        log.seek(max(0, log.tell() - _LOG_TAIL_BYTES))
        tail = log.read().decode(errors="replace").strip()
    if code == 0:
        return ""
    ending = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
    return f"Rank {rank} {ending}.\n{tail}".strip() + "\n"
