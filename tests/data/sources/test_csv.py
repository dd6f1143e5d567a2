import pandas as pd
import pytest

import dbx_lib
from dbx_lib.errors import InputError
from dbx_lib.tasks import Classification, Multilabel
from tests import runs
from tests.pictures import numbered_scene, write
from tests.splits import examples, numbers, open_split

CLEAN = "image,label\n0.png,cat\n1.png,é dog\n2.png,cat\n"


@pytest.fixture
def sheet(tmp_path):
    for number in range(3):
        write(tmp_path / f"photos/{number}.png", numbered_scene(number)[0])

    def open_sheet(text, task=Classification, encoding="utf-8", **keys):
        path = write(tmp_path / "labels.csv", text.encode(encoding))
        return open_split({"type": "csv", "path": path} | keys, task=task())

    return open_sheet


def read(split):
    return (
        numbers(split),
        [example.labels().tolist() for example in examples(split)],
        split.class_names(),
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", ",,\n\n,,\n")),
        *(title + CLEAN for title in ("Pets; all, as of May\n,\n", "sep=,\n", "Image\n")),
        CLEAN.replace("image,label", " IMAGE,Label "),
        CLEAN.replace(".png", ""),
        CLEAN.replace("é", "e\u0301").replace("0.png", "0.PNG"),
        CLEAN.replace("\n0", "\nphotos/0").replace("\n1", "\nC:\\data\\photos\\1"),
        'note,"label",image\n"a,\nb",cat,2\nnote,label,image\n,"é dog",1\n,cat,0',
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(sheet, text, encoding):
    found, clean = sheet(text, encoding=encoding), sheet(CLEAN)
    assert read(found) == ([0, 1, 2], [0, 1, 0], ["cat", "é dog"])
    assert found.fingerprint == clean.fingerprint


def test_whole_numbers_are_classes_and_an_edited_label_changes_the_listing(sheet):
    split = sheet("image;label\n0;2,0\n1;0\n2;1.0")
    assert read(split) == ([0, 1, 2], [2, 0, 1], ["0", "1", "2"])
    assert split.source.listing_digest != sheet("image;label\n0;2\n1;1\n2;0").source.listing_digest


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("image,label\n0,Mass | Edema\n1,\n2,Mass|", {"label_separator": "|"}),
        ("image,label\n0,Mass Edema\n1,\n2,Mass", {"label_separator": " "}),
        ("image;label\n0;['Mass', 'Edema']\n1;[]\n2;['Mass']", {}),
        ("image,label\n0,Mass\n2,Mass\n1,\n0,Edema", {}),
        ("image,Mass,Edema\n0,1.0,TRUE\n1,0,false\n2,1,no", {"label_column": ["edema", "mass"]}),
        ("image,Mass,Edema\n0,x,1\n1,,\n2,X", {"label_column": ["Edema", "Mass"]}),
    ],
)
def test_several_labels_in_a_cell_in_rows_or_in_columns(sheet, text, keys):
    expected = [0, 1, 2], [[1, 1], [0, 0], [0, 1]], ["Edema", "Mass"]
    assert read(sheet(text, Multilabel, **keys)) == expected


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("", {}, "is empty"),
        (CLEAN, {"encoding": "cp1252"}, "not UTF-8 text. Save it as UTF-8"),
        ("Title\nfile;breed\n0;a", {}, "It has: breed, file. Set 'image_column'"),
        ("image,label,Label\n0,a,b", {}, "two columns called 'label'"),
        (CLEAN + "3.png,cat", {}, r"Line 5 of .*'3\.png', names no picture"),
        (CLEAN + "other/2.png,cat", {}, "'other/2.png', names no picture"),
        (CLEAN + "0,cat", {}, "Line 2 of .* and Line 5 of .* name the same picture"),
        (CLEAN.replace("é dog", "a,b"), {}, "Line 3 of .* has more cells than its header"),
        (CLEAN.replace("2.png,cat", "2.png,"), {}, r"2\.png has no label"),
        ('image,label,note\n0,a,\n1,b,"odd\n2,a,\n', {}, "Line 3 .* a quote is never closed"),
        ("image,label\n0,1\n1,#N/A\n2,0", {}, "'#N/A' among numbers"),
        ("image,label\n0,1 0\n1,0 1", {"task": Multilabel, "label_separator": " "}, "only 0 and 1"),
        (CLEAN, {"label_separator": "|"}, "Use task: multilabel"),
        (CLEAN.replace("é ", "a|"), {"task": Multilabel}, r"label_separator: '\|'"),
        ("image,a,b\n0,1,-1", {"task": Multilabel, "label_column": ["a", "b"]}, "'-1' under 'b'"),
        (
            "image,a,b\n0,1,0\n1,0,",
            {"task": Multilabel, "label_column": ["a", "b"]},
            "Line 3 .* nothing under 'b'",
        ),
    ],
)
def test_what_could_be_misread_is_refused_by_line(sheet, text, keys, message):
    with pytest.raises(InputError, match=message):
        sheet(text, **keys)


def test_a_name_that_fits_two_files_is_refused_unless_its_folder_decides(sheet, tmp_path):
    write(tmp_path / "masks/0.png", numbered_scene(9)[0])
    with pytest.raises(InputError, match=r"could be masks/0\.png or photos/0\.png"):
        sheet(CLEAN)
    assert numbers(sheet(CLEAN, root=tmp_path / "photos")) == [0, 1, 2]
    split = sheet(CLEAN.replace("0.png", "photos/0.png"))
    assert numbers(split) == [0, 1, 2] and "masks/0.png" in split.source.notes[0]


@pytest.mark.parametrize(
    ("label", "note"), [("Cat", "spell them alike"), ("cat|dog", "multilabel")]
)
def test_doubtful_names_are_noted(sheet, label, note):
    assert note in sheet(f"image,label\n0,cat\n1,dog\n2,{label}").source.notes[0]


def test_a_picture_of_another_folder_does_not_stand_in_for_a_missing_one(sheet, tmp_path):
    root = (tmp_path / "photos").rename(tmp_path / "train")
    with pytest.raises(InputError, match=r"'val/0\.png', names no picture"):
        sheet("image,label\nval/0.png,a\ntrain/1.png,b", root=root)
    with pytest.raises(InputError, match="in 'may', and an earlier entry has it in 'june'"):
        sheet("image,label\njune/0.png,a\nmay/0.png,b", Multilabel, root=root)


def test_folders_tell_apart_files_of_one_name(sheet, tmp_path):
    for number in range(3):
        write(tmp_path / f"train/patient{number}/view.png", numbered_scene(5 + number)[0])
    rows = "".join(f"Export/train/patient{number}/view.png,{number}\n" for number in range(3))
    assert numbers(sheet(f"image,label\n{rows}")) == [5, 6, 7]


def test_init_train_and_predict_on_a_sheet_of_findings(sheet, tmp_path, in_process):
    sheet("image,label\n0,Mass|Edema\n1,\n2,Mass", Multilabel, label_separator="|")
    source = f"{{type: csv, path: {tmp_path}/labels.csv, label_separator: '|'}}"
    small = ["model.weights=null", "model.width=0.06", "epochs=1", "image_size=16", "eager=true"]
    small += ["model.freeze_backbone=false"]
    small += [f"mlflow.tracking_uri={runs.empty_store(tmp_path)}", "reports.pictures=false"]
    result = dbx_lib.train(dbx_lib.init(source, "first.yaml"), "run", overrides=small)
    assert "val_f1" in result.metrics
    write(tmp_path / "new.csv", b"image\n2\n0")
    table = pd.read_csv(
        dbx_lib.predict(result, {"type": "csv", "path": tmp_path / "new.csv"}, "out").table
    )
    assert list(table.file) == ["photos/0.png", "photos/2.png"] and "probability_Edema" in table
