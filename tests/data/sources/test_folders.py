"""The two formats of one file per picture."""

import os
import shutil
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbx_lib.data.sources import files
from dbx_lib.data.sources.lists import read_list, spellings
from dbx_lib.errors import InputError
from tests.pictures import encode, numbered_scene, write, write_image_folder, write_mask_folder
from tests.splits import examples, labels, numbers, open_split


@pytest.fixture(params=[write_image_folder, write_mask_folder])
def keys(request, tmp_path):
    return request.param(tmp_path / "data", 10)


def moved(keys, old, new):
    return {key: value.replace(str(old), str(new)) for key, value in keys.items()}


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
        b"sep=;\n001;a\n;\n003;b\n;\n",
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


@pytest.mark.parametrize("format", ["BMP", "WEBP", "TIFF", "GIF"])
def test_pictures_are_known_by_content_whatever_they_are_called(tmp_path, format):
    names = ["a b/A [1].JPG", "a b/no suffix", "é (2)/x*?.jpeg", "é (2)/Ünï %20 #.PNG"]
    for number, name in enumerate(names):
        flat = numbered_scene(number)[0][:1, :1].repeat(4, 0).repeat(4, 1)
        write(tmp_path / "[set] 1" / name, encode(flat, format, lossless=True))
    split = open_split({"type": "image_folder", "path": tmp_path / "[set] 1"})
    assert (numbers(split), split.class_names()) == ([0, 1, 2, 3], ["a b", "é (2)"])


def test_label_map_takes_class_names(tmp_path):
    keys = write_image_folder(tmp_path, 3, classes="abc")
    assert labels(open_split(keys | {"label_map": {"c": 0, "a": 1}})) == [1, 1, 0]
    with pytest.raises(InputError, match=r"label_map has 'd', which is no class.*a, b, c"):
        open_split(keys | {"label_map": {"d": 0}})


def test_many_folders_are_listed_apart_in_the_same_order(tmp_path, monkeypatch):
    keys = write_image_folder(tmp_path, 8, classes=["a", "a b", "a-b", "ab"])
    (tmp_path / "a/loop").symlink_to(tmp_path)
    together = open_split(keys, 4)
    monkeypatch.setattr(files, "MANY_FOLDERS", 2)
    assert open_split(keys, 4).fingerprint == together.fingerprint


def test_skipping_leaves_out_a_picture_without_its_mask(tmp_path, capsys):
    keys = write_mask_folder(tmp_path, 3) | {"skip_unreadable": True}
    (tmp_path / "masks/001.png").unlink()
    assert numbers(open_split(keys)) == [0, 2]
    assert "skipped 1 file(s)" in capsys.readouterr().err


@given(
    st.sets(st.text("ab1 ,.é[]-", min_size=1, max_size=6).map(lambda s: f"x{s}y"), min_size=1),
    st.sampled_from(["{}", "{}.png", '"{}.png",3', "{}\t1 1", "./{}.png;a", "  {}  "]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n# note\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_list_gives_back_its_names(tmp_path_factory, stems, line, ending, encoding):
    text = ending.join(line.format(stem) for stem in stems)
    path = write(tmp_path_factory.getbasetemp() / "list.txt", text.encode(encoding))
    assert read_list(str(path), spellings(stems, "images"), "images") == (list(stems), [])
