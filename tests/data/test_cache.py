"""A cache changes no batch, spares the reads, keeps to its size, and is never stale."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from dbx_lib.config.schema import convert
from dbx_lib.data.augment import Augmentation
from dbx_lib.data.loading.cache import open_cache
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.loading.settings import LoaderSettings
from dbx_lib.errors import InputError
from tests.pictures import write, write_image_folder, write_mask_folder, write_photos
from tests.splits import global_batches, open_split, ranks

PIPELINES = [
    [],
    ["random_flip", "random_vertical_flip", "pad_and_crop", "cutmix"],
    ["random_quarter_turn", "random_scale", "random_rotation"],
    ["random_crop", "color_jitter", "random_erasing"],
    ["random_flip", "random_resized_crop", "rand_augment"],
    [lambda pixels, mask, random: (np.subtract(255, pixels, out=pixels), mask)],
]


def cached(loader, **keys):
    return replace(loader, cache=open_cache(LoaderSettings(**keys), loader.split))


@pytest.mark.parametrize("steps", PIPELINES)
@pytest.mark.parametrize("masks", [False, True])
def test_batches_are_the_same_with_any_cache_and_a_full_one_needs_no_files(tmp_path, masks, steps):
    plain = Loader(
        split=open_split(write_photos(tmp_path / "data", 12, masks=masks)),
        image_size=(20, 24),
        global_batch_size=4,
        augmentations=convert(steps, tuple[Augmentation, ...], "augment"),
    )
    wanted = [global_batches(plain, 1, epoch) for epoch in range(3)]
    assert not np.array_equal(wanted[1][0], wanted[2][0])
    whole = cached(plain, cache="memory")
    partial = cached(plain, cache="disk", cache_gigabytes=1.2e-5)
    for epoch in range(2):
        for loader in (whole, partial):
            np.testing.assert_equal(global_batches(loader, 2, epoch), wanted[epoch])
    assert len(partial.cache) < len(whole.cache) == 12
    (tmp_path / "data").rename(tmp_path / "gone")
    np.testing.assert_equal(global_batches(whole, 3, 2), wanted[2])


@pytest.fixture
def loader(tmp_path):
    split = open_split(write_mask_folder(tmp_path / "data", 20))
    return Loader(split=split, image_size=(16, 16), global_batch_size=4)


def test_a_cache_keeps_to_its_size_and_leaves_no_file(loader, tmp_path, capsys):
    loader = cached(loader, cache="disk", cache_gigabytes=5.5e-6, cache_dir=str(tmp_path / "fast"))
    global_batches(loader, 1)
    assert len(loader.cache) == 5  # of 16 x 16 x 4 bytes and a header
    assert capsys.readouterr().err.count("The cache is full") == 1
    assert os.listdir(tmp_path / "fast") == []


def test_a_full_disk_only_stops_the_caching(loader, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    wanted, loader = global_batches(loader, 1, 1), cached(loader, cache="disk")
    monkeypatch.setattr(os, "pwrite", refuse)
    global_batches(loader, 1)
    np.testing.assert_equal(global_batches(loader, 1, 1), wanted)
    assert "No space left" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["memory", "disk"])
def test_a_hosts_ranks_share_what_each_has_decoded(loader, tmp_path, kind):
    barrier, values = threading.Barrier(2), [None, None]

    def open_on(rank):
        def gather(value):
            values[rank] = value
            barrier.wait(30)
            return (list(values), barrier.wait(30))[0]

        return open_cache(LoaderSettings(cache=kind), loader.split, rank, gather)

    with ThreadPoolExecutor(2) as pool:
        caches = list(pool.map(open_on, range(2)))
    wanted = [list(rank.training_batches(1)) for rank in ranks(loader, 2)]
    pair = [replace(rank, cache=c) for rank, c in zip(ranks(loader, 2), caches, strict=True)]
    for rank in pair:
        list(rank.training_batches(0))
    (tmp_path / "data").rename(tmp_path / "gone")
    np.testing.assert_equal([list(rank.training_batches(1)) for rank in pair], wanted)


def test_a_file_that_is_edited_between_launches_is_decoded_anew(tmp_path):
    keys = write_image_folder(tmp_path, 2)

    def brightest():
        loader = Loader(split=open_split(keys), image_size=(4, 4), global_batch_size=2)
        return global_batches(cached(loader, cache="disk"), 1)[0].min(axis=(2, 3, 4)).max()

    assert brightest() < 255
    write(next(tmp_path.glob("*/*.png")), np.full((16, 16, 3), 255, np.uint8))
    assert brightest() == 255


def test_a_cache_folder_that_cannot_be_used_is_named(loader, tmp_path):
    with pytest.raises(InputError, match="own disk"):
        LoaderSettings(cache="disk", cache_dir="s3://bucket/cache")
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot make a cache in .*file/cache.*loader\.cache_dir"):
        cached(loader, cache="disk", cache_dir=str(tmp_path / "file/cache"))
