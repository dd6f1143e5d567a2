"""The sums of one machine, with a thread for each rank. The launchers' contract has processes."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from dbx_lib.compat.tensorflow import is_peer_failure
from dbx_lib.launch import network
from dbx_lib.launch.backends import choose_backend, loopback_sum
from dbx_lib.launch.messages import Hello

pytestmark = pytest.mark.short
KEY = b"dummy-key"


def on_ranks(size, work, before=lambda peers: None):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(size) as pool:
        ports = [stack.enter_context(network.reserve_port(network.LOOPBACK)) for _ in range(size)]
        peers = ["{}:{}".format(*port.getsockname()) for port in ports]
        before(peers)

        def run(rank):
            links = loopback_sum.meet(ports[rank], peers, rank, KEY)
            for link in links.values():
                stack.enter_context(link)
                stack.callback(hang_up, link)
            return work(rank, links)

        return list(pool.map(run, range(size)))


def hang_up(link):
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("size", [2, 3])
def test_every_rank_gets_the_bits_of_the_sum_in_the_order_of_the_ranks(size):
    random = np.random.default_rng(0)
    kinds = (np.float32, np.float16, np.int64, tf.bfloat16.as_numpy_dtype)
    cases = [
        (100 * random.normal(size=(size, length))).astype(kind)
        for kind in kinds
        for length in (0, 1, 1_000_003)
    ]

    def work(rank, links):
        mesh = loopback_sum.Mesh(rank, links)
        return [mesh.add_up(7, case[rank]).tobytes() for case in cases]

    expected = [sum(case[1:], case[0]).tobytes() for case in cases]
    assert all(found == expected for found in on_ranks(size, work))


def test_two_sums_may_begin_in_either_order():
    def work(rank, links):
        mesh = loopback_sum.Mesh(rank, links)
        with ThreadPoolExecutor(2) as pool:
            keys = (1, 2)[:: 1 - 2 * rank]
            sums = {key: pool.submit(mesh.add_up, key, np.int64([key + rank])) for key in keys}
        return {key: found.result().item() for key, found in sums.items()}

    assert on_ranks(2, work) == [{1: 3, 2: 5}] * 2


def test_a_peer_that_goes_fails_a_graphs_sum_as_a_peers_failure():
    def work(rank, links):
        if rank:
            return hang_up(links[0])
        mesh = loopback_sum.Mesh(rank, links)
        step = tf.function(lambda: tf.numpy_function(mesh.add_up, [7, [1.0]], tf.float32))
        with pytest.raises(tf.errors.OpError, match="connection to rank 1") as caught:
            step()
        return is_peer_failure(caught.value)

    assert on_ranks(2, work)[0]


def test_a_caller_without_the_key_is_not_taken_for_a_rank():
    def call_first(peers):
        with socket.create_connection(peers[0].split(":")) as stranger:
            stranger.sendall(bytes(32))

    def work(rank, links):
        return loopback_sum.Mesh(rank, links).add_up(7, np.int64([rank + 1])).item()

    assert on_ranks(2, work, call_first) == [3, 3]


def test_a_sum_has_a_gradient(monkeypatch):
    monkeypatch.setattr(loopback_sum, "meet", lambda *_: {})
    monkeypatch.setattr(loopback_sum.Mesh, "add_up", lambda self, key, own: own + own)
    worker = loopback_sum.connect(listener=None, peers=["", ""], rank=0, key=KEY)

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = worker.all_reduce(3 * x)
        return tape.gradient(y, x)

    for kind in (tf.float32, tf.bfloat16):
        one = tf.ones([], kind)
        assert float(slope(one)) == float(tf.function(slope)(one)) == 6


@pytest.mark.parametrize(
    ("usual", "address", "chosen"),
    [
        ("tensorflow", "127.0.0.1", "loopback"),
        ("tensorflow", "192.0.2.1", "tensorflow"),
        ("horovod", "127.0.0.1", "horovod"),
    ],
)
def test_only_ranks_that_met_on_loopback_do_without_tensorflows_server(usual, address, chosen):
    same = {"host": "a", "process_id": 1, "started": 0, "gpu_mask": None}
    peers = [Hello(rank=n, endpoint=f"{address}:{n}", **same) for n in range(2)]
    assert choose_backend(usual, peers, None) == chosen
