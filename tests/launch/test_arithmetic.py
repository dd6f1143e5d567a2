"""The pure decisions of launching: GPUs, cores, message sizes and blame."""

import pytest

from dbx_lib.errors import (
    InputError,
    RunError,
    StoreError,
    SupersededError,
    UnreadableError,
    WorkerError,
    WorkerLostError,
)
from dbx_lib.launch.devices import choose_gpu, share_cores
from dbx_lib.launch.health import START_SECONDS, RankState, diagnose
from dbx_lib.launch.messages import Beat, Raised
from dbx_lib.launch.worker import plan_buckets


@pytest.mark.parametrize(
    ("visible", "mask", "assigned", "place", "gpu"),
    [
        pytest.param(0, None, [], 1, None, id="no GPU"),
        pytest.param(4, None, [], 2, 2, id="one machine"),
        pytest.param(2, "5,7", [], 1, 1, id="the user's mask"),
        pytest.param(4, None, ["3"], 0, 3, id="Spark's address"),
        pytest.param(1, "3", ["3"], 0, 0, id="narrowed by the platform"),
        pytest.param(1, "2", ["0"], 0, 0, id="renumbered by Databricks"),
        pytest.param(3, "4,5,6", ["6"], 0, 2, id="Spark's address within a mask"),
    ],
)
def test_each_rank_gets_its_gpu(visible, mask, assigned, place, gpu):
    assert choose_gpu(visible=visible, mask=mask, assigned=assigned, place=place) == gpu


def test_two_ranks_never_share_a_gpu():
    with pytest.raises(InputError, match="2 workers but 1 visible GPU"):
        choose_gpu(visible=1, mask="0", assigned=[], place=1)


def test_cores_are_shared_out():
    assert [share_cores(8, ranks) for ranks in (1, 3, 8, 9)] == [8, 2, 1, 1]


def test_buckets_keep_one_dtype_and_stay_within_the_limit():
    shapes = [("f", 4), ("i", 1), ("f", 5), ("f", 30), ("f", 1), ("i", 2)]
    assert plan_buckets(shapes, 10) == [[0, 2], [1, 5], [3], [4]]


def rank(*, silent=0.0, idle=0.0, waiting=False, slow_phase=False, **state):
    beat = Beat(idle_seconds=idle, waiting=waiting, slow_phase=slow_phase)
    return RankState(host="host", heard_at=1000 - silent, beat=beat, **state)


def raised(number, kind, ago):
    error = Raised(rank=number, kind=kind, message="why", traceback="where")
    return rank(raised=error, ended_at=1000 - ago)


@pytest.mark.parametrize(
    ("on_rank", "on_driver"),
    [
        (UnreadableError, InputError),
        (StoreError, RunError),
        (SupersededError, SupersededError),
        (WorkerLostError, WorkerError),
        (ValueError, WorkerError),
    ],
)
def test_a_ranks_error_is_raised_again_on_the_driver_by_its_type(on_rank, on_driver):
    assert type(Raised.of(on_rank("why"), 1).to_error()) is on_driver


def verdict(*ranks):
    error = diagnose(ranks, now=1000, stall_seconds=10)
    return error and (isinstance(error, WorkerLostError), error.rank)


def test_a_lost_rank_is_blamed_before_the_peers_that_it_failed():
    assert verdict(raised(0, "peer", 0.1), rank()) is None
    assert verdict(raised(0, "peer", 0.1), rank(disconnected=True)) == (True, 1)
    assert verdict(raised(0, "peer", 3), raised(1, "other", 2)) == (False, 1)
    assert verdict(raised(0, "peer", 3), rank()) == (True, 0)
    assert verdict(raised(0, "peer", 3), rank(silent=5)) is None
    assert verdict(raised(0, "peer", 3), rank(silent=15)) == (True, 1)


def test_a_stall_is_blamed_on_the_rank_that_is_not_waiting():
    assert verdict(rank(idle=9, waiting=True), rank(idle=9)) is None
    assert verdict(rank(idle=12, waiting=True), rank(idle=11)) == (True, 1)
    assert verdict(rank(idle=11, waiting=True), rank(silent=10, waiting=True)) == (True, 1)
    assert verdict(rank(idle=12, waiting=True), rank(idle=11, waiting=True)) == (True, None)


def test_a_slow_start_is_no_stall():
    assert verdict(rank(idle=60, waiting=True), rank(idle=60, slow_phase=True)) is None
    assert verdict(rank(), rank(idle=START_SECONDS + 1, slow_phase=True)) == (True, 1)
