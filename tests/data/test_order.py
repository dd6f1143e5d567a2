import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbx_lib.data.order import WINDOW_BYTES, TrainingOrder, share


def order(block_sizes, global_batch_size, example_bytes=1000, seed=0):
    return TrainingOrder(
        block_sizes=np.array(block_sizes),
        example_bytes=example_bytes,
        global_batch_size=global_batch_size,
        seed=seed,
    )


@pytest.mark.parametrize("example_bytes", [1000, WINDOW_BYTES // 16, 2 * WINDOW_BYTES])
@pytest.mark.parametrize(
    ("block_sizes", "batch"), [([1] * 50, 8), ([40, 2, 0], 8), ([43], 5), ([7, 0, 300, 90], 100)]
)
def test_an_epoch_doubles_nothing_and_leaves_out_a_changing_remainder(
    block_sizes, batch, example_bytes
):
    total, left_out = sum(block_sizes), []
    for epoch in range(3):
        positions = order(block_sizes, batch, example_bytes).positions(epoch)
        assert positions.shape == (total // batch, batch)
        left_out.append(frozenset(range(total)) - set(positions.ravel()))
        assert len(left_out[-1]) == total % batch
    assert len(set(left_out)) == 3


@pytest.mark.parametrize("block_sizes", [[1] * 4000, [400] * 10, [4000]], ids=len)
def test_data_stored_class_by_class_gives_mixed_batches(block_sizes):
    classes = order(block_sizes, 32, example_bytes=WINDOW_BYTES // 128).positions(0) // 400
    assert min(len(set(batch)) for batch in classes) >= 7


def test_the_order_is_frozen_because_stored_runs_resume_by_it():
    assert order([1] * 10, 4, seed=7).positions(2).tolist() == [[1, 3, 5, 6], [8, 4, 2, 7]]
    many = order([500, 0, 37, 900], 100, example_bytes=WINDOW_BYTES // 300).positions(1)
    assert hashlib.sha256(many.astype("<i8").tobytes()).hexdigest()[:16] == "548efd5e3d2d9e6a"


@pytest.mark.parametrize("total", [0, 2, 8, 50])
def test_shares_cover_everything_evenly(total):
    parts = [share(total, rank=rank, world_size=3) for rank in range(3)]
    assert [number for part in parts for number in part] == list(range(total))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@given(
    block_sizes=st.lists(st.integers(0, 60), min_size=1, max_size=12).filter(any),
    example_bytes=st.sampled_from([1, WINDOW_BYTES // 200, WINDOW_BYTES]),
    seed=st.integers(0, 2**32 - 1),
    epoch=st.integers(0, 1000),
    data=st.data(),
)
def test_any_shares_of_any_epoch_are_disjoint_and_nearly_whole(
    block_sizes, example_bytes, seed, epoch, data
):
    total = sum(block_sizes)
    batch = data.draw(st.integers(1, total))
    world_size = data.draw(st.integers(1, batch))
    positions = order(block_sizes, batch, example_bytes, seed).positions(epoch)
    slots = [share(batch, rank=rank, world_size=world_size) for rank in range(world_size)]
    seen = [n for own in slots for n in positions[:, own].ravel().tolist()]
    assert len(set(seen)) == len(seen) == total - total % batch and set(seen) <= set(range(total))
    assert 1 <= min(map(len, slots)) >= max(map(len, slots)) - 1
    without_empty = order([n for n in block_sizes if n], batch, example_bytes, seed)
    np.testing.assert_array_equal(without_empty.positions(epoch), positions)
