"""Training and scoring on a driver and two workers that share only a network and a Volume."""

import os
import socket
from pathlib import Path

import numpy as np
import pytest

import dbx_lib
from dbx_lib.compat.pyspark import task_slots
from dbx_lib.launch import launchers
from tests import runs
from tests.cluster.ways import assert_same_as
from tests.pictures import write_mask_folder


def test_the_volume_refuses_what_a_real_one_does(cluster, folder):
    folder.mkdir()
    (file := folder / "file").write_bytes(b"whole")
    for mode in ("ab", "r+b"):
        with pytest.raises(OSError), file.open(mode) as opened:
            opened.seek(2 if mode == "r+b" else 5)
            opened.write(b"more")
    assert file.read_bytes() == b"whole"
    (folder / "large").write_bytes(content := os.urandom(6_000_000))
    assert (folder / "large").read_bytes() == content


def test_two_hosts_end_at_the_weights_of_one_worker(launcher, experiment, unbroken, folder, capsys):
    result = dbx_lib.train(experiment, folder, workers=2, launcher=launcher)

    assert_same_as(unbroken, result, experiment)
    assert "TensorFlow sums" not in capsys.readouterr().err


@pytest.mark.horovod
def test_horovod_trains_where_the_hosts_names_resolve_to_loopback(
    cluster, experiment, unbroken, folder, capsys
):
    result = dbx_lib.train(experiment, folder, workers=2, launcher="horovod-spark")
    assert_same_as(unbroken, result, experiment)
    assert "resolves to 127.0.1.1" in capsys.readouterr().err


def test_one_rank_reaches_a_driver_on_another_host(launcher):
    assert dbx_lib.run(socket.gethostname, launcher=launcher) in (["worker-1"], ["worker-2"])


def test_the_sums_take_the_interface_that_was_chosen(launcher, cluster, monkeypatch):
    def add_up():
        total = dbx_lib.current_worker().all_reduce(np.ones(2_500_000, np.float32))
        variables = [os.environ.get(f"NCCL_{name}") for name in ("SOCKET_IFNAME", "P2P_DISABLE")]
        return socket.gethostname(), float(np.mean(total)), *variables

    def sent():
        return np.array([cluster.workers[0].sent_bytes(name) for name in ("eth0", "eth1")])

    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    before = sent()
    ranks = dbx_lib.run(add_up, workers=2, launcher=launcher, network_interface="eth1")

    assert sorted(ranks) == [(f"worker-{n}", 2.0, "eth1", "1") for n in (1, 2)]
    usual, chosen = sent() - before
    assert usual < 1e6 < 9e6 < chosen


def test_a_slow_link_is_no_failure(launcher, cluster, experiment, unbroken, folder):
    cluster.workers[1].limit_rate("10mbit")
    try:
        result = dbx_lib.train(
            experiment, folder, workers=2, launcher=launcher, stall_timeout_seconds=30
        )
    finally:
        cluster.workers[1].limit_rate(None)
    assert_same_as(unbroken, result, experiment)


def test_a_path_that_only_the_driver_sees_is_refused_before_training(
    launcher, experiment, folder, tmp_path
):
    own_data = experiment | {"train_data": write_mask_folder(tmp_path / "data", 22)}
    with pytest.raises(dbx_lib.InputError, match=rf"worker-\d cannot see {tmp_path}.* Volume"):
        dbx_lib.train(own_data, folder, workers=2, launcher=launcher)
    with pytest.raises(dbx_lib.InputError, match=r"worker-\d cannot see the run folder"):
        dbx_lib.train(experiment, tmp_path / "run", workers=2, launcher=launcher)
    assert runs.saved_steps(folder) == runs.saved_steps(tmp_path / "run") == []


@pytest.fixture(scope="module")
def scored(booted, experiment, unbroken, tmp_path_factory):
    """A run on the Volume, the pictures, and the masks that one process predicts for them."""
    run_dir = Path(experiment["train_data"]["images"]).parents[1] / "run"
    for file in filter(Path.is_file, Path(unbroken.run_dir).rglob("*")):
        (copy := run_dir / file.relative_to(unbroken.run_dir)).parent.mkdir(0o777, True, True)
        copy.write_bytes(file.read_bytes())
    pictures, output = experiment["validation_data"]["images"], tmp_path_factory.mktemp("masks")
    dbx_lib.predict(run_dir, pictures, output, launcher="local")
    return run_dir, pictures, masks_in(output)


def masks_in(folder):
    return {file.stem: file.read_bytes() for file in Path(folder).rglob("*.png")}


def test_files_are_scored_as_by_one_process(launcher, scored, folder):
    run_dir, pictures, masks = scored
    dbx_lib.predict(run_dir, pictures, folder, workers=2, launcher=launcher)
    assert len(masks) == 7
    runs.wait_for(lambda: masks_in(folder) == masks, 10)


def test_a_dataframe_is_scored_as_by_one_process(cluster, scored):
    run_dir, pictures, masks = scored
    files = cluster.session.read.format("binaryFile").load(pictures).repartition(2)
    rows = dbx_lib.predict(run_dir, files, image_column="content").collect()
    assert {Path(row.path).stem: bytes(row.predicted_mask) for row in rows} == masks


def test_executors_are_asked_for_under_dynamic_allocation(booted):
    dynamic = {"enabled": "true", "shuffleTracking.enabled": "true", "initialExecutors": "0"}
    booted.restore(**{f"spark.dynamicAllocation.{key}": value for key, value in dynamic.items()})
    names = dbx_lib.run(socket.gethostname, workers=2, launcher="spark-barrier")
    assert sorted(names) == ["worker-1", "worker-2"]


def test_halves_of_a_gpu_are_no_slots_and_an_unusable_gpu_is_refused(booted, monkeypatch):
    settings = {
        "spark.task.cpus": "1",
        "spark.executor.resource.gpu.amount": "1",
        "spark.task.resource.gpu.amount": "0.5",
        "spark.executorEnv.CUDA_VISIBLE_DEVICES": "99",  # none that this machine may have
    }
    booted.restore(**settings)
    runs.wait_for(lambda: task_slots(booted.session.sparkContext) == 4)
    monkeypatch.setattr(launchers, "REGISTRATION_SECONDS", 1.0)

    with pytest.raises(dbx_lib.InputError, match=r"3 workers need 3 .* has 2.* a whole one"):
        dbx_lib.run(print, workers=3, launcher="spark-barrier")
    with pytest.raises(dbx_lib.InputError, match=r"worker-\d has a GPU, but TensorFlow cannot use"):
        dbx_lib.run(socket.gethostname, workers=2, launcher="spark-barrier")
