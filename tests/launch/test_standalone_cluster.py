"""A Spark master with two workers, whose executors have their own folder and environment."""

import os
import shutil
import subprocess
import threading
from pathlib import Path

import psutil
import pyspark
import pytest

import dbx_lib
from dbx_lib.compat.pyspark import task_slots
from dbx_lib.launch import launchers
from tests import runs, stack

pytestmark = [pytest.mark.cluster, pytest.mark.release]


def kill_tree(process):
    if process.poll() is None:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
            if member.is_running():
                member.kill()
    process.wait()


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    home, port = Path(pyspark.__file__).parent, str(runs.free_port())
    master = f"spark://127.0.0.1:{port}"
    environment = {name: os.environ[name] for name in ("PATH", "JAVA_HOME") if name in os.environ}
    environment |= {"SPARK_HOME": str(home), "SPARK_LOCAL_IP": "127.0.0.1"}

    def daemon(kind, *arguments):
        folder = tmp_path_factory.mktemp("machine")
        options = ["--host", "127.0.0.1", "--webui-port", "0", *arguments]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [home / "bin/spark-class", f"org.apache.spark.deploy.{kind}", *options],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
            )
        runs.wait_for(lambda: "Successfully started" in (folder / "log").read_text())
        return process

    daemons = [daemon("master.Master", "--port", port)]
    try:
        for _ in range(2):
            daemons.append(daemon("worker.Worker", "-c", "1", "-m", "1g", "-d", "work", master))
        session = runs.start_spark(master)
        runs.wait_for(lambda: task_slots(session.sparkContext) == 2)
        yield daemons[1:]
        session.stop()
    finally:
        for process in daemons:
            kill_tree(process)


def test_both_spark_launchers_train_from_the_drivers_files_and_variables(
    machines, monkeypatch, capsys
):
    experiment = runs.tiny_experiment(Path(), model={"builder": "nets.py:without_dropout"})
    shutil.copy(runs.BUILDERS, "nets.py")
    monkeypatch.setenv("SCENES", "train")
    experiment["train_data"]["images"] = "${env:SCENES}/images"

    first = dbx_lib.train(experiment, "run", workers=2, max_steps=7)
    assert f"Using the launcher {stack.SPARK_LAUNCHER}, because" in capsys.readouterr().err
    last = dbx_lib.train(experiment, "run", workers=2, launcher="spark-barrier")

    assert (first.status, first.step, last.status, last.step) == ("paused", 7, "finished", 15)
    assert last.metrics["val_examples"] == 7
    assert last.metrics["val_miou"] > first.metrics["val_miou"] > 0


def test_a_run_goes_on_with_fewer_workers_when_a_machine_is_lost(machines, tmp_path, monkeypatch):
    monkeypatch.setattr(launchers, "REGISTRATION_SECONDS", 2.0)
    experiment = runs.tiny_experiment(tmp_path, epochs=40)

    def lose_a_machine():
        runs.wait_for(lambda: runs.saved_steps(tmp_path / "run"))
        kill_tree(machines[1])

    threading.Thread(target=lose_a_machine, daemon=True).start()
    result = dbx_lib.train(
        experiment,
        tmp_path / "run",
        workers=2,
        min_workers=1,
        max_restarts=2,
        launcher="spark-barrier",
    )
    assert (result.status, result.step, result.workers) == ("finished", 200, 1)
    client, (run,) = runs.mlflow_runs(experiment)
    assert runs.logged_steps(client, run, "loss") == list(range(1, 201))
