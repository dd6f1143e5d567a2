"""The time from `dbx-lib train` to the end of its first step."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

from benchmarks.speed.layout import BATCH, CLASSES, SIDE
from benchmarks.speed.own_step import experiment_of
from dbx_lib.experiment.definition import to_record


def seconds_to_first_step(launcher: str, workers: int) -> float:
    """With a new run folder and a new MLflow store, and PSPNet-18's first weights drawn."""
    with tempfile.TemporaryDirectory() as name:
        folder, random, shape = Path(name), np.random.default_rng(0), (4 * BATCH, SIDE, SIDE)
        images = random.integers(0, 256, (*shape, 3), np.uint8)
        np.savez(folder / "data.npz", images=images, labels=images[..., 0] % CLASSES)
        experiment = to_record(experiment_of("pspnet18", BATCH * workers)) | {
            "train_data": {"type": "arrays", "path": "data.npz"},
            "mlflow": {"tracking_uri": "sqlite:///mlflow.db"},
            "reports": {"pictures": False},
        }
        (file := folder / "experiment.yaml").write_text(yaml.safe_dump(experiment))
        where = [f"--run-dir={folder}/run", f"--launcher={launcher}", f"--workers={workers}"]
        command = [sys.executable, "-m", "dbx_lib", "train", str(file), *where, "--max-steps=1"]
        began, said = time.perf_counter(), b""
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            assert process.stdout
            while b"step 1/" not in said:
                if not (more := process.stdout.read(1)):
                    raise RuntimeError(f"{command} made no step:\n{said.decode()}")
                said += more
            seconds = time.perf_counter() - began
            process.communicate()
        return seconds
