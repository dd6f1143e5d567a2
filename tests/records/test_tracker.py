import os
import subprocess
from pathlib import Path

import mlflow
import psutil
import pytest

import dbx_lib
from dbx_lib.runs import tracker
from tests import runs


@pytest.mark.cluster
def test_d25_the_notebooks_run_is_used_and_left_open(experiment, tmp_path, monkeypatch):
    client, _ = runs.mlflow_runs(experiment)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", experiment["mlflow"]["tracking_uri"])
    with mlflow.start_run() as active:
        mlflow.log_param("seed", "the notebook's own")
        result = dbx_lib.train(experiment | {"mlflow": {}}, tmp_path / "run", workers=2)
        (run,) = runs.mlflow_runs(experiment)[1]
        assert result.mlflow_run_id == run.info.run_id == active.info.run_id
        assert mlflow.active_run().info.run_id == run.info.run_id
        assert run.info.status == "RUNNING"
    assert runs.logged_steps(client, run, "loss") == list(range(1, 16))
    assert runs.logged_steps(client, run, "val_miou") == [5, 10, 15]


def test_a_second_run_folder_does_not_mix_its_curves_into_the_notebooks_run(
    in_process, experiment, tmp_path, monkeypatch
):
    client, _ = runs.mlflow_runs(experiment)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", experiment["mlflow"]["tracking_uri"])
    with mlflow.start_run() as active:
        first, second = (dbx_lib.train(experiment | {"epochs": 1}, name) for name in "ab")
    assert first.mlflow_run_id == active.info.run_id
    child = client.get_run(second.mlflow_run_id)
    assert child.data.tags["mlflow.parentRunId"] == active.info.run_id
    assert child.info.status == "FINISHED"


def test_the_embedded_store_is_found_again_from_another_folder(
    in_process, experiment, tmp_path, monkeypatch
):
    del experiment["mlflow"]
    first = dbx_lib.train(experiment, tmp_path / "run", max_steps=1)
    assert Path("mlflow.db").exists()
    monkeypatch.chdir(tmp_path)
    assert dbx_lib.train(experiment, tmp_path / "run").mlflow_run_id == first.mlflow_run_id
    assert not Path("mlflow.db").exists()


def test_a_store_that_refuses_us_is_the_users_error(experiment):
    experiment["mlflow"]["tracking_uri"] = "nosuch://store"
    with pytest.raises(dbx_lib.InputError, match=r"mlflow.tracking_uri"):
        dbx_lib.train(experiment, "run")


class Server:
    def __init__(self, folder):
        self.port, self.folder, self.process = runs.free_port(), folder, None

    def start(self):
        store = ["--backend-store-uri", f"sqlite:///{self.folder}/served.db"]
        address = ["--host", "127.0.0.1", "--port", str(self.port), "--workers", "1"]
        self.process = subprocess.Popen(["mlflow", "server", *store, *address], cwd=self.folder)
        runs.wait_for(self.answers)

    def answers(self):
        import requests

        try:
            return requests.get(f"http://127.0.0.1:{self.port}/health", timeout=5).ok
        except requests.RequestException:
            return False

    def stop(self):
        for member in psutil.Process(self.process.pid).children(recursive=True):
            member.kill()
        self.process.kill()
        self.process.wait()
        runs.wait_for(lambda: not self.answers())


@pytest.mark.cluster
def test_an_outage_stops_nothing_and_loses_nothing_and_no_password_is_kept(
    in_process, experiment, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server, run_dir = Server(tmp_path), tmp_path / "run"
    experiment["mlflow"]["tracking_uri"] = f"http://me:hunter2secret@127.0.0.1:{server.port}"
    server.start()
    try:
        first = dbx_lib.train(experiment, run_dir, max_steps=3)
        server.stop()
        with monkeypatch.context() as patch:
            patch.setitem(tracker._CLOSE_SECONDS, "KILLED", 0.5)
            assert dbx_lib.train(experiment, run_dir, max_steps=7).step == 7

        # Down while the run trains, and back only as it ends.
        close = tracker.Tracker.close
        monkeypatch.setattr(tracker.Tracker, "close", lambda *a: (server.start(), close(*a)))
        last = dbx_lib.train(experiment, run_dir)

        client, (run,) = runs.mlflow_runs(experiment)
        assert first.mlflow_run_id == last.mlflow_run_id == run.info.run_id
        assert run.info.status == "FINISHED"
        assert runs.logged_steps(client, run, "loss") == list(range(1, 16))
    finally:
        if server.process.poll() is None:
            server.stop()
    errors = capsys.readouterr().err
    assert "will catch up" in errors
    assert list(tmp_path.glob("mlartifacts/**/experiment.yaml"))
    kept = [path.read_bytes() for path in tmp_path.rglob("*") if os.path.isfile(path)]
    assert not any(b"hunter2secret" in content for content in [*kept, errors.encode()])
