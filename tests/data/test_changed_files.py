"""A file that is replaced in mid-run is named as changed, even with `skip_unreadable`."""

import os
import pickle
import time
from dataclasses import replace

import numpy as np
import pytest
import tifffile

from dbx_lib import storage
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.sources.tiles import open_tiles
from dbx_lib.errors import InputError
from dbx_lib.storage import listing
from tests import formats
from tests.pictures import numbered_scene, write, write_mask_folder
from tests.splits import evaluated, open_split

WRITERS = formats.WRITERS | formats.MASK_WRITERS
# By source, a file that holds pictures or masks.
FILES = {
    "folders": "masks/001.png",
    "csv": "**/001.png",
    "coco": "**/*1.png",
    "labelme": "*1.png",
    "tfrecord": "data-0",
    "tfrecord gzip": "data-0",
    "parquet": "part-0.parquet",
    "npz": "data.npz",
    "npz compressed": "data.npz",
}


def loader_of(keys):
    split = pickle.loads(pickle.dumps(open_split(keys | {"skip_unreadable": True}, masks=True)))
    return Loader(split=split, image_size=(16, 16), global_batch_size=4)


def one_epoch(loader):
    return list(loader.training_batches(0))


def altered(content, how):
    middle = len(content) // 4
    one_bit = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    return one_bit if how == "slightly" else content[::-1]


def swap(path, content):
    """With a file that was prepared long ago, as `mv` does it."""
    (new := path.with_name("new")).write_bytes(content)
    os.utime(new, (1e9, 1e9))
    new.replace(path)


@pytest.mark.parametrize("how", ["slightly", "wholly"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_replaced_at_the_same_size_stops_training_and_evaluation(tmp_path, name, how):
    loader = loader_of(WRITERS[name](tmp_path, [range(8)], True))
    path = min(tmp_path.glob(FILES[name]))
    path.chmod(0o600)
    os.link(path, "backup")
    assert len(one_epoch(loader)) == 2
    swap(path, altered(path.read_bytes(), how))
    for read in (one_epoch, evaluated):
        with pytest.raises(InputError, match=f"{path.name} has changed during the run"):
            read(loader)


def test_a_file_that_a_table_names_is_noticed_when_it_is_written(tmp_path, monkeypatch):
    loader = loader_of(WRITERS["parquet paths"](tmp_path, [range(8)], True))
    monkeypatch.setattr(listing, "_CLOCK_SLACK_SECONDS", 0)
    assert len(one_epoch(loader)) == 2
    time.sleep(0.02)  # a tick of the file system's clock
    write(tmp_path / "files/1.png", numbered_scene(9)[0])
    with pytest.raises(InputError, match=r"files/1\.png has changed"):
        one_epoch(loader)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_scene_that_is_cut_into_tiles_is_noticed(tmp_path, suffix):
    keys = write_mask_folder(tmp_path, 1, size=(32, 32))
    if suffix == "tif":
        (tmp_path / "images/000.png").unlink()
        tifffile.imwrite(tmp_path / "images/000.tif", np.ones((32, 32, 3), "u2"), tile=(16, 16))
    split, path = open_split(keys), tmp_path / f"images/000.{suffix}"
    tiles = open_tiles(split.source, split.decoder, (16, 16), 0)
    swap(path, path.read_bytes())
    with pytest.raises(InputError, match=f"000.{suffix} has changed"):
        tiles.read([1])


@pytest.mark.usefixtures("s3_client")
@pytest.mark.parametrize("name", ["folders", "tfrecord", "parquet", "npz"])
def test_a_store_is_asked_once_in_a_while_and_at_any_damage(s3, tmp_path, monkeypatch, name):
    keys, looks, stat = WRITERS[name](tmp_path, [range(8)], True), [], listing.stat
    url = s3.copy_of(tmp_path)
    loader = loader_of({key: value.replace(str(tmp_path), url) for key, value in keys.items()})
    monkeypatch.setattr(listing, "stat", lambda path: looks.append(path) or stat(path))
    monkeypatch.setattr(listing, "RECHECK_SECONDS", 1000)
    assert len(one_epoch(loader)) == 2 and len(looks) <= 1

    path = f"{url}/{FILES[name]}"
    content = storage.read_bytes(path)
    storage.write_bytes(path, altered(content, "wholly"))
    if name != "npz":  # any bytes are pixels
        with pytest.raises(InputError, match="has changed"):
            one_epoch(replace(loader, split=pickle.loads(pickle.dumps(loader.split))))
    storage.write_bytes(path, altered(content, "slightly"))
    monkeypatch.setattr(listing, "RECHECK_SECONDS", 0)
    with pytest.raises(InputError, match="has changed"):
        one_epoch(loader)
    storage.write_bytes(path, content)
    assert len(one_epoch(loader)) == 2


def test_another_hosts_own_copy_is_no_change_until_it_is_written_again(tmp_path):
    (path := tmp_path / "a").write_bytes(b"abc")

    def read(listed_at):
        listed = storage.Listed(host="the driver", at=listed_at)
        return storage.read_bytes(storage.pin(str(path), 3, storage.version_of("1/1"), listed))

    assert read(time.time()) == b"abc"
    with pytest.raises(InputError, match="has changed"):
        read(time.time() - 60)
