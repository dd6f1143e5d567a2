"""A result that says success lacks no row, names each row, and has replaced nothing."""

import csv
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import dbx_lib
from dbx_lib.data.prepare.unlabelled import open_pictures
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.portable.scaling import Scaling
from dbx_lib.reports.outputs import OutputFolder
from dbx_lib.tools import export
from dbx_lib.tools.predict import pipeline
from tests import formats, runs
from tests.audit_data import small_backbone
from tests.pictures import write

PARTS = [range(4), range(4, 8), range(8, 12)]


def sheet(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def cut(file, keep):
    file.write_bytes(file.read_bytes()[:keep])
    return file.name


def damaged(kind, root):
    """A source of which a part is lost, and the name that a refusal must have."""
    if kind == "tfrecord":
        return formats.tfrecord(root, PARTS, False), cut(root / "data-1", -9)
    if kind == "list":
        names = write(root / "list.txt", b"000\nlost\n001\n")
        return formats.folders(root, PARTS, True) | {"list": str(names)}, "lost"
    if kind == "sheet":
        source = formats.sheet(root, PARTS, False)
        (root / "images/005.png").unlink()
        return source, "005"
    source = formats.parquet(root, PARTS, False)
    name = cut(root / "part-1.parquet", 0 if kind == "empty parquet" else -9)
    return {"type": "petastorm", "url": str(root)} if kind == "petastorm" else source, name


@pytest.mark.parametrize(
    "kind", ["parquet", "empty parquet", "petastorm", "tfrecord", "sheet", "list"]
)
def test_input_that_lacks_a_part_is_refused_by_name(tmp_path, kind):
    source, name = damaged(kind, tmp_path)
    with pytest.raises(dbx_lib.InputError, match=name):
        open_pictures(source, Workspace("work"), Scaling())
    (gap,) = open_pictures(source | {"skip_unreadable": True}, Workspace("work"), Scaling()).gaps
    assert name in gap


@pytest.mark.parametrize("kind", ["parquet", "empty parquet"])
def test_audit_and_pack_refuse_a_file_that_is_cut_short(tmp_path, in_process, kind):
    source, name = damaged(kind, tmp_path / "data")
    keys = {"task": "classification", "train_data": source, "validation_data": None}
    for command in (dbx_lib.audit, dbx_lib.pack):
        with pytest.raises(dbx_lib.InputError, match=name):
            command(runs.tiny_experiment(tmp_path, "classifier") | keys, "out")
    assert not [*Path("out").glob("**/*")]


def test_a_part_that_is_skipped_on_request_has_a_row_and_is_counted(trained, in_process, tmp_path):
    source, name = damaged("parquet", tmp_path)
    run, skipping = trained("classifier")[1], source | {"skip_unreadable": True}
    for command in (dbx_lib.predict, dbx_lib.embed):
        with pytest.raises(dbx_lib.InputError, match=f"{name} is cut short"):
            command(run, tmp_path, "out")
    assert not Path("out").exists()
    predicted, embedded = dbx_lib.predict(run, skipping, "a"), dbx_lib.embed(run, skipping, "b")
    assert (predicted.predicted, predicted.unreadable) == (8, 1)
    assert (embedded.embedded, embedded.unreadable) == (8, 1)
    for rows in (sheet(predicted.table), pq.read_table(embedded.table).to_pylist()):
        assert [name in (row["error"] or "") for row in rows] == [False] * 8 + [True]


def test_every_command_writes_a_rows_numeric_id(trained, in_process, tmp_path):
    title = "image_id"
    images, labels = zip(*(formats.encoded(n, False) for n in range(12)), strict=True)
    columns = {"image": images, "label": ["ab"[n] for n in labels], title: range(0, 120, 10)}
    source, ids = formats.write_rows(tmp_path / "a.parquet", columns), [*map(str, columns[title])]
    experiment, run = trained("classifier")
    names = [f"{own} (row {row} of {tmp_path}/a.parquet)" for row, own in enumerate(ids)]
    assert [row["file"] for row in sheet(dbx_lib.predict(run, source, "a").table)] == names
    assert pq.read_table(dbx_lib.embed(run, source, "b").table)["file"].to_pylist() == names
    dbx_lib.evaluate(run, split="test", output="c", overrides=[f"test_data={source}"])
    assert [row["file"] for row in sheet("c/examples.csv")] == names
    experiment = experiment | {"train_data": source, "validation_data": None}
    audit = dbx_lib.audit(experiment, "d", **small_backbone())
    assert {row["file"] for row in sheet(audit.labels)} == {*ids}


@pytest.mark.parametrize(
    ("command", "kind", "name"),
    [
        (dbx_lib.embed, "classifier", "embeddings.parquet"),
        (dbx_lib.predict, "classifier", "predictions.csv"),
        (dbx_lib.predict, "window segmenter", "masks/000.png"),
    ],
)
def test_a_file_that_appears_during_the_work_stays(
    trained, in_process, monkeypatch, tmp_path, command, kind, name
):
    launch, (experiment, run) = pipeline.launch_unless_alone, trained(kind)

    def meanwhile(*arguments):
        write(Path("out", name), b"mine")
        return launch(*arguments)

    monkeypatch.setattr(pipeline, "launch_unless_alone", meanwhile)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(dbx_lib.InputError, match=name):
        command(run, experiment["validation_data"], "out")
    assert Path("out", name).read_bytes() == b"mine"


def test_an_export_whose_name_is_taken_meanwhile_leaves_none_of_its_files():
    ours, mine = write(Path("ours"), b"ours"), write(Path("out/export-1.json"), b"mine")
    with pytest.raises(dbx_lib.InputError, match=r"has export-1\.json already"):
        copies = export._opened([(ours, "model-1.keras"), (ours, mine.name)])
        OutputFolder(str(Path("out").absolute()), ()).create(copies)
    assert [*Path("out").iterdir()] == [mine] and mine.read_bytes() == b"mine"
