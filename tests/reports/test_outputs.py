"""An output folder replaces only an untouched earlier result, and never mixes two."""

import hashlib
import io
import json
import re
import tempfile
from pathlib import Path

import pytest

from dbx_lib import InputError, storage
from dbx_lib.reports.outputs import OutputFolder
from tests.strict_store import StrictStore, strict_url

NAMES = ("examples.csv", "confusion.png", "metrics.json")
FIRST = {name: b"first " + name.encode() for name in NAMES}
SECOND = {"examples.csv": b"second", "metrics.json": b"{}"}


@pytest.fixture(params=[str, strict_url], ids=["disk", "no rename or append"])
def place(request, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "out", request.param(tmp_path / "out")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name[0] != "_"}


def test_an_untouched_result_is_replaced_whole_and_other_files_stay(place):
    folder, output = place[0], OutputFolder(place[1], NAMES, kind="report")
    output.write(FIRST | {"no_longer_written.csv": b""})
    (folder / "notes.txt").write_bytes(b"mine")
    OutputFolder(place[1], ["chart.png"], kind="benchmark").write({"chart.png": b"chart"})
    output.check()
    output.write(SECOND)
    assert contents(folder) == SECOND | {"notes.txt": b"mine", "chart.png": b"chart"}


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_is_edited_during_the_work_stays_and_the_work_is_kept(place, name):
    folder, output = place[0], OutputFolder(place[1], NAMES, kind="report")
    output.write(FIRST)
    output.check()
    (folder / name).write_bytes(edited := FIRST[name].upper())
    with pytest.raises(InputError, match=f"has a {name} that was edited") as refusal:
        output.write(SECOND)
    assert contents(folder) == FIRST | {name: edited}
    assert contents(Path(re.search(r"kept in (.*)\.$", str(refusal.value))[1])) == SECOND
    with pytest.raises(InputError, match=f"has a {name} that was edited"):
        output.check()


@pytest.mark.parametrize("kind", ["report", None])
def test_a_file_that_appears_between_two_writes_stays(place, kind):
    folder = place[0]

    class Slow(io.BytesIO):
        def read(self, size=-1):
            if (folder / "examples.csv").exists():
                (folder / "metrics.json").write_bytes(b"mine")
            return super().read(size)

    with pytest.raises(InputError, match=r"has (a )?metrics\.json"):
        OutputFolder(place[1], NAMES, kind=kind).write(SECOND | {"examples.csv": Slow(b"rows")})
    assert [file.name for file in folder.iterdir()] == ["metrics.json"]
    assert contents(folder) == {"metrics.json": b"mine"}


def test_a_result_without_a_kind_is_never_replaced(place):
    (output := OutputFolder(place[1], NAMES)).write(SECOND)
    assert storage.list_names(place[1]) == [*SECOND]
    with pytest.raises(InputError, match=r"has examples\.csv already"):
        output.check()


def test_a_full_store_leaves_no_part_of_a_result(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(StrictStore, "room", 1000)
    output = OutputFolder(strict_url(tmp_path / "out"), NAMES, kind="report")
    with pytest.raises(InputError, match="No space left"):
        output.write(FIRST | {"metrics.json": bytes(2000)})
    assert not [*(tmp_path / "out").iterdir()]


def test_an_audit_of_format_1_is_replaced_and_a_newer_record_is_refused(tmp_path):
    (tmp_path / "labels.csv").write_bytes(b"old")
    record = {"format_version": 1, "sha256": {"labels.csv": hashlib.sha256(b"old").hexdigest()}}
    (tmp_path / "audit.json").write_text(json.dumps({"dbx_lib_audit": record}))
    output = OutputFolder(str(tmp_path), ["labels.csv"], kind="audit", record_name="audit.json")
    output.write({"labels.csv": b"new"})
    assert (tmp_path / "labels.csv").read_bytes() == b"new"
    newer = record | {"format_version": 2}
    (tmp_path / "audit.json").write_text(json.dumps({"dbx_lib_audit": newer}))
    with pytest.raises(InputError, match="Upgrade dbx-lib"):
        output.check()


def test_a_command_that_must_not_stop_writes_beside_an_edited_result(place):
    folder, output = place[0], OutputFolder(place[1], NAMES, kind="report")
    assert output.write_or_beside(FIRST) == place[1]
    (folder / "examples.csv").write_bytes(b"mine")
    for files in (FIRST, SECOND):
        assert output.write_or_beside(files) == f"{place[1]}/report-2"
    assert contents(folder / "report-2") == SECOND
    assert (folder / "examples.csv").read_bytes() == b"mine"
