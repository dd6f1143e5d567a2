import os
import subprocess
from pathlib import Path

import mlflow
import psutil
import pytest
from mlflow.tracking import fluent

import dbx_lib
from dbx_lib.runs import side_run, tracker
from dbx_lib.runs.mlflow_store import as_name
from dbx_lib.runs.settings import MlflowSettings
from tests import runs
from tests.pictures import write_image_folder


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
    for rank in ("system/rank_0", "system/rank_1"):
        assert 100 < run.data.metrics[f"{rank}/process_memory_megabytes"] < 10_000
        assert 0 < run.data.metrics[f"{rank}/host_memory_percentage"] < 100
    assert not [name for name in run.data.metrics if "gpu" in name]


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


@pytest.fixture
def notebook_store(tmp_path, monkeypatch):
    """MLflow's own store. What `mlflow.set_experiment` sets is undone after the test."""
    monkeypatch.setattr(fluent, "_active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", runs.empty_store(tmp_path, "notebook.db"))


@pytest.mark.short
def test_a_new_run_goes_to_the_notebooks_experiment_and_a_resumed_one_stays(
    in_process, notebook_store, experiment
):
    experiment["mlflow"] = {}
    chosen = mlflow.set_experiment("chosen")
    first = dbx_lib.train(experiment, "run", max_steps=1)
    mlflow.set_experiment("later")
    assert dbx_lib.train(experiment, "run", max_steps=2).mlflow_run_id == first.mlflow_run_id
    assert mlflow.get_run(first.mlflow_run_id).info.experiment_id == chosen.experiment_id


@pytest.mark.short
def test_the_key_comes_before_the_notebooks_experiment_and_that_before_the_name(
    notebook_store, tmp_path, monkeypatch, capsys
):
    def lands_in(**settings):
        with side_run.opened(MlflowSettings(**settings), "by name", "test") as run:
            return run.client.get_experiment(run.run.info.experiment_id).name

    assert lands_in() == "by name"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "404")
    assert lands_in() == "by name" and "lacks the active experiment 404" in capsys.readouterr().err
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", mlflow.create_experiment("by id"))
    assert lands_in() == "by id"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "by variable")
    assert lands_in() == "by variable"
    mlflow.set_experiment("by call")
    assert lands_in() == lands_in(tracking_uri=runs.empty_store(tmp_path)) == "by call"
    assert lands_in(experiment="by key") == "by key"


@pytest.mark.short
def test_class_names_with_any_signs_give_a_whole_run(in_process, experiment, tmp_path, capsys):
    weights = {"bird (young)": 2.0, "cat & dog": 3.0, "cat + dog": 4.0}
    data = write_image_folder(tmp_path / "pets", 6, classes=list(weights))
    experiment |= {"task": "classification", "train_data": data, "validation_data": data}
    experiment |= {"model": {"builder": f"{runs.BUILDERS}:classifier"}, "class_weights": weights}
    dbx_lib.train(experiment, "run", max_steps=1)
    dbx_lib.train(experiment, "run")
    client, (run,) = runs.mlflow_runs(experiment)
    assert run.info.status == "FINISHED" and runs.logged_steps(client, run, "loss") == [1, 2, 3]
    logged = {name: float(run.data.params[as_name(f"class_weights.{name}")]) for name in weights}
    assert logged == weights and "did not take" not in capsys.readouterr().err


def test_parameters_that_a_store_refuses_do_not_cost_the_metrics(
    in_process, experiment, monkeypatch, capsys
):
    monkeypatch.setattr(side_run, "as_name", lambda name: name.replace("seed", "seed?"))
    dbx_lib.train(experiment, "run", max_steps=2)
    client, (run,) = runs.mlflow_runs(experiment)
    assert runs.logged_steps(client, run, "loss") == [1, 2]
    assert "MLflow did not take all the parameters" in capsys.readouterr().err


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
        store = ["--backend-store-uri", runs.empty_store(self.folder, "served.db")]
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
