import gzip
import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbx_lib.data.formats import tfrecord
from dbx_lib.errors import InputError
from tests import formats
from tests.formats import write_records
from tests.pictures import encode, numbered_scene, write
from tests.splits import examples, labels, numbers, open_split

SKIP = {"skip_unreadable": True}


def scenes(count, image=encode, **more):
    return [{"image": image(numbered_scene(n)[0]), "label": n % 2, **more} for n in range(count)]


def first_pixels(keys):
    return examples(open_split(keys))[0].pixels()


@pytest.mark.parametrize("name", ["data", "data.gz", "data.tfrecord", "DATA.TXT"])
@pytest.mark.parametrize("compression", ["GZIP", "ZLIB", ""])
def test_d20_compression_is_known_by_content(tmp_path, compression, name, capsys):
    keys = write_records(tmp_path / name, scenes(4), compression)
    assert (
        numbers(open_split(keys)) == numbers(open_split(keys | {"path": tmp_path})) == [0, 1, 2, 3]
    )
    assert ("local disk" in capsys.readouterr().err) == bool(compression)


def test_d20_compressions_may_be_mixed_and_joined(tmp_path):
    for number, compression in enumerate(["GZIP", "ZLIB", "", "GZIP"]):
        write_records(tmp_path / f"{number}", scenes(4)[number : number + 1], compression)
    write_records(tmp_path / "empty.gz", [], "GZIP")
    write(tmp_path / "0", (tmp_path / "0").read_bytes() + (tmp_path / "3").read_bytes())
    assert numbers(open_split({"type": "tfrecord", "path": tmp_path})) == [0, 3, 1, 2, 3]


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_length_that_looks_like_compression_is_not_taken_for_it(length):
    assert tfrecord.compression_of(tfrecord.frame(bytes(length))[:12]) is None


@pytest.mark.parametrize(
    ("image", "features", "keys"),
    [
        (np.ndarray.tobytes, {}, {"shape": [16, 16, 3]}),
        (np.ndarray.tobytes, {"height": 16, "width": 16}, {}),
        (np.ndarray.tobytes, {"rows": 16, "cols": 16}, {"shape": ["rows", "cols", 3]}),
        (lambda p: np.moveaxis(p, -1, 0).tobytes(), {}, {"shape": [3, 16, 16]}),
        (encode, {"image/height": 16, "image/width": 16, "image/channels": 3}, {}),
        (np.ravel, {}, {"shape": [16, 16, 3]}),
        (lambda p: p / 255, {}, {"shape": [16, 16, 3]}),
        (lambda p: p / 255 - 0.5, {}, {"shape": [16, 16, 3]}),
        (lambda p: p / 127.5 - 1, {}, {"shape": [16, 16, 3]}),
        (lambda p: p * 1.0, {}, {"shape": [16, 16, 3]}),
        (
            lambda p: (p / 51 - 2).astype("f4").tobytes(),
            {"height": 16, "width": 16, "depth": 3},
            {"pixel_range": [-2, 3]},
        ),
    ],
)
def test_raw_pixels_in_any_layout_give_the_picture(tmp_path, image, features, keys):
    keys = write_records(tmp_path / "a", scenes(2, image, **features)) | keys
    np.testing.assert_array_equal(first_pixels(keys), numbered_scene(0)[0])


@pytest.mark.parametrize(
    ("image", "keys", "message"),
    [
        (encode, {"image_key": "img"}, "has no 'img'. It has: id, image, label. Set 'image_key'"),
        (encode, {"label_key": "class"}, "has no 'class'. It has: id, image, label"),
        (encode, {"shape": ["h", "w"]}, "has no 'h'"),
        (encode, {"label_key": "image"}, "holds a mask or other binary data, but classification"),
        (np.ndarray.tobytes, {}, r"raw pixels\? .* shape: \[16, 16, 3\]"),
        (np.ndarray.tobytes, {"shape": [8, 8, 3]}, "has 768 bytes, but .* take 192"),
        (np.ravel, {}, r"a7 \(record 0 of .*flat list of numbers.*shape: \[16, 16, 3\]"),
        (lambda p: p / 51 - 2, {"shape": [16, 16, 3]}, r"pixel_range: \[-2, 3\]"),
        (lambda p: p * 1.0, {"shape": [16, 16, 3], "pixel_range": [0, 1]}, "outside 0 to 1"),
    ],
)
def test_a_wrong_setting_says_what_the_file_has(tmp_path, image, keys, message):
    with pytest.raises(InputError, match=message):
        open_split(write_records(tmp_path / "a", scenes(2, image, id=b"a7")) | keys)


def test_classes_are_no_masks(tmp_path):
    with pytest.raises(InputError, match=r"'label' in .* holds 0, but segmentation needs a mask"):
        open_split(write_records(tmp_path / "a", scenes(2)), masks=True)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_d17_a_file_that_is_cut_short_is_named_and_its_whole_records_can_be_kept(
    tmp_path, compression
):
    keys = write_records(path := tmp_path / "a", scenes(200), compression)
    write(path, path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"/a is cut short after 19\d record.*skip_unreadable"):
        open_split(keys)
    kept = numbers(open_split(keys | SKIP))
    assert len(kept) >= 190 and kept == list(range(len(kept)))


def test_d17_a_damaged_or_unlabelled_record_is_named_and_spares_its_neighbours(tmp_path):
    records = scenes(5)
    del records[3]["label"]
    keys = write_records(path := tmp_path / "a", records)
    write(path, path.read_bytes().replace(records[1]["image"], records[1]["image"][::-1]))
    with pytest.raises(InputError, match=r"record 1 of .*/a does not match its checksum"):
        open_split(keys)
    split = open_split(keys | SKIP, training=False)
    records = split.source.read(range(5))
    assert [record.label for record in records] == [0, None, 0, None, 0]
    with pytest.raises(InputError, match=r"record 3 of .*/a has no label"):
        split.decoder(records[3])


def test_companions_are_passed_over_and_a_stranger_is_named(tmp_path):
    keys = formats.tfrecord(tmp_path, [[0, 1]], masks=False)
    for name in ("labels.txt", "info.json", "data-0.idx", ".data-0.crc", "_SUCCESS", "README"):
        write(tmp_path / name, b"cat\ndog\n" * len(name))
    write(tmp_path / "photos.tar.gz", gzip.compress(b"photos" * 9))
    assert labels(open_split(keys)) == [0, 1]
    write(tmp_path / "data-1", b"<html>Access denied</html>")
    with pytest.raises(InputError, match="data-1 is not a TFRecord file"):
        open_split(keys)


def test_a_record_past_the_limit_is_refused_before_it_is_read(tmp_path):
    length = struct.pack("<Q", 2**40)
    path = write(tmp_path / "a", length + tfrecord.frame(length)[-4:])
    with pytest.raises(InputError, match=r"Record 0 of .*/a is over 1,024 MiB"):
        open_split({"type": "tfrecord", "path": path})


def read_all(content, compressed=False):
    frames = tfrecord.read_frames(io.BytesIO(content), compressed=compressed, limit=2**20)
    return [tfrecord.unframe(framed) for framed in frames]


@given(st.lists(st.binary(max_size=300), max_size=5), st.sampled_from(["", "GZIP", "ZLIB"]))
def test_framing_agrees_with_tensorflow(tmp_path_factory, payloads, compression):
    import tensorflow as tf

    path = tmp_path_factory.getbasetemp() / "framed"
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for payload in payloads:
            writer.write(payload)
    content = path.read_bytes()
    assert tfrecord.compression_of(content[:12]) == (compression or None)
    assert read_all(content, bool(compression)) == payloads
    assert compression or content == b"".join(map(tfrecord.frame, payloads))


@given(st.lists(st.binary(max_size=40), min_size=1, max_size=4), st.booleans(), st.data())
def test_no_damage_passes_for_other_records(payloads, compressed, data):
    content = b"".join(map(tfrecord.frame, payloads))
    content = bytearray(gzip.compress(content, mtime=0) if compressed else content)
    place = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[place:]
    else:
        content[place] ^= data.draw(st.integers(1, 255))
    try:
        found = read_all(bytes(content), compressed)
    except tfrecord.FramingError:
        return
    assert all(got in (None, wanted) for got, wanted in zip(found, payloads, strict=False))


@given(st.dictionaries(st.text(), st.binary(min_size=1) | st.integers(-(2**63), 2**63 - 1)))
def test_examples_agree_with_tensorflow(values):
    import tensorflow as tf

    theirs = tf.train.Example.FromString(tfrecord.serialise(values))
    ours = tfrecord.Features(theirs.SerializeToString())
    assert set(theirs.features.feature) == set(values)
    assert all(ours.get(key) == value for key, value in values.items())
