"""Large pictures as tiles: split first, every pixel once, and the same from any format."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dbx_lib
from dbx_lib import storage
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.driver.training_data import open_data
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.portable.tiling import cut_windows, stitch
from dbx_lib.specs import IGNORED
from tests import runs
from tests.deep_pictures import by_gdal, land, npy, tiff, write_scenes
from tests.pictures import write
from tests.splits import examples, global_batches

CONTIGUOUS = {"photometric": "minisblack", "planarconfig": "contig"}
SIDES = st.integers(1, 40)


def experiment_of(source, **keys):
    return {
        "task": {"type": "segmentation", "num_classes": 2},
        "model": {"builder": f"{runs.BUILDERS}:smooth"},
        "image_size": 16,
        "bands": "all",
        "tiles": True,
        "train_data": {"pixel_range": [0, 4095]} | source,
        "optimizer": "sgd",
        "global_batch_size": 1,
        "epochs": 1,
    } | keys


def opened(source, **keys):
    return open_data(load_experiment(experiment_of(source, **keys)), Workspace("work"), None)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(5, 40), st.integers(5, 40)), min_size=2, max_size=4),
    st.tuples(st.integers(3, 24), st.integers(3, 24)),
    st.sampled_from([0, 0.25, 0.5]),
    st.integers(0, 1),
)
def test_pictures_are_split_first_and_validation_has_each_pixel_once(
    tmp_path_factory, sizes, tile, overlap, fold
):
    root, first, ids = tmp_path_factory.mktemp("scenes"), 1, []
    for number, size in enumerate(sizes):
        ids.append(np.arange(first, first := first + size[0] * size[1]).reshape(size))
        write(root / "images" / f"{number}.tif", tiff(ids[-1].astype("u2"), rowsperstrip=3))
        write(root / "masks" / f"{number}.png", (ids[-1] % 2).astype("u1"))
    source = {"type": "mask_folder", "images": f"{root}/images", "masks": f"{root}/masks"}
    keys = {"image_size": tile, "tiles": {"overlap": overlap}, "validation_fraction": 0.5}
    data = opened(source | {"pixel_range": [0, 25500]}, **keys, validation_fold=fold)

    def seen(split):
        tiles = examples(split)
        assert {one.size for one in tiles} == {tile}
        pixels = np.rint(np.stack([one.pixels()[..., 0] for one in tiles]) * 100).astype(int)
        labels = np.stack([one.labels() for one in tiles])
        np.testing.assert_array_equal(labels, np.where(pixels, pixels % 2, IGNORED))
        return pixels[pixels > 0].tolist()

    trained, held = seen(data.train), seen(data.validation)
    assert len(held) == len({*held}) and (overlap or len(trained) == len({*trained}))
    assert {*trained} ^ {*held} == {*range(1, first)}
    assert all({*own.flat} <= {*held} or {*own.flat} <= {*trained} for own in ids)


@given(
    st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.sampled_from([0, 0.25, 0.5]), st.booleans()
)
def test_stitching_puts_cut_windows_together_again(size, window, overlap, tapered):
    pixels = np.random.RandomState(0).rand(*size, 2).astype(np.float32)
    strips = stitch(cut_windows(pixels, window, overlap), size, window, overlap, tapered=tapered)
    np.testing.assert_allclose(np.concatenate([*strips]), pixels, atol=1e-5)


def test_blending_leaves_no_seam_between_windows_that_disagree():
    def largest_jump(tapered):
        windows = (np.full((32, 32, 1), n % 2, np.float32) for n in range(4))
        (row, *_), *_ = stitch(windows, (32, 104), (32, 32), 0.25, tapered=tapered)
        return np.abs(np.diff(row[:, 0])).max()

    assert largest_jump(True) < 0.12 < 0.5 <= largest_jump(False)


def test_every_format_and_worker_count_gives_the_same_batches(tmp_path):
    sizes, found = [(150, 140), (33, 50), (9, 70)], []
    ways = [
        (by_gdal, "tif", {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "lzw"}),
        (by_gdal, "tif", {"interleave": "band"}),
        (tiff, "tif", CONTIGUOUS),
        (npy, "npy", {}),
    ]
    for number, (save, suffix, options) in enumerate(ways):
        train = opened(write_scenes(tmp_path / str(number), sizes, save, suffix, **options)).train
        loader = Loader(split=train, image_size=(16, 16), global_batch_size=7)
        found.append(global_batches(loader, 1 + number % 3))
    assert len(train) == 10 * 9 + 3 * 4 + 5
    for other in found[1:]:
        np.testing.assert_equal(other, found[0])


def test_a_tile_of_a_tiff_is_read_without_the_rest(tmp_path, monkeypatch):
    source = write_scenes(tmp_path, [(1024, 1024)], tile=(64, 64), compression="zlib", **CONTIGUOUS)
    write(tmp_path / "masks/0.tif", tiff(land(0, (1024, 1024))[1], tile=(64, 64)))
    (tmp_path / "masks/0.png").unlink()
    train, lengths, read_range = opened(source, image_size=64).train, [], storage.reading.read_range
    monkeypatch.setattr(storage, "read_bytes", None)
    monkeypatch.setattr(
        storage.reading, "read_range", lambda p, a, b: lengths.append(b - a) or read_range(p, a, b)
    )
    (record,) = train.source.read([200])
    np.testing.assert_array_equal(
        train.decoder(record).labels(), land(0, (1024, 1024))[1][768:832, 512:576]
    )
    assert sum(lengths) < (tmp_path / "images/0.tif").stat().st_size / 10


@pytest.mark.parametrize("way", ["tag", "NaN", "mask"])
def test_labels_are_ignored_where_there_is_no_data_also_once_packed(tmp_path, way):
    (values, mask), valid = land(0, (19, 40)), np.tri(19, 40, 25, bool)
    blanked = np.where(valid[..., None], values.astype("f4"), {"tag": -9999}.get(way, np.nan))
    content = {"tag": lambda: by_gdal(blanked, nodata=-9999), "NaN": lambda: by_gdal(blanked)}
    source = write_scenes(tmp_path, [(19, 40)])
    write(tmp_path / "images/0.tif", content.get(way, lambda: by_gdal(values, valid))())
    packed = dbx_lib.pack(experiment_of(source), tmp_path / "packed")["train_data"]
    for own in (source, packed):
        split = dbx_lib.check(experiment_of(own)).splits["train_data"]
        assert list(split.classes.values()) == np.bincount(mask[valid]).tolist()
        assert (split.examples, split.ignored_pixels) == (6, np.sum(~valid))
        tiles = examples(opened(own).train)
        assert sum(np.sum(one.labels() != IGNORED) for one in tiles) == valid.sum()
        assert not any(one.pixels()[one.labels() == IGNORED].any() for one in tiles)


def test_a_few_large_scenes_are_pointed_to_tiles(tmp_path):
    source = write_scenes(tmp_path, [(160, 160)] * 3, **CONTIGUOUS)
    keys = {"augment": ["random_crop"], "global_batch_size": 8}
    with pytest.raises(dbx_lib.InputError, match=r"3 examples.*set tiles: true"):
        dbx_lib.train(experiment_of(source, tiles=None, **keys), "run")
    assert "tiles: true" in dbx_lib.check(experiment_of(source, tiles=None)).warnings[0]
    assert len(opened(source, **keys).train) == 300


def test_faults_name_the_scene(tmp_path):
    source = write_scenes(tmp_path, [(32, 32)] * 3, **CONTIGUOUS)
    with pytest.raises(dbx_lib.InputError, match="tiles needs masks"):
        opened({"type": "parquet", "path": "a"}, task="classification")
    write(tmp_path / "images/1.tif", b"II*\0 cut short")
    with pytest.raises(dbx_lib.InputError, match=r"1\.tif cannot be decoded"):
        opened(source)
    assert len(opened(source | {"skip_unreadable": True}).train) == 8
    write(tmp_path / "masks/2.png", np.zeros((5, 5), "u1"))
    (_, problem, *_) = dbx_lib.check(experiment_of(source)).splits["train_data"].unreadable
    assert "2.tif is 32x32 when upright, but its mask" in problem


def test_one_scene_cannot_be_split(tmp_path):
    with pytest.raises(dbx_lib.InputError, match="holds out whole pictures"):
        opened(write_scenes(tmp_path, [(32, 32)]), validation_fraction=0.2)
