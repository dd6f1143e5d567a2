"""How much is read, and how often."""

import functools
import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from dbx_lib import storage
from dbx_lib.data import order
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.prepare import sampling
from dbx_lib.data.scratch import staging
from dbx_lib.data.sources import tfrecord
from dbx_lib.storage import reading
from tests import formats
from tests.splits import evaluated, numbers, open_split, ranks

PARTS = [range(start, start + 8) for start in range(0, 240, 8)]
SEEKING = ["folders", "tfrecord", "tfrecord gzip", "parquet", "npz"]


@pytest.fixture
def reads(monkeypatch):
    """Bytes by path."""
    counts, with_retries = Counter(), reading.with_retries

    def counting(path, action):
        content = with_retries(path, action)
        counts[path] += len(content)
        return content

    monkeypatch.setattr(reading, "with_retries", counting)
    return counts


@pytest.mark.parametrize("name", SEEKING)
@pytest.mark.parametrize("window_steps", [1024, 3])
def test_each_rank_reads_about_its_share_of_the_bytes(
    tmp_path, monkeypatch, reads, name, window_steps
):
    monkeypatch.setattr(order, "MAX_WINDOW_STEPS", window_steps)
    split = open_split(formats.WRITERS[name](tmp_path, PARTS, masks=False))
    total = sum(file.size for file in storage.walk_files(str(tmp_path)))
    monkeypatch.setattr("dbx_lib.storage.listing.with_retries", None)  # a rank lists nothing
    for rank in ranks(Loader(split=split, image_size=(4, 4), global_batch_size=4), 4):
        for batches in (lambda r: r.training_batches(0), evaluated):
            reads.clear()
            list(batches(replace(rank, split=pickle.loads(pickle.dumps(split)))))
            assert 0.15 < reads.total() / total < 0.36


@pytest.mark.parametrize("name", ["tfrecord", "parquet"])
def test_an_index_is_kept_until_a_file_changes(tmp_path, monkeypatch, reads, name):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 1)
    monkeypatch.setenv("DBX_LIB_CACHE_DIR", str(cache := tmp_path / "cache"))
    write = functools.partial(formats.WRITERS[name], tmp_path / "data", masks=False)
    keys = write(PARTS)

    def files_read():
        reads.clear()
        open_split(keys)
        return sum("/data/" in path for path in reads)

    assert [files_read(), files_read()] == [30, 2]
    (index,) = cache.iterdir()
    index.write_bytes(index.read_bytes()[:-9])
    assert [files_read(), files_read()] == [30, 2]
    write([[3]])
    assert files_read() == 30 and numbers(open_split(keys))[:2] == [3, 8]


def test_large_records_make_small_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "BLOCK_BYTES", 2000)
    split = open_split(formats.tfrecord(tmp_path, [range(30), range(30, 32)], masks=False))
    assert 1 < split.source.block_sizes.max() < 5 and numbers(split) == list(range(32))


def test_the_stage_keeps_only_the_blocks_that_were_read_last(monkeypatch):
    monkeypatch.setattr(staging, "MAX_BLOCKS", 2)
    stage, filled = staging.Stage(), []

    def read(block):
        def items():
            filled.append(block)
            return [b"", block.encode() * 3]

        return stage.read(block, items, [1, 0])

    assert [read(block) for block in "abacab"] == [[c.encode() * 3, b""] for c in "abacab"]
    assert filled == [*"abcb"]


def test_the_index_of_a_folder_takes_a_few_bytes_a_file(tmp_path):
    split = open_split(formats.folders(tmp_path, PARTS, masks=False))
    assert len(pickle.dumps(split.source)) < 50 * 240
    np.testing.assert_array_equal(split.source.labels.values, [0] * 120 + [1] * 120)
