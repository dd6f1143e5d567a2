import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

import dbx_lib
from dbx_lib import cli
from dbx_lib.tools.audit import examples
from tests import multilabel_data, runs
from tests.audit_data import COLOURS, random_weights, small_backbone, tinted
from tests.pictures import encode, numbered_scene, write

pytestmark = pytest.mark.usefixtures("in_process")
WRONG = {4: 2, 17: 0, 30: 1}  # by picture, the class that it is filed under


def sheet(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def colours(tmp_path):
    for number in range(60):
        folder = tmp_path / ("train" if number < 48 else "test")
        write(
            folder / COLOURS[WRONG.get(number, number % 3)] / f"{number}.png",
            tinted(number, number % 3),
        )
    write(tmp_path / "test" / COLOURS[0] / "copy.bmp", encode(tinted(0, 0), "BMP"))
    write(tmp_path / "test" / COLOURS[1] / "near.jpg", encode(tinted(1, 1), "JPEG", quality=90))
    write(tmp_path / "test" / COLOURS[1] / "broken.png", b"no picture")
    keys = {"type": "image_folder", "skip_unreadable": True}
    return runs.tiny_experiment(tmp_path / "unused", "classifier") | {
        "task": "classification",
        "train_data": keys | {"path": str(tmp_path / "train")},
        "validation_data": None,
        "test_data": keys | {"path": str(tmp_path / "test")},
    }


@pytest.mark.short
def test_wrong_labels_and_leaks_are_listed_shown_and_left_out(colours, tmp_path, capsys):
    before = {file: file.read_bytes() for file in tmp_path.glob("t*/*/*")}
    flags = ["--backbone", "resnet18", "--weights", random_weights(), "--image-size", "32"]
    file = runs.save_yaml(colours, Path("colours.yaml"))
    cli.main(["audit", str(file), "--output", "audit", "--json", *flags])
    found, rows = json.loads(capsys.readouterr().out), sheet("audit/labels.csv")
    assert {file: file.read_bytes() for file in tmp_path.glob("t*/*/*")} == before
    assert (found["examples"], len(rows), found["duplicates_across_splits"]) == (63, 63, 2)
    assert list(rows[0])[:4] == ["file", "label", "suggested", "score"]
    assert {(row["file"], row["label"], row["suggested"]) for row in rows[:3]} == {
        ("青/4.png", "青", "<b>green"),
        ("'=red/17.png", "'=red", "青"),
        ("<b>green/30.png", "<b>green", "'=red"),
    }
    scores = [float(row["score"]) for row in rows[:-1]]
    assert scores == sorted(scores, reverse=True) and "broken.png" in rows[-1]["error"]
    twins = [
        (row["file"], row["twin"], row["same_pixels"]) for row in sheet("audit/duplicates.csv")
    ]
    assert twins[:2] == [
        ("'=red/0.png", "'=red/copy.bmp", "1"),
        ("<b>green/1.png", "<b>green/near.jpg", "0"),
    ]
    page = Path(found["page"]).read_text(encoding="utf-8")
    assert "&lt;b&gt;green/30.png" in page and "<b>green" not in page and "<img" in page
    listed = {row["file"] for row in sheet(found["leave_out"])}
    assert listed == {row["file"] for row in rows[:3]} | {one for one, _, _ in twins[:2]}

    cleaned = colours | {"leave_out": found["leave_out"]}
    assert not dbx_lib.check(cleaned).overlaps
    with pytest.raises(dbx_lib.InputError, match="which is the experiment's leave_out"):
        dbx_lib.audit(cleaned, "audit")
    again = dbx_lib.audit(cleaned, "again", **small_backbone())
    assert (again.examples, again.suspect_labels, again.duplicates_across_splits) == (58, 0, 0)
    assert {row["file"] for row in sheet(again.leave_out)} == listed
    assert "Audit of 58 examples" in again._repr_html_()


def test_only_an_earlier_audit_that_nobody_edited_is_replaced(tmp_path):
    labels = multilabel_data.rows(160)
    labels[9, 1] = 1
    source = multilabel_data.arrays(tmp_path, multilabel_data.rows(160)) | {"labels": labels}
    experiment = multilabel_data.experiment(tmp_path, source)
    for _ in range(2):
        found = dbx_lib.audit(experiment, "audit", **small_backbone())
    first = sheet(found.labels)[0]
    assert first["file"].startswith("example 9 of ") and (first["label"], first["suggested"]) == (
        "0|1",
        "0",
    )
    write(Path("mine/labels.csv"), b"image,label\n")
    write(Path(found.leave_out), b"file\nkept.png\n")
    for folder, name in (("mine", "labels.csv"), ("audit", "leave_out.csv")):
        with pytest.raises(dbx_lib.InputError, match=f"has a {name} that was edited, or that"):
            dbx_lib.audit(experiment, folder)
    assert Path(found.leave_out).read_bytes() == b"file\nkept.png\n"


@pytest.mark.parametrize("keys", [{}, {"tiles": {"overlap": 0.5}, "image_size": 8}])
def test_masks_are_ranked_by_a_runs_disagreement(tmp_path, keys):
    experiment = runs.tiny_experiment(tmp_path, "smooth", augment=[], epochs=2, **keys)
    experiment |= {"validation_data": None, "validation_fraction": 0.25}
    run = dbx_lib.train(experiment, "run")
    write(tmp_path / "train/masks/011.png", 1 - numbered_scene(11)[1])
    experiment["leave_out"] = ["000.png", "001.png", "002.png"]
    found = dbx_lib.audit(experiment, "audit", run_dir=run, **small_backbone())
    first, second, *_ = rows = sheet(found.labels)
    assert (first["file"], first["label"], first["suggested"]) == ("011.png", "1", "0")
    assert float(first["score"]) > 2 * float(second["score"]) and len(rows) == found.examples < 22
    assert "wrong pixel" in found._repr_html_() and found.suspect_labels is None
    if not keys:
        write(tmp_path / "train/masks/012.png", np.full((16, 16), 255, np.uint8))
        (note,) = dbx_lib.audit(experiment, "audit", run_dir=run, **small_backbone()).notes
        assert note.startswith("The masks of 1 picture(s) were not ranked")
        leaking = experiment | {"test_data": experiment["train_data"]}
        unranked = dbx_lib.audit(leaking, "audit", **small_backbone())
        assert "100% of the training examples have a twin in another split" in unranked.notes[0]
        assert unranked.labels is None and not Path(found.labels).exists()
        assert "give its folder as --run-dir" in str(unranked)
        with pytest.raises(dbx_lib.InputError, match="The run has the classes"):
            dbx_lib.audit(experiment, "other", run_dir=run, overrides=["task.num_classes=3"])
        with pytest.raises(dbx_lib.InputError, match="must both be for segmentation"):
            classes = multilabel_data.arrays(tmp_path, multilabel_data.rows(8))
            dbx_lib.audit(multilabel_data.experiment(tmp_path, classes), "other", run_dir=run)


def test_a_copy_of_a_scene_has_the_same_pixels(tmp_path):
    experiment = runs.tiny_experiment(tmp_path / "unused", tiles=True, validation_data=None)
    scenes = [np.concatenate([tinted(n, n % 3), tinted(20, 0)]) for n in (0, 0, 0, *range(1, 12))]
    scenes[2][0, 0] += 1
    for number, pixels in enumerate(scenes):
        write(Path(f"masks/{number}.png"), np.eye(64, 32, dtype=np.uint8))
        Path("images").mkdir(exist_ok=True)
        tifffile.imwrite(f"images/{number}.tif", pixels, tile=(16, 16), compression="zlib")
    experiment["train_data"] = {"type": "mask_folder", "images": "images", "masks": "masks"}
    dbx_lib.audit(experiment, "audit", **small_backbone())
    rows = sheet("audit/duplicates.csv")
    pairs = [({row["file"], row["twin"]}, row["same_pixels"]) for row in rows]
    assert [files for files, is_same in pairs if is_same == "1"] == [{"0.tif", "1.tif"}]
    assert any("2.tif" in files for files, _ in pairs)


def test_labels_that_were_not_judged_are_not_called_right(colours):
    pictures = np.stack([tinted(number, number % 2) for number in range(8)])
    few = {"type": "arrays", "images": pictures, "labels": np.arange(8) % 2}
    found = dbx_lib.audit(colours | {"train_data": few, "test_data": None}, "a", **small_backbone())
    assert (found.labels, found.suspect_labels) == (None, None)
    assert "looks wrong" not in str(found) and "probably wrong" not in found._repr_html_()
    assert "8 example(s) have no name" in str(found) and "8 label(s) were not judged" in str(found)


def test_refusals_come_before_any_picture_is_embedded(colours, tmp_path, monkeypatch):
    with pytest.raises(dbx_lib.InputError, match="Give an output outside it"):
        dbx_lib.audit(colours, tmp_path / "train/audit")
    with pytest.raises(dbx_lib.InputError, match="Did you mean 'resnet18'"):
        dbx_lib.audit(colours, "audit", backbone="resnet_8")
    monkeypatch.setattr(examples, "MAX_PROBABILITIES", 150)
    with pytest.raises(dbx_lib.InputError, match=r"has 63 examples, .* at most 50"):
        dbx_lib.audit(colours, "audit")
