import importlib.util
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import tensorflow as tf

from dbx_lib.compat.horovod import has_gloo, running_as
from dbx_lib.compat.tensorflow import is_peer_failure
from dbx_lib.launch.launchers.base import SparkJob
from tests import runs

pytestmark = pytest.mark.horovod


def listening_ports():
    sockets = psutil.Process().connections("tcp")
    return {one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN}


def test_a_cancelled_job_ends_quietly_and_keeps_neither_signals_nor_ports(
    spark, tmp_path, monkeypatch
):
    import horovod.spark

    started, job, failures = tmp_path / "started", SparkJob(spark.sparkContext), []

    def main():
        started.touch()
        time.sleep(120)

    def cancel_once_started():
        runs.wait_for(started.exists)
        job.cancel()

    monkeypatch.setattr(threading, "excepthook", failures.append)
    handler, ports = signal.getsignal(signal.SIGTERM), listening_ports()
    threading.Thread(target=cancel_once_started, daemon=True).start()
    # Horovod notices the ended rank or the ended Spark job, whichever comes first.
    ended = pytest.raises(Exception, match=r"non-zero status|Spark job has failed")
    with ended, running_as(job, spark.sparkContext):
        horovod.spark.run(main, num_proc=1, use_gloo=has_gloo(), nics={"lo"}, verbose=0)

    assert started.exists()
    assert failures == []
    assert (signal.getsignal(signal.SIGTERM), listening_ports()) == (handler, ports)


@pytest.mark.parametrize("words", ["Horovod has been shut down", "gloo/transport/tcp/pair.cc"])
def test_horovod_still_words_a_peers_failure_as_we_expect(words):
    folder = Path(importlib.util.find_spec("horovod").origin).parent
    (library,) = folder.glob("tensorflow/mpi_lib*.so")
    assert words.encode() in library.read_bytes()
    assert is_peer_failure(tf.errors.UnknownError(None, None, words))
