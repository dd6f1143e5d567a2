"""The contract that every source keeps, then what is particular to each."""

import os
import pickle
import shutil
import unicodedata
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import numpy as np
import pytest

from dbx_lib import storage
from dbx_lib.data.example import decode_example
from dbx_lib.data.sources import AnySource, ImageFolder, MaskFolder
from dbx_lib.errors import InputError
from tests.pictures import numbered_scene, open_split, write, write_image_folder, write_mask_folder

WRITERS = {ImageFolder: write_image_folder, MaskFolder: write_mask_folder}


@pytest.fixture(params=get_args(AnySource))
def keys(request, tmp_path):
    """Ten numbered scenes in `data/`, in each format."""
    return WRITERS[request.param](tmp_path / "data", 10)


def moved(keys, old, new):
    return {key: value.replace(str(old), str(new)) for key, value in keys.items()}


def examples(split):
    def fetch(position):
        return decode_example(split.source.read([position])[0], split.coding)[0]

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(fetch, range(len(split))))


def numbers(split):
    return [example.pixels()[0, 0, 0] for example in examples(split)]


def test_a_pickled_source_gives_threads_each_example_by_position(keys):
    split = pickle.loads(pickle.dumps(open_split(keys)))
    assert len(split) == 10 and split.source.example_bytes > 256
    for number, example in enumerate(examples(split)):
        pixels, mask = numbered_scene(number)
        np.testing.assert_array_equal(example.pixels(), pixels)
        np.testing.assert_array_equal(example.labels(), mask if "masks" in keys else number // 5)


@pytest.mark.parametrize("home", ["dbfs:/a", "/dbfs/a", "/Volumes/a", "memory://{id}"])
def test_a_source_is_the_same_on_any_store(keys, tmp_path, monkeypatch, home):
    monkeypatch.setenv("DBX_LIB_MOUNT_ROOT", str(tmp_path))
    home, root, original = home.format(id=uuid.uuid4().hex), tmp_path / "data", open_split(keys)
    for path in root.rglob("*.png"):
        storage.write_bytes(f"{home}/{path.relative_to(root)}", path.read_bytes())
    shutil.rmtree(root)
    copy = open_split(moved(keys, root, home))
    assert copy.fingerprint == original.fingerprint and numbers(copy) == list(range(10))


def test_the_fingerprint_follows_content_and_not_times(keys, tmp_path):
    path = min(tmp_path.rglob("003.png"))
    content = write(path, path.read_bytes() + b"a").read_bytes()
    before = open_split(keys).fingerprint
    os.utime(path, (0, 0))
    assert open_split(keys).fingerprint == before
    write(path, content[:-1] + b"b")
    assert open_split(keys).fingerprint != before


def test_d18_clutter_adds_no_example_and_no_class(keys, tmp_path):
    before = open_split(keys)
    for folder in [tmp_path / "data", *(tmp_path / "data").iterdir()]:
        for name in (".ipynb_checkpoints/a.png", "__MACOSX/a.png", "._a.jpg", ".DS_Store"):
            write(folder / name, b"clutter")
        for name in ("Thumbs.db", "LICENSE", "notes.txt", "000.mat", "_SUCCESS"):
            write(folder / name, b"clutter")
    after = open_split(keys)
    assert (after.fingerprint, after.class_names()) == (before.fingerprint, before.class_names())


def test_a_missing_or_empty_folder_is_named(keys, tmp_path):
    with pytest.raises(InputError, match=r"gone.*which is not a folder"):
        open_split(moved(keys, tmp_path / "data", tmp_path / "gone"))
    for path in tmp_path.rglob("*.png"):
        path.unlink()
    with pytest.raises(InputError, match="which holds no pictures"):
        open_split(keys)


def test_a_held_out_part_is_disjoint_from_the_rest(keys):
    kept, held = open_split(keys).divide(0.3)
    assert len(held) == 3 and sorted(numbers(kept) + numbers(held)) == list(range(10))


def test_a_label_out_of_range_names_a_file_and_the_fixes(keys):
    with pytest.raises(InputError, match=r"\.png has the label values .*label_offset.*label_map"):
        open_split(keys | {"label_offset": 1})


@pytest.mark.parametrize(
    "ordered", [("2", "9", "10"), ("10", "2", "a"), ("license", "passport", "readme")]
)
def test_classes_are_sorted_by_number_where_all_are_numbers(tmp_path, ordered):
    split = open_split(write_image_folder(tmp_path, 3, classes=ordered), 3)
    assert split.class_names() == list(ordered)
    assert [example.label for example in examples(split)] == numbers(split)


def test_d18_a_class_missing_from_validation_shifts_no_label(tmp_path):
    keys = write_image_folder(tmp_path, 2, classes=[unicodedata.normalize("NFD", "émeu")])
    split = open_split(keys, 3, training=False, class_names=("cat", "dog", "émeu"))
    assert [example.label for example in examples(split)] == [2, 2]


def test_a_class_that_training_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"class 'dogs'.*Did you mean 'dog'"):
        open_split(write_image_folder(tmp_path, 2, classes=["dogs"]), class_names=("cat", "dog"))


def test_merged_classes_keep_their_names(tmp_path):
    keys = write_image_folder(tmp_path, 3, classes="abc") | {"label_map": {2: 0}}
    assert open_split(keys).class_names() == ["a+c", "b"]


def test_a_picture_outside_the_class_folders_is_refused(tmp_path):
    write(tmp_path / "loose.png", numbered_scene(0)[0])
    with pytest.raises(InputError, match=r"loose\.png is in no class folder"):
        open_split(write_image_folder(tmp_path, 2))


def test_a_picture_without_its_mask_is_named(tmp_path):
    keys = write_mask_folder(tmp_path, 3)
    (tmp_path / "masks/001.png").unlink()
    with pytest.raises(InputError, match=r"images/001\.png has no mask in .*masks \(1 of 3"):
        open_split(keys)


def test_two_pictures_with_one_stem_are_refused(tmp_path):
    write(tmp_path / "images/001.jpg", b"a")
    with pytest.raises(InputError, match=r"001\.jpg and 001\.png"):
        open_split(write_mask_folder(tmp_path, 3))


@pytest.mark.parametrize(("outer", "inner"), [("images", "masks"), ("masks", "images")])
def test_one_folder_of_a_pair_may_lie_inside_the_other(tmp_path, outer, inner):
    keys = write_mask_folder(tmp_path, 3)
    keys[inner] = shutil.move(keys[inner], keys[outer])
    assert numbers(open_split(keys)) == [0, 1, 2]
    for path in (tmp_path / outer).glob("*.png"):
        path.unlink()
    with pytest.raises(InputError, match=f"'{outer}' is .* holds no pictures outside"):
        open_split(keys)


@pytest.mark.parametrize(
    "content",
    [
        b"003\n001",
        b"#Image CLASS-ID\n\n001 1 1 1\n003 2 1 2\n",
        b'"001.png",cat\r\n./003.png;dog\r\n',
        "001\r\n003\r\n".encode("utf-8-sig"),
        "001\t1\r\n003\t2\r\n".encode("utf-16"),
    ],
)
def test_a_list_picks_pictures_by_its_first_column(tmp_path, content):
    keys = write_mask_folder(tmp_path, 5) | {"list": write(tmp_path / "list.txt", content)}
    (tmp_path / "masks/004.png").unlink()
    assert numbers(open_split(keys)) == [1, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"001\n009\n", r"Line 2 of .*list\.txt, '009', names no picture"),
        (b"001\n001.png\n", "lists '001' more than once"),
        (b"# nothing\n", "is empty"),
        (b"caf\xe9\n", "is not UTF-8"),
    ],
)
def test_a_bad_list_is_explained(tmp_path, content, message):
    keys = write_mask_folder(tmp_path, 2) | {"list": write(tmp_path / "list.txt", content)}
    with pytest.raises(InputError, match=message):
        open_split(keys)
