"""Helper processes give a rank's own batches, and never outlive it."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import fsspec
import numpy as np
import psutil
import pytest

import dbx_lib
from dbx_lib.config.schema import convert
from dbx_lib.data.augment import Augmentation, OwnFunction
from dbx_lib.data.loading.cache import open_cache
from dbx_lib.data.loading.helper_process import divide
from dbx_lib.data.loading.helpers import borrowed_stream
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.loading.settings import LoaderSettings, own_cores
from dbx_lib.data.loading.tf_dataset import SpareArrays
from dbx_lib.errors import InputError
from tests.pictures import write_image_folder, write_mask_folder, write_photos
from tests.splits import epoch_by_epoch, open_split, take

STOPPED = "helper processes have stopped"


def make(keys, augment=(), batch=5, **settings):
    return Loader(
        split=open_split(keys),
        image_size=(20, 24),
        global_batch_size=batch,
        augmentations=convert(list(augment), tuple[Augmentation, ...], "augment"),
        settings=LoaderSettings(**{"processes": 2} | settings),
    )


def helpers_of(process=None):
    children = (process or psutil.Process()).children(recursive=True)
    return [c for c in children if is_alive(c) and "helper_process" in " ".join(c.cmdline())]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_end(processes):
    deadline = time.monotonic() + 30
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("masks", "augment", "batch", "first", "settings"),
    [
        (False, ["random_resized_crop", "rand_augment", "mixup"], 5, 0, {"processes": 3}),
        (True, ["random_scale", "random_crop", "cutmix"], 5, 4, {"threads": 4}),
        (True, ["random_flip"], 4, 2, {"threads": 4, "read_threads": 3}),
        (False, ["mixup"], 16, 1, {"prefetch_batches": 1}),  # an epoch of one step
        (False, ["mixup"], 5, 2, {"processes": 0}),
        (False, [lambda pixels, mask, random: (pixels // 2, mask)], 2, 7, {"processes": 9}),
    ],
)
def test_a_stream_has_the_batches_of_each_epoch(
    tmp_path, capsys, masks, augment, batch, first, settings
):
    loader = make(write_photos(tmp_path, 16, masks=masks), augment, batch, **settings)
    loader = replace(loader, rank=1, world_size=2) if masks else loader
    stream = borrowed_stream(loader, first)
    np.testing.assert_equal(take(stream, 40), epoch_by_epoch(loader, first, 40))
    helpers, count = helpers_of(), min(loader.settings.processes, len(loader.slots))
    assert len(helpers) == (count and count + 1)
    stream.close()
    assert not any(map(is_alive, helpers))
    assert STOPPED not in capsys.readouterr().err


def test_helpers_fill_the_cache_and_say_once_that_it_is_full(tmp_path, capsys):
    plain = make(write_mask_folder(tmp_path / "data", 20))
    wanted = epoch_by_epoch(plain, 0, 12)
    for gigabytes, held in ((1e-5, 5), (1, 20)):  # of 20 x 24 x 4 bytes and a header
        settings = LoaderSettings(cache="memory", cache_gigabytes=gigabytes)
        loader = replace(plain, cache=open_cache(settings, plain.split))
        np.testing.assert_equal(take(borrowed_stream(loader, 0), 12), wanted)
        assert len(loader.cache) == held
    (tmp_path / "data").rename(tmp_path / "gone")
    np.testing.assert_equal(take(loader.training_batches(2), 4), wanted[8:])
    assert capsys.readouterr().err.count("The cache is full") == 1


def test_a_bad_file_is_skipped_or_named_at_its_own_step(tmp_path, capsys):
    keys, heard = write_mask_folder(tmp_path, 20), []
    (tmp_path / f"images/{make(keys).order.positions(0)[2, 3]:03d}.png").write_text("<html>")
    lenient = make(keys | {"skip_unreadable": True})
    strict = replace(lenient, split=replace(lenient.split, skip_unreadable=False))
    stream = borrowed_stream(replace(lenient, on_skip=heard.append), 0)
    assert [len(heard) for _ in itertools.islice(stream, 4)] == [0, 0, 1, 1]
    np.testing.assert_equal(take(stream, 4), epoch_by_epoch(lenient, 4, 4))
    stream = borrowed_stream(strict, 0)
    assert len(take(stream, 2)) == 2
    with pytest.raises(InputError, match=r"png is not a picture.*skip_unreadable"):
        next(stream)
    assert STOPPED not in capsys.readouterr().err and not helpers_of()


@pytest.mark.parametrize(("victim", "lasted", "successors"), [(0, 30, 0), (-1, 100, 3)])
def test_a_rank_goes_on_with_the_same_batches_when_a_helper_is_killed(
    tmp_path, capsys, victim, lasted, successors
):
    loader = make(write_mask_folder(tmp_path, 20), ["random_flip", "cutmix"])
    found = take(stream := borrowed_stream(loader, 0), 3)
    helpers = helpers_of()
    for helper in helpers:
        helper.terminate()  # as a scheduler does before it kills
    found += take(stream, lasted)
    assert all(map(is_alive, helpers))
    helpers[victim].kill()
    np.testing.assert_equal(found + take(stream, 30), epoch_by_epoch(loader, 0, lasted + 33))
    assert capsys.readouterr().err.count(f"{STOPPED}. One of them has died.") == 1
    assert_end(helpers)
    assert len(helpers_of()) == successors


def test_what_only_the_rank_has_is_loaded_there(tmp_path, capsys):
    keys, lock = write_image_folder(tmp_path, 10), threading.Lock()
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    in_memory = keys | {"path": f"memory://{tmp_path.name}", "skip_unreadable": True}
    holding = make(keys, [lambda pixels, mask, random: lock and (pixels, mask)])
    for loader, cause in ((make(in_memory), "cannot be seen"), (holding, "cannot pickle")):
        np.testing.assert_equal(take(borrowed_stream(loader, 0), 3), epoch_by_epoch(loader, 0, 3))
        assert cause in capsys.readouterr().err


RANK = """
import os, pickle, sys, time
from dataclasses import replace
from dbx_lib.data.augment import OwnFunction
from dbx_lib.data.loading.helpers import borrowed_stream

def stuck(*_):
    open(f"stuck-{os.getpid()}", "w").close()
    time.sleep(600)

loader = pickle.load(sys.stdin.buffer)
next(idle := borrowed_stream(loader, 0))
if not os.fork():  # it holds the pipes open
    time.sleep(600)
next(borrowed_stream(replace(loader, augmentations=[OwnFunction(function=stuck)]), 0))
"""


def test_helpers_die_with_a_killed_rank_whether_idle_or_stuck(tmp_path):
    loader = replace(make(write_mask_folder(tmp_path / "data", 20)), on_skip=print)
    command = [sys.executable, "-c", RANK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as rank:
        try:
            rank.stdin.write(pickle.dumps(loader))
            rank.stdin.close()
            while sum(name.startswith("stuck-") for name in os.listdir()) < 2:
                assert rank.poll() is None
                time.sleep(0.05)
            children = psutil.Process(rank.pid).children(recursive=True)
            helpers = [child for child in children if os.getpgid(child.pid) != rank.pid]
            assert len(helpers) == 6
            rank.kill()
            assert_end(helpers)
        finally:
            os.killpg(rank.pid, signal.SIGKILL)


@pytest.mark.short
@pytest.mark.usefixtures("in_process")
def test_tensors_keep_their_values_and_one_set_of_helpers_serves_every_pass(tmp_path, monkeypatch):
    from dbx_lib.training.feed import feed

    keys = write_photos(tmp_path, 16, masks=False)
    loader = make(keys, ["random_flip"])
    wanted = [batch.parts for batch in epoch_by_epoch(loader, 0, 30)]
    for large in (2**23, 0):
        monkeypatch.setattr("dbx_lib.training.feed.LARGE_BATCH_BYTES", large)
        tensors = list(feed(loader, range(30)))
        np.testing.assert_equal([[part.numpy() for part in one.parts] for one in tensors], wanted)
        assert_end(helpers_of())
    dataset = dbx_lib.data.load(
        keys,
        image_size=(20, 24),
        global_batch_size=5,
        training=True,
        augment=["random_flip"],
        loader={"processes": 2},
    )
    next(iter(dataset))
    found = list(dataset)
    helpers = helpers_of()
    found += [batch for _ in range(9) for batch in itertools.islice(dataset, 3)]
    np.testing.assert_equal([[part.numpy() for part in batch] for batch in found], wanted)
    assert len(helpers) >= 3 and set(helpers_of()) <= set(helpers)


@pytest.mark.short
def test_the_memory_of_a_copy_is_used_again_only_when_no_view_of_it_is_left():
    spare, values = SpareArrays(), np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    first = spare.copy(values, np.float32)
    address, view = first.ctypes.data, first[1].T
    del first
    second = spare.copy(values + 1, np.float32)
    np.testing.assert_array_equal(view, values[1].T)
    del view
    assert spare.copy(values[:1], np.float32).ctypes.data == address != second.ctypes.data
    assert address % 64 == 0
    np.testing.assert_array_equal(spare.copy(np.ones(999), np.float32), np.ones(999))


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr("dbx_lib.data.loading.helper_process.own_cores", lambda ranks: 64 // ranks)
    loader = make(write_image_folder(tmp_path, 2), processes=None)
    source = replace(loader.split.source, block_sizes=np.ones(10_000, int))
    return replace(loader, split=replace(loader.split, source=source), global_batch_size=256)


def with_source(loader, **changes):
    source = replace(loader.split.source, **changes)
    return replace(loader, split=replace(loader.split, source=source))


@pytest.mark.parametrize(
    ("batch", "ranks", "block", "helpers", "threads"),
    [
        (256, 1, 1, 32, 1),
        (8, 1, 1, 8, 4),
        (250, 8, 1, 8, 1),
        (2048, 16, 50, 4, 1),
        (99, 5, 9, 12, 1),
    ],
)
def test_a_hosts_cores_are_shared_out_and_each_slot_has_one_helper(
    large, batch, ranks, block, helpers, threads
):
    loader = with_source(large, block_sizes=np.full(10_000, block))
    loader = replace(loader, global_batch_size=batch, world_size=ranks, neighbours=ranks)
    parts = divide(loader := replace(loader, rank=ranks - 1)).parts
    assert [part.settings.threads for part in parts] == [threads] * helpers
    assert [slot for part in parts for slot in part.slots] == list(loader.slots)
    if block > 1:
        assert {part.slots.start for part in parts[1:]} <= {batch * n // 64 for n in range(64)}


def test_more_threads_than_cores_start_no_more_processes(large):
    for threads, wanted in ((4, [1] * 4), (320, [10] * 32)):
        parts = divide(replace(large, settings=LoaderSettings(threads=threads))).parts
        assert [part.settings.threads for part in parts] == wanted


def test_threads_are_the_default_where_helpers_would_gain_nothing_or_change_something(large):
    assert divide(large)
    for loader in (
        replace(large, neighbours=64),
        replace(large, image_size=(4, 4)),
        replace(large, augmentations=[OwnFunction(function=print)]),
        with_source(large, is_staged=True),
        with_source(large, places=()),
    ):
        assert divide(loader) is None
        assert len(divide(replace(loader, settings=LoaderSettings(processes=3))).parts) == 3


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 32),
        ({"cpu.max": "max 100000\n"}, 32),
        ({"cpu.max": "750000 100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 32),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_two_ranks_share_only_their_containers_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert own_cores(2, tmp_path) == cores
