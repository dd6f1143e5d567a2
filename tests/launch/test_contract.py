"""What every launcher must do, with real processes."""

import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import dbx_lib
from dbx_lib.errors import WorkerLostError
from dbx_lib.launch.launchers import LAUNCHERS
from tests import runs, stack

BATCH = np.random.RandomState(0).normal(3, 2, (5, 2, 2, 3)).astype(np.float32)


@pytest.fixture(params=stack.available(LAUNCHERS))
def launcher(request, spark, monkeypatch):
    if request.param == "spark-barrier":  # as on a cluster; on one machine it sums as `local` does
        monkeypatch.setattr("dbx_lib.launch.supervisor.choose_backend", lambda usual, *_: usual)
    if request.param == "horovod-runner":
        request.getfixturevalue("horovod_runner")
    yield request.param
    assert spark.sparkContext.parallelize([1, 2]).sum() == 3, "the session must be left running"


def normalise(pixels, worker):
    """Outputs and input gradients of a synchronised batch norm."""
    import keras
    import tensorflow as tf

    from dbx_lib.training.layers import synchronise_norms

    model = keras.Sequential([keras.Input((2, 2, 3)), keras.layers.BatchNormalization()])
    if worker:
        synchronise_norms(model, worker, everywhere=True)

    @tf.function
    def step(x):
        y = model(x, training=True)
        return y, tf.gradients(y**3, x)[0]

    return [tensor.numpy() for tensor in step(tf.constant(pixels))]


def in_a_loop(worker, mine):
    import tensorflow as tf

    def turn(count, value):
        return count + 1, worker.all_reduce(value * mine, name="turn")

    return tf.while_loop(lambda count, _: count < 4, turn, (0, 1.0))[1]


def listeners(driver):
    """What the launch's processes listen on: an address, or the device that a socket is tied to."""
    found, top = set(), psutil.Process(driver)
    for process in (top, *top.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            for one in process.connections("tcp"):
                if one.status == psutil.CONN_LISTEN:
                    found.add((process.pid, address_of(process, one), one.laddr.port))
    return found


def address_of(process, listener):
    if process.pid == os.getpid():
        with socket.fromfd(listener.fd, listener.family, listener.type) as own:
            if device := own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                return device.rstrip(b"\0").decode()
    return listener.laddr.ip


def exercise(greeting, driver):
    import keras
    import tensorflow as tf

    worker = dbx_lib.current_worker()
    print(greeting, worker.rank)
    mine = float(worker.rank + 1)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.full((1, 1), 7.0 * worker.rank)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    target = np.full((1, 1), 1.0 + 2 * worker.rank)
    history = dbx_lib.distribute(model).fit(np.ones((1, 1)), target, verbose=0)
    nested = {"a": tf.fill([2, 3], mine), "b": [None, np.int64(2**40)]}
    traced = tf.function(lambda: in_a_loop(worker, mine))()
    return {
        "loop": float(traced),
        "listeners": listeners(driver),
        "place": (worker.rank, worker.size, worker.local_rank, worker.local_size),
        "process": os.getpid(),
        "modules": {"horovod", "pyspark"} & set(sys.modules),
        "threads": os.environ["TF_NUM_INTRAOP_THREADS"],
        "setting": os.environ.get("DBX_LIB_EXAMPLE"),
        "eager": tf.nest.map_structure(np.array, worker.all_reduce(nested)),
        "graph": float(tf.function(lambda: worker.all_reduce(tf.constant(mine), name="any #1"))()),
        "broadcast": worker.broadcast(f"from {worker.rank}", root=1),
        "gather": worker.gather("x" * 20 * worker.rank),
        "weight": model.get_weights()[0].item(),
        "loss": history.history["loss"],
        "normalised": normalise(np.split(BATCH, [1])[worker.rank], worker),
    }


@pytest.mark.short
def test_ranks_work_together(launcher, capsys, monkeypatch):
    """Averaging (D4, D26), the collectives, and synchronised batch norm on uneven shares."""
    monkeypatch.setenv("DBX_LIB_EXAMPLE", "forwarded")
    told = {"greeting": "hello from", "driver": os.getpid()}
    earlier = listeners(os.getpid())  # Horovod never closes those of a user's own launch
    results = dbx_lib.run(exercise, workers=2, launcher=launcher, **told)

    assert [result["place"] for result in results] == [(0, 2, 0, 2), (1, 2, 1, 2)]
    assert len({os.getpid(), *(result["process"] for result in results)}) == 3
    for result in results:
        assert result["weight"] == pytest.approx(0.4)
        assert result["loss"] == [5.0]
        assert result["eager"]["a"].tolist() == [[3.0] * 3] * 2
        assert result["eager"]["b"] == [None, 2**41]
        assert (result["graph"], result["broadcast"]) == (3.0, "from 1")
        assert result["loop"] == 3.0**4
        opened = result["listeners"] - earlier
        if launcher == "spark-barrier":  # TensorFlow's server, which local GPUs need
            assert {at for pid, at, _ in opened if pid == result["process"]} == {"lo"}
        elif launcher != "horovod-runner":  # whose servers are not ours to start
            addresses = {address.removeprefix("::ffff:") for _, address, _ in opened}
            assert addresses - {"::1"} == {"127.0.0.1"}
        assert result["gather"] == ["", "x" * 20]
        assert result["setting"] == "forwarded"
        assert int(result["threads"]) == max(1, len(os.sched_getaffinity(0)) // 2)
        assert bool(result["modules"]) == launcher.startswith("horovod")
        assert not runs.is_running(result["process"])
    for index, alone in enumerate(normalise(BATCH, None)):
        together = np.concatenate([result["normalised"][index] for result in results])
        np.testing.assert_allclose(together, alone, atol=1e-5)
    assert "[rank 1] hello from 1" in capsys.readouterr().err


def misbehave(how, folder):
    worker = dbx_lib.current_worker()
    Path(folder, str(os.getpid())).touch()
    worker.gather(None)
    if worker.rank == 1:
        if how in ("raise", signal.SIGKILL):  # with a forked helper, as data loaders have
            if (child := os.fork()) == 0:
                time.sleep(1000)
            Path(folder, str(child)).touch()
        if how == "raise":
            raise KeyError("the real cause")
        if how == "return":
            return
        if how == "sleep":
            time.sleep(1000)
        os.kill(os.getpid(), how)
    worker.gather(None)


def fail(how, folder, **options):
    with pytest.raises(dbx_lib.WorkerError) as caught:
        dbx_lib.run(misbehave, workers=2, how=how, folder=str(folder), **options)
    ranks = [int(file.name) for file in folder.iterdir()]
    assert len(ranks) >= 2
    runs.wait_for(lambda: not any(map(runs.is_running, ranks)), 10)
    assert caught.value.rank == 1
    return caught.value


def test_an_exception_reaches_the_caller_with_rank_and_traceback(launcher, tmp_path):
    error = fail("raise", tmp_path, launcher=launcher)
    assert not isinstance(error, WorkerLostError)
    assert "Rank 1" in str(error)
    assert "in misbehave" in str(error)
    assert "KeyError: 'the real cause'" in str(error)


def test_a_killed_rank_is_blamed_and_not_its_peers(launcher, tmp_path):
    error = fail(signal.SIGKILL, tmp_path, launcher=launcher)
    assert isinstance(error, WorkerLostError)
    assert "was lost" in str(error)


@pytest.mark.parametrize(
    ("name", "how", "words"),
    [
        (stack.SPARK_LAUNCHER, signal.SIGSTOP, "has stalled"),
        ("spark-barrier", "sleep", "time.sleep(1000)"),
        ("local", "return", "has returned"),
    ],
)
def test_a_rank_that_leaves_the_others_waiting_ends_the_run(spark, tmp_path, name, how, words):
    message = str(fail(how, tmp_path, launcher=name, stall_timeout_seconds=5))
    assert words in message, message
