"""What is refused, or chosen, before any rank starts."""

import functools
import gc
import socket
import sys
import threading
import types

import pytest

import dbx_lib
from dbx_lib.launch import shipping
from dbx_lib.launch.backends import choose_backend
from dbx_lib.launch.launchers import choose_launcher, horovod, open_launcher
from dbx_lib.launch.messages import Hello, Rendezvous
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.launch.rank import DriverConnection, _frame_of
from dbx_lib.launch.supervisor import RankServer
from tests import runs, stack


@pytest.mark.parametrize("launcher", stack.available(["horovod-spark", "spark-barrier"]))
def test_d22_more_workers_than_slots(spark, launcher):
    with pytest.raises(dbx_lib.InputError, match=r"4 workers need 4 .* local\[2\] has 2"):
        dbx_lib.run(print, workers=4, launcher=launcher)


def test_d24_a_captured_session_is_named(spark):
    session = spark

    def count_rows():
        return session.range(3).count()

    def main():
        return count_rows()

    with pytest.raises(dbx_lib.InputError, match="'session' in 'count_rows' is a SparkSession"):
        dbx_lib.run(main, workers=2, launcher="spark-barrier")
    with pytest.raises(dbx_lib.InputError, match="'table' is a DataFrame"):
        dbx_lib.run(print, table=spark.range(3))


def test_anything_else_that_cannot_travel_is_named():
    lock = threading.Lock()
    with pytest.raises(dbx_lib.InputError, match=r"'lock' is a lock.*inside the function"):
        shipping.pack(lambda: lock)


def test_a_result_that_cannot_travel_says_what_to_return():
    with pytest.raises(dbx_lib.InputError, match=r"a lock, cannot be sent back.*plain values"):
        shipping.pack_result(threading.Lock())


def test_d23_an_unknown_interface_names_the_setting(monkeypatch):
    with pytest.raises(dbx_lib.InputError, match=r"'eth99'.*--network-interface.*lo"):
        dbx_lib.run(print, workers=2, launcher="local", network_interface="eth99")
    monkeypatch.setenv("DBX_LIB_NETWORK_INTERFACE", "eth98")
    with pytest.raises(dbx_lib.InputError, match="'eth98'"):
        dbx_lib.run(print, workers=2, launcher="local")


@pytest.mark.parametrize("launcher", stack.available(["local", "horovod-spark", "spark-barrier"]))
def test_d23_local_runs_use_loopback(spark, launcher):
    with open_launcher(LaunchOptions(launcher=launcher)) as (_, opened):
        assert opened.driver_address() == "127.0.0.1"


def test_d23_a_driver_out_of_reach_names_the_setting():
    rendezvous = Rendezvous(
        address=("127.0.0.1", runs.free_port()), key=b"", interface=None, driver=("", 0)
    )
    with pytest.raises(dbx_lib.RunError, match=r"cannot reach the driver.*--network-interface"):
        DriverConnection(rendezvous)


@pytest.mark.horovod
def test_d23_a_host_name_that_does_not_resolve_is_named_before_horovod_crashes(monkeypatch):
    from dbx_lib.launch.backends import horovod_sum

    def unknown(*arguments):
        raise socket.gaierror

    monkeypatch.setenv("HOROVOD_CONTROLLER", "gloo")
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(dbx_lib.InputError, match=r"does not resolve.*--network-interface"):
        horovod_sum.connect()


def test_the_driver_hears_only_those_who_have_the_key():
    from dataclasses import replace
    from multiprocessing import AuthenticationError

    server = RankServer("127.0.0.1", None)
    with socket.create_connection(server.rendezvous.address):  # a silent caller blocks nobody
        with pytest.raises(AuthenticationError):
            DriverConnection(replace(server.rendezvous, key=b"another launch's"))
        hello = Hello(rank=3, host="", process_id=0, started=0, gpu_mask=None, endpoint="")
        DriverConnection(server.rendezvous).send(hello)
        assert server.inbox.get(timeout=60)[::2] == (3, hello)
    server.close()


@pytest.mark.parametrize(
    ("has_cluster", "has_horovod", "has_runner", "name"),
    [
        (False, True, True, "local"),
        (True, True, True, "horovod-runner"),
        (True, True, False, "horovod-spark"),
        (True, False, False, "spark-barrier"),
    ],
)
def test_auto_chooses(has_cluster, has_horovod, has_runner, name):
    choice = choose_launcher(
        has_cluster=has_cluster, has_horovod=has_horovod, has_runner=has_runner
    )
    assert choice[0] == name


def test_auto_says_why(spark, capsys):
    with open_launcher(LaunchOptions()) as (name, _):
        assert f"Using the launcher {name}, because there is no Spark" in capsys.readouterr().err


def test_a_missing_library_points_to_a_launcher_that_works(monkeypatch):
    with pytest.raises(dbx_lib.InputError, match=r"only on Databricks.*spark-barrier"):
        dbx_lib.run(print, launcher="horovod-runner")
    monkeypatch.setitem(sys.modules, "horovod", None)
    with pytest.raises(dbx_lib.InputError, match=r"Horovod is not installed.*spark-barrier"):
        dbx_lib.run(print, launcher="horovod-spark")


@pytest.mark.horovod
def test_the_open_source_runner_that_calls_main_in_place_is_refused(monkeypatch):
    runner = types.SimpleNamespace(run=lambda main, **arguments: main(**arguments))
    module = types.SimpleNamespace(HorovodRunner=lambda np: runner)
    monkeypatch.setitem(sys.modules, "sparkdl", module)
    with pytest.raises(dbx_lib.InputError, match="started no Horovod process"):
        dbx_lib.run(print, workers=2, launcher="horovod-runner")


def test_bad_arguments():
    with pytest.raises(dbx_lib.InputError, match="workers must be 1 or more"):
        dbx_lib.run(print, workers=0)
    with pytest.raises(dbx_lib.InputError, match="Did you mean 'horovod-spark'"):
        dbx_lib.run(print, launcher="horovod-sprak")


@pytest.mark.horovod
@pytest.mark.parametrize(
    ("asked", "gloo", "mpi", "uses_mpi"),
    [("", True, True, False), ("MPI", True, True, True), ("", False, True, True)],
)
def test_mpi_is_used_only_if_it_is_asked_for_or_all_there_is(
    monkeypatch, asked, gloo, mpi, uses_mpi
):
    monkeypatch.setattr(horovod, "has_gloo", lambda: gloo)
    monkeypatch.setattr(horovod, "has_mpi", lambda: mpi)
    assert horovod.chooses_mpi(asked) == uses_mpi
    monkeypatch.setattr(horovod, "has_mpi", lambda: False)
    with pytest.raises(dbx_lib.InputError, match="built without MPI"):
        horovod.chooses_mpi("mpi")


@pytest.mark.parametrize(
    ("host", "gloo_address", "interface", "backend"),
    [
        pytest.param("b", "10.0.0.2", "eth1", "horovod", id="the name leads to the interface"),
        pytest.param("b", "127.0.1.1", None, "tensorflow", id="to loopback"),
        pytest.param("b", "", None, "tensorflow", id="nowhere"),
        pytest.param("b", "10.9.0.2", None, "horovod", id="to another, and none was chosen"),
        pytest.param("b", "10.9.0.2", "eth1", "tensorflow", id="to another than was chosen"),
        pytest.param("a", "127.0.1.1", None, "horovod", id="one host"),
        pytest.param("b", None, "eth1", "horovod", id="MPI"),
    ],
)
def test_gloo_sums_only_where_the_hosts_names_lead_to_them(host, gloo_address, interface, backend):
    hello = functools.partial(Hello, process_id=0, started=0, gpu_mask=None)
    first = hello(rank=0, host="a", endpoint="10.0.0.1:1", gloo_address="10.0.0.1")
    second = hello(rank=1, host=host, endpoint="10.0.0.2:1", gloo_address=gloo_address)
    assert choose_backend("horovod", [first, second], interface) == backend


def test_the_driver_listens_on_every_interface_if_its_name_leads_to_loopback(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")
    server = RankServer("driver", None)
    assert server._listener.getsockname()[0] == "0.0.0.0"
    server.close()


def test_no_garbage_is_collected_while_a_ranks_stack_is_read(monkeypatch):
    monkeypatch.setattr(sys, "_current_frames", lambda: {1: gc.isenabled()})
    assert (_frame_of(1), gc.isenabled()) == (False, True)
