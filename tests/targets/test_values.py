"""Numbers as labels, from every source that can hold them."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

from dbx_lib.data.formats import tfrecord
from dbx_lib.errors import InputError
from dbx_lib.inference.records import ExampleRecords
from dbx_lib.reports.bootstrap import Resampled, difference
from dbx_lib.targets.values import Values
from dbx_lib.tasks import Classification, Regression
from dbx_lib.tasks.losses.base import Weighting
from dbx_lib.tasks.losses.values import MAE, MSE, Huber
from dbx_lib.tools.init.columns import label_choices
from dbx_lib.tools.init.readings import Evidence
from tests import regression_data as data
from tests import splits
from tests.pictures import encode, write

IMAGES = data.images(4)
FILES = list(map(encode, IMAGES))
ONE, OTHER = [2.7, -0.0, -1500.25, 1e-3], [1.0, 2.0, 3.0, 4.0]


def read(source, **options):
    split = splits.open_split(source, task=Regression(), **options)
    return np.array([example.labels() for example in splits.examples(split)]), split


def sheet(root, text, **keys):
    for number in range(4):
        write(root / f"{number}.png", IMAGES[number])
    (root / "labels.csv").write_text(text)
    return {"type": "csv", "path": str(root / "labels.csv")} | keys


def column(root, cells, separator=","):
    rows = [f"{n}.png{separator}{cell}\n" for n, cell in enumerate(cells)]
    return sheet(root, f"image{separator}label\n{''.join(rows)}")


def parquet(root, **columns):
    pq.write_table(pa.table({"image": FILES, **columns}), root / "a.parquet")
    return {"type": "parquet", "path": str(root / "a.parquet")}


def records(root, labels):
    rows = ({"image": file, "label": own} for file, own in zip(FILES, labels, strict=True))
    (root / "a.tfrecord").write_bytes(b"".join(tfrecord.frame(tfrecord.serialise(r)) for r in rows))
    return {"type": "tfrecord", "path": str(root / "a.tfrecord")}


def arrays(root, labels):
    np.savez(root / "a.npz", images=IMAGES, labels=labels)
    return {"type": "arrays", "path": str(root / "a.npz")}


@pytest.mark.parametrize(
    "source",
    [
        lambda root: column(root, ONE),
        lambda root: column(root, ["2,7", "0", "\u22121500,25", "1E-3"], ";"),
        lambda root: parquet(root, label=ONE),
        lambda root: parquet(root, label=[Decimal(str(one)) for one in ONE]),
        lambda root: parquet(root, label=[[one] for one in ONE]),
        lambda root: records(root, [[one] for one in ONE]),
        lambda root: arrays(root, ONE),
    ],
)
def test_a_number_keeps_its_fraction(tmp_path, source):
    labels, split = read(source(tmp_path))
    np.testing.assert_array_equal(labels, np.float32(ONE)[:, None])
    assert split.class_names() == ["value"]


def test_several_numbers_are_a_row_and_are_matched_by_their_titles(tmp_path):
    both, titled = np.column_stack([ONE, OTHER]), {"label_column": ["a", "b"]}
    text = "image,B,A\n".lower() + "".join(f"{n}.png,{b},{a}\n" for n, (a, b) in enumerate(both))
    for source, names in [
        (sheet(tmp_path, text, **titled), ["a", "b"]),
        (parquet(tmp_path, b=[1, 2, 3, 4], a=ONE) | titled, ["a", "b"]),
        (records(tmp_path, both.tolist()), ["0", "1"]),
        (arrays(tmp_path, both), ["0", "1"]),
    ]:
        labels, split = read(source)
        np.testing.assert_array_equal(labels, np.float32(both))
        assert split.class_names() == names
    source = sheet(tmp_path, text, **titled)
    np.testing.assert_array_equal(
        read(source, class_names=("b", "a"))[0], np.float32(both[:, ::-1])
    )
    with pytest.raises(InputError, match="has the columns a, b, but the training data has a, c"):
        read(source, class_names=("a", "c"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda root: column(root, ["1", "2 kg", "3", "4"]), "Line 3 .* '2 kg' .* is no number"),
        (lambda root: column(root, ["1,200", "950", "3,000", "4"], ";"), "decimals or thousands"),
        (lambda root: column(root, ["1,5", "2.5", "3", "4"], ";"), "decimals or thousands"),
        (lambda root: column(root, ["1", "N/A", "3", "4"]), r"1\.png has no label"),
        (lambda root: column(root, ["2.5"] * 4), "Every label is 2.5"),
        (lambda root: column(root, ONE) | {"label_offset": 1}, "are for classes"),
        (lambda root: parquet(root, label=[1.0, None, 2.0, 3.0]), "row 1 .* has no label"),
        (lambda root: parquet(root, label=[1.0, np.inf, 2.0, 3.0]), "holds inf"),
        (lambda root: parquet(root, label=["cat"] * 4), "holds 'cat', but regression needs"),
        (lambda root: parquet(root, label=[[1.0], [1.0, 2.0]] * 2), "of 1 and of 2 numbers"),
        (lambda root: arrays(root, np.ones((4, 8, 8))), "a mask or an array"),
    ],
)
def test_what_is_no_number_is_refused(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        read(source(tmp_path))


def test_a_classifier_points_to_regression(tmp_path):
    with pytest.raises(InputError, match=r"holds 2\.7.* to regression"):
        splits.open_split(parquet(tmp_path, label=ONE), task=Classification())


def test_numbers_that_float32_cannot_tell_apart_are_refused(tmp_path):
    _, split = read(arrays(tmp_path, 1.7e9 + np.array(OTHER)))
    with pytest.raises(InputError, match="Subtract 1700000002 from them"):
        split.target.study(split.source.labels)


def test_the_held_out_part_spans_the_range(tmp_path):
    np.savez(tmp_path / "a.npz", images=data.images(200), labels=np.arange(200) ** 2 / 7)
    _, whole = read({"type": "arrays", "path": str(tmp_path / "a.npz")})
    ranks = splits.divided(whole, 0.1)[1].source.positions
    assert np.abs(np.bincount(ranks // 20) - 2).max() <= 1 and len(ranks) == 20


def test_losses_count_deviations_and_pass_over_blanks():
    target = Values(num_classes=2, means=[0, 0], deviations=[10, 0.5])
    labels = np.float32([[10, 1], [np.nan, np.nan]])
    scores = Regression.scores(np.float32([[15, 2.5], [7, 7]]), labels, target)
    for loss, wanted in [(MSE(), 0.25 + 9), (MAE(), 0.5 + 3), (Huber(), 0.125 + 2.5)]:
        np.testing.assert_allclose(loss.sums(scores, Weighting()), [wanted, 0])
        np.testing.assert_array_equal(loss.counts(scores.labels), [2, 0])


def test_errors_in_tiny_units_still_differ():
    truth = np.linspace(1e-6, 3e-6, 40)
    rows, noise = np.arange(40), np.random.default_rng(0).normal(0, 1e-8, 40)

    def scored(said):
        records = ExampleRecords(
            **dict.fromkeys(("positions", "identities", "files", "confidences"), rows),
            groups=None,
            totals=np.ones((40, 3)),
            counts=sparse.csr_matrix((40, 3)),
            details=np.column_stack([truth, said]),
        )
        return Resampled(records, Regression().headline_metrics(1))

    found = difference(scored(truth + noise), scored(truth + 10 * noise), "val_mae")
    assert found.differing == 40 and found.high < 0


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ({"kind": "a b a b", "label_confidence": "0.9 0.8 0.7 0.5"}, {"label_column": "kind"}),
        ({"labels": "1,2 3 2,5 1"}, {"label_column": "labels", "label_separator": ","}),
        ({"wafer": "a b a b", "level": "0,5 1 0,25 0"}, {"label_column": "level"}),
    ],
)
def test_init_takes_numbers_only_where_they_are_meant(columns, keys):
    columns = {title: cells.split() for title, cells in columns.items()}
    evidence, found = max(label_choices(columns, ["photos"] * 4), key=lambda choice: choice[0])
    assert found == keys
    assert keys["label_column"] != "level" or evidence < Evidence.FOLDERS  # so folders win
