import numpy as np

from dbx_lib.data import digests
from dbx_lib.data.digests import identify
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources.files import FileSource, list_pictures
from tests import formats
from tests.pictures import encode, write
from tests.splits import open_split

BLANK = bytes(20_000)


def files(folder, contents):
    for number, content in enumerate(contents):
        write(folder / f"{number:04}.bmp", content)
    source = FileSource.of(list_pictures(str(folder), "path"), labels=None)
    return identify(source, Workspace("work"), "data")


def test_large_files_that_differ_only_at_an_end_are_no_copies(tmp_path):
    ours = files(tmp_path / "a", [b"1" + BLANK, b"2" + BLANK, b"1" + BLANK, BLANK + b"12", b""])
    theirs = files(tmp_path / "b", [b"2" + BLANK, BLANK + b"34", b""])
    assert len(set(ours.digests.exact)) == 4
    assert ours.among(theirs).tolist() == [False, True, False, False, False]
    # Only the digests are left of a stored run's pictures.
    later = files(tmp_path / "c", [b"3" + BLANK, b"1" + BLANK, BLANK + b"12", BLANK + b"56"])
    assert later.among(ours.digests).tolist() == [False, True, True, False]


def test_a_picture_has_one_digest_in_every_format(tmp_path):
    contents = [
        encode(pixels)
        for pixels in np.random.RandomState(0).randint(256, size=(4, 48, 48, 3), dtype=np.uint8)
    ]
    assert len(contents[0]) > digests._WINDOW_BYTES
    rows = {"image": contents, "label": [0, 1, 0, 1]}
    expected = files(tmp_path / "files", contents).digests.quick
    paths = [str(path) for path in sorted((tmp_path / "files").iterdir())]
    for keys in (
        formats.write_rows(tmp_path / "a.parquet", rows, row_group_size=3),
        formats.write_rows(tmp_path / "b.parquet", rows | {"image": paths}),
        formats.write_records(
            tmp_path / "c", ({"image": c, "label": n % 2} for n, c in enumerate(contents))
        ),
    ):
        found = identify(open_split(keys).source, Workspace("work"), "data")
        np.testing.assert_array_equal(found.digests.quick, expected)


def test_large_data_is_read_in_part_and_once_until_it_changes(tmp_path, monkeypatch):
    read, middles = [], digests.read_middles

    def counting(*arguments):
        for size, middle in middles(*arguments):
            read.append(len(middle))
            yield size, middle

    monkeypatch.setattr(digests, "read_middles", counting)
    monkeypatch.setattr(digests, "_whole_digest", lambda *_: read.append(0))
    first = files(tmp_path, (b"%05d" % number * 2000 for number in range(2000)))
    assert len(read) == 2001 and max(read) == digests._WINDOW_BYTES
    read.clear()
    assert files(tmp_path, []).digests.exact.tolist() == first.digests.exact.tolist()
    assert len(read) == 1
    write(tmp_path / "0007.bmp", b"other" * 2000)
    assert np.flatnonzero(files(tmp_path, []).digests.exact != first.digests.exact).tolist() == [7]
