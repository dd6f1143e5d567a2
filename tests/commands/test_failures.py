"""Signals, lost processes, rivals and errors, against real runs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import dbx_lib
from tests import runs

pytestmark = pytest.mark.cluster


class SlowRun:
    """A run that takes its time until it is released, and so can be interrupted."""

    def __init__(self, root, epochs):
        keys = {"epochs": epochs, "checkpoint": {"every_epochs": 2}}
        self.experiment = runs.tiny_experiment(root, "held", **keys)
        self.file = runs.save_yaml(self.experiment, root / "slow.yaml")
        self._brake, self.folder, self._commands = root / "brake", root / "run", []
        self._brake.touch()

    def start(self, *arguments):
        arguments = ["train", self.file, "--run-dir", self.folder, *arguments]
        brake = {"TEST_SLOW": str(self._brake), "TEST_SLOW_SECONDS": "0.1"}
        self._commands.append(runs.Command(*arguments, **brake))
        return self._commands[-1]

    def in_progress(self, *arguments):
        command = self.start(*arguments)
        command.until(lambda: "Epoch " in command.stderr and runs.saved_steps(self.folder))
        return command

    def release(self):
        self._brake.unlink()

    def status(self):
        (run,) = runs.mlflow_runs(self.experiment)[1]
        return run.info.status

    def stop_all(self):
        for command in self._commands:
            command.process.kill()


@pytest.fixture
def slow(request, tmp_path):
    run = SlowRun(tmp_path, epochs=getattr(request, "param", 300))
    yield run
    run.stop_all()


def all_end(processes):
    return runs.wait_for(lambda: not any(runs.is_running(p.pid) for p in processes), 30)


@pytest.mark.parametrize("slow", [30], indirect=True)  # fewer epochs, since it runs to its end
def test_a_run_survives_signals_and_kills_and_ends_like_an_unbroken_one(slow):
    command = slow.in_progress("--workers", 2, "--launcher", "spark-barrier")
    os.killpg(command.process.pid, signal.SIGTERM)
    paused = command.finish()
    assert (paused["status"], slow.status()) == ("paused", "KILLED")
    assert runs.saved_steps(slow.folder)[-1] == paused["step"]

    command = slow.in_progress("--workers", 2)
    ranks = command.ranks()
    assert len(ranks) == 2
    command.process.kill()
    all_end(ranks)

    command = slow.in_progress("--workers", 2, "--max-restarts", 1)
    command.ranks()[1].kill()
    slow.release()
    result = command.finish()
    assert "Relaunching (1 of 1)" in command.stderr
    assert (result["status"], result["mlflow_run_id"]) == ("finished", paused["mlflow_run_id"])
    client, (run,) = runs.mlflow_runs(slow.experiment)
    assert runs.logged_steps(client, run, "loss") == list(range(1, 151))

    unbroken = runs.command_here("train", slow.file, "--run-dir", "unbroken", "--workers", 2)
    assert result["weights_sha256"] == unbroken["weights_sha256"]
    assert result["best"] == unbroken["best"]


def test_a_rank_that_is_told_to_end_saves_and_fails_the_run(slow):
    command = slow.in_progress("--workers", 2)
    ranks = command.ranks()
    ranks[1].terminate()
    errors = command.finish(1)
    assert f"saved at step {runs.saved_steps(slow.folder)[-1]}," in errors
    all_end(ranks)
    assert slow.status() == "FAILED"


def test_the_older_of_two_live_attempts_stops_and_ctrl_c_pauses_the_newer(slow):
    older = slow.in_progress()
    newer = slow.start()
    assert "A newer attempt has started" in older.finish(1)
    newer.until(lambda: "Epoch " in newer.stderr)
    assert slow.status() == "RUNNING"
    newer.process.send_signal(signal.SIGINT)
    assert newer.finish()["step"] == runs.saved_steps(slow.folder)[-1]


def test_the_users_own_error_is_not_retried(tmp_path):
    experiment = runs.tiny_experiment(tmp_path, "broken_on_rank_one")
    file = runs.save_yaml(experiment, tmp_path / "a.yaml")
    command = runs.Command("train", file, "--run-dir", "run", "--workers", 2, "--max-restarts", 3)
    errors = command.finish(1)
    assert "Rank 1 failed" in errors
    assert 'builders.py", line' in errors
    assert "KeyError: 'no such layer'" in errors
    assert len(os.listdir("run/attempts")) == 1
    assert runs.mlflow_runs(experiment)[1][0].info.status == "FAILED"


def test_a_loss_that_is_not_finite_names_the_step_and_spoils_no_checkpoint(experiment):
    experiment |= {"optimizer": {"name": "sgd", "learning_rate": 1e9}, "validation_data": None}
    experiment["checkpoint"] = {"every_steps": 1}
    with pytest.raises(dbx_lib.RunError, match=r"The loss is (inf|nan) at step 4\b"):
        dbx_lib.train(experiment, "run", workers=2)
    assert runs.saved_steps("run") == [1, 2, 3]
    assert all(abs(value).max() < float("inf") for value in runs.weights_of("run").values())


@pytest.mark.horovod
def test_train_joins_the_users_own_horovod_spark_group(spark, experiment, tmp_path):
    import horovod.spark

    def main(experiment, run_dir):
        import dbx_lib

        worker = dbx_lib.current_worker()
        result = dbx_lib.train(experiment, run_dir)
        return worker.rank, result, dbx_lib.evaluate(run_dir, checkpoint="last").metrics

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        arguments = (experiment, str(tmp_path / "run"))
        first, second = horovod.spark.run(main, arguments, num_proc=2, use_gloo=True, nics={"lo"})
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert (first[0], second[0], first[1:]) == (0, 1, second[1:])
    assert (first[1].status, first[1].workers, first[1].metrics) == ("finished", 2, first[2])
    client, (run,) = runs.mlflow_runs(experiment)
    assert run.info.status == "FINISHED"
    assert runs.logged_steps(client, run, "val_loss") == [5, 10, 15]


@pytest.mark.horovod
def test_a_failure_under_horovodrun_reaches_rank_zero_and_mlflow(tmp_path):
    experiment = runs.tiny_experiment(tmp_path, "broken_on_rank_one")
    train = ["train", runs.save_yaml(experiment, Path("a.yaml").absolute()), "--run-dir", "run"]
    horovodrun = ["horovodrun", "-np", "2", "-H", "localhost:2", "--network-interface", "lo"]
    ended = subprocess.run(
        [*horovodrun, sys.executable, "-m", "dbx_lib", *train], capture_output=True, text=True
    )
    assert ended.returncode != 0
    assert "[0]<stderr>:dbx-lib: Rank 1 failed" in ended.stderr
    assert "[0]<stderr>:KeyError: 'no such layer'" in ended.stderr
    assert runs.mlflow_runs(experiment)[1][0].info.status == "FAILED"
