"""Tiny experiments, and ways to run them and look at what they left."""

import contextlib
import functools
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import safetensors.numpy
import yaml

from dbx_lib import cli
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.runs.checkpoints import find_checkpoint, list_checkpoints
from dbx_lib.runs.mlflow_store import open_client
from tests.pictures import write_mask_folder

BUILDERS = Path(__file__).with_name("builders.py")
# Java's optimising compiler and parallel collector cost more than a short job gains by them.
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def tiny_experiment(root, builder="segmenter", *, store="mlflow.db", **keys):
    """Five steps an epoch, on numbered scenes."""
    return {
        "task": {"type": "segmentation", "num_classes": 2},
        "model": {"builder": f"{BUILDERS}:{builder}"},
        "image_size": 16,
        "train_data": write_mask_folder(root / "train", 22),
        "validation_data": write_mask_folder(root / "validation", 7, unseen=True),
        "augment": [{"name": "random_flip"}, {"name": "random_scale", "min": 0.6, "max": 1.3}],
        "optimizer": {"name": "adam", "learning_rate": 0.05, "schedule": {"name": "cosine"}},
        "global_batch_size": 4,
        "epochs": 3,
        "reports": {"pictures": False},
        "mlflow": {"experiment": "tests", "tracking_uri": empty_store(root, store)},
    } | keys


def empty_store(folder, name="mlflow.db"):
    """The URI of an MLflow store there: a copy, since MLflow takes up to seconds to make one."""
    if not (file := Path(folder, name)).exists():
        shutil.copy(Path(_first_store().name, "mlflow.db"), file)
    return f"sqlite:///{file}"


@functools.cache
def _first_store():
    folder = tempfile.TemporaryDirectory()
    with contextlib.chdir(folder.name):  # where the default experiment will keep its files
        open_client(f"sqlite:///{folder.name}/mlflow.db")
    return folder


def join_group_of_one(monkeypatch):
    """`train` then joins this process's group, so that nothing is launched."""
    from dbx_lib.launch import membership
    from dbx_lib.launch.worker import Worker

    monkeypatch.setattr(membership, "_worker", Worker())
    monkeypatch.setattr(membership, "_launched", True)
    heartbeat.stop.clear()


def save_yaml(experiment, path):
    path.write_text(yaml.safe_dump(experiment))
    return path


def start_spark(master):
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master(master).config("spark.ui.enabled", "false")
    builder = builder.config("spark.driver.host", "127.0.0.1")
    builder = builder.config("spark.executor.memory", "512m")
    builder = builder.config("spark.executor.extraJavaOptions", JAVA_OPTIONS)
    # Sessions share a JVM, whose own warehouse would hold the files of earlier sessions' tables.
    builder = builder.config("spark.sql.warehouse.dir", str(Path("warehouse").absolute()))
    with mock.patch.dict(os.environ, PYSPARK_PYTHON=sys.executable):
        return builder.getOrCreate()


def command_here(*arguments):
    """What `dbx-lib ... --json` prints, with this process as the driver."""
    with contextlib.redirect_stdout(printed := io.StringIO()):
        cli.main([*map(str, arguments), "--json"])
    return json.loads(printed.getvalue())


class Command:
    """`dbx-lib ... --json`, running."""

    def __init__(self, *arguments, **environment):
        self._errors = Path(f"stderr-{time.monotonic_ns()}.txt").absolute()
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                ["dbx-lib", *map(str, arguments), "--json"],
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | environment,
                start_new_session=True,
            )

    @property
    def stderr(self):
        return self._errors.read_text()

    def until(self, condition):
        def holds():
            assert self.process.poll() is None, self.stderr
            return condition()

        return wait_for(holds)

    def ranks(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in children if "dbx_lib.launch.rank" in " ".join(child.cmdline())]

    def finish(self, status=0):
        output, _ = self.process.communicate()
        assert self.process.returncode == status, self.stderr
        return json.loads(output) if status == 0 else self.stderr


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def saved_steps(run_dir):
    """Of the checkpoints that have a manifest, oldest first."""
    folder = Path(run_dir, "checkpoints")
    names = list_checkpoints(str(run_dir))
    return [int(name.split("-")[1]) for name in names if (folder / name / "manifest.json").exists()]


def weights_of(run_dir, which="last"):
    return safetensors.numpy.load(find_checkpoint(str(run_dir), which).read("model.safetensors"))


def largest_difference(first_run, second_run):
    first, second = weights_of(first_run), weights_of(second_run)
    assert first.keys() == second.keys()
    return max(float(np.abs(first[name] - second[name]).max()) for name in first)


def mlflow_runs(experiment):
    client = open_client(experiment["mlflow"]["tracking_uri"])
    return client, client.search_runs(
        [found.experiment_id for found in client.search_experiments()]
    )


def logged_steps(client, run, key):
    return sorted(metric.step for metric in client.get_metric_history(run.info.run_id, key))
