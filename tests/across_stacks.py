"""A user's way off Runtime 15.4. It needs two environments, so only `make test-stacks` runs it."""

import contextlib
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest

from tests import runs

pytestmark = pytest.mark.cluster

LATER = Path(__file__).parents[1] / ".venv-dbr17/bin"


def test_a_run_begun_under_horovod_ends_on_dbr17_as_if_it_had_stayed(tmp_path):
    model = {"name": "pspnet", "backbone": "resnet18", "width": 0.125, "head_channels": 8}
    model |= {"dropout": 0, "sync_batch_norm": True}
    optimizer = {"name": "adamw", "learning_rate": 0.001, "epsilon": 0.01, "schedule": "cosine"}
    keys = {"model": model, "optimizer": optimizer, "ema": True, "image_size": 32, "epochs": 2}
    experiment = runs.tiny_experiment(tmp_path, **keys)
    file = runs.save_yaml(experiment, tmp_path / "experiment.yaml")
    on_dbr17 = {"PATH": os.pathsep.join([str(LATER), os.environ["PATH"]])}

    def train(folder, launcher, *more, **environment):
        where = ["--run-dir", folder, "--workers", 2, "--launcher", launcher]
        return runs.Command("train", file, *where, *more, **environment)

    begun = train("moved", "horovod-spark", "--max-steps", 7).finish()
    shutil.copytree("moved", "stayed")
    ended = (moved := train("moved", "spark-barrier", **on_dbr17)).finish()
    train("stayed", "local", "--set", f"mlflow.tracking_uri=sqlite:///{tmp_path}/b.db").finish()

    assert (begun["status"], ended["status"], ended["step"]) == ("paused", "finished", 10)
    assert ended["mlflow_run_id"] == begun["mlflow_run_id"]
    assert runs.largest_difference("moved", "stayed") < 1e-4

    # A workspace's MLflow needs no such step, but an embedded one is still as MLflow 2 made it.
    upgrade = re.search("mlflow db upgrade .*", moved.stderr)[0]
    subprocess.run(shlex.split(upgrade), env=os.environ | on_dbr17, check=True)
    train("moved", "spark-barrier", **on_dbr17).finish()
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        assert store.execute("SELECT status FROM runs").fetchall() == [("FINISHED",)]
        logged = store.execute("SELECT step FROM metrics WHERE key = 'loss' ORDER BY step")
        assert [step for (step,) in logged] == list(range(1, 11))
