"""What every source keeps, for both tasks, on uneven, tiny and empty files."""

import functools
import itertools
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pytest

from dbx_lib.config.schema import convert
from dbx_lib.data.augment import RandomFlip, RandomScale
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.sources import AnySource, Petastorm
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.inference.evaluator import Evaluator
from dbx_lib.launch.worker import Worker
from tests import stack, tiers
from tests.formats import MASK_WRITERS, WRITERS, label_of
from tests.pictures import numbered_scene, numbers_of
from tests.splits import (
    assert_helpers_agree,
    divided,
    evaluated,
    examples,
    global_batches,
    numbers,
    open_split,
    ranks,
)

PARTS = [range(27), range(27, 29), range(0), range(29, 30)]
COUNT = 30
IN_PYTHON = ("dataframe", "table", "converter", "arrays")
LABELS = ("classes", "masks")
ONLY_MASKS = [(name, "masks") for name in MASK_WRITERS]
each_source = pytest.mark.parametrize(
    ("name", "labels"), [*itertools.product(WRITERS, LABELS), *ONLY_MASKS]
)
# For the slower tests.
each_format = pytest.mark.parametrize(
    ("name", "labels"), [*tiers.crossed(WRITERS, LABELS), *ONLY_MASKS]
)


@dataclass
class Case:
    name: str
    masks: bool
    root: Path
    keys: Any

    def open(self, keys=None, **options):
        return open_split(self.keys if keys is None else keys, masks=self.masks, **options)


@pytest.fixture(scope="module")
def written(spark, tmp_path_factory):
    @functools.cache
    def write_all(masks):
        cases = {}
        for name, write in (WRITERS | (MASK_WRITERS if masks else {})).items():
            root = tmp_path_factory.mktemp("source") / "data"
            case = cases[name] = Case(name, masks, root, write(root, PARTS, masks))
            # As a rank gets it.
            case.split = pickle.loads(pickle.dumps(case.open(work=root.with_name("work"))))
        return cases

    return write_all


@pytest.fixture(params=LABELS)
def labels(request):
    return request.param


@pytest.fixture
def masks(labels):
    return labels == "masks"


@pytest.fixture
def cases(written, masks):
    return written(masks)


@pytest.fixture
def case(cases, name):
    return cases[name]


@pytest.fixture
def loader(case):
    steps = [RandomFlip(), RandomScale()]
    return Loader(split=case.split, image_size=(16, 16), global_batch_size=7, augmentations=steps)


def test_the_contract_covers_every_type_of_source(cases):
    covered = {type(convert(case.keys, AnySource, "")) for case in cases.values()}
    wanted = cases["npz"].split.target.kind
    unfit = {kind for kind in get_args(AnySource) if wanted not in (kind.label_kinds or [wanted])}
    unfit |= set() if stack.IS_DBR15 else {Petastorm}  # only Petastorm can write its data sets
    assert covered == set(get_args(AnySource)) - unfit


@each_source
def test_each_example_is_there_once_with_its_label(case):
    assert sorted(numbers(case.split)) == list(range(COUNT))
    for number, example in zip(numbers(case.split), examples(case.split), strict=True):
        np.testing.assert_array_equal(example.pixels(), numbered_scene(number)[0])
        np.testing.assert_array_equal(example.labels(), label_of(number, case.masks))


@each_format
def test_the_worker_count_changes_no_step_even_with_more_workers_than_files(loader):
    alone = global_batches(loader, 1)
    assert len(set(numbers_of(np.concatenate(alone[0])))) == 28
    for world_size in (3, 6):
        np.testing.assert_equal(global_batches(loader, world_size), alone)


@each_format
def test_helper_processes_change_no_step(loader, capsys):
    assert_helpers_agree(loader, capsys)


@each_format
def test_a_resume_on_other_workers_gets_the_rest_of_the_epoch(case, loader):
    rest = [part[3:] for part in global_batches(loader, 2, epoch=1)]
    np.testing.assert_equal(global_batches(loader, 5, epoch=1, first_step=3), rest)


@each_format
def test_evaluation_sees_each_example_once(loader):
    pairs = [pair for rank in ranks(loader, 7) for pair in evaluated(rank)]
    assert sorted(pixels[0, 0, 0] for pixels, _ in pairs) == list(range(COUNT))


@each_source
def test_a_held_out_part_is_disjoint_from_the_rest(case):
    kept, held = divided(case.split, 0.3)
    assert len(held) == 9 and sorted(numbers(kept) + numbers(held)) == list(range(COUNT))


def test_every_format_evaluates_to_the_same_metrics(cases, masks):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.Input((16, 16, 3)), keras.layers.Rescaling(1 / 64), keras.layers.Dense(2)]
    model = keras.Sequential(layers + ([] if masks else [keras.layers.GlobalMaxPooling2D()]))
    experiment = load_experiment(
        {
            "task": {"type": "segmentation" if masks else "classification", "num_classes": 2},
            "model": {"builder": "unused.py:build"},
            "train_data": cases["folders"].keys,
            "image_size": 16,
            "optimizer": "sgd",
            "global_batch_size": 8,
            "epochs": 1,
        }
    )
    metrics = {
        n: Evaluator(model, c.split, experiment, Worker())().metrics for n, c in cases.items()
    }
    assert (
        metrics["folders"]["val_examples"] == COUNT and 0 < metrics["folders"]["val_accuracy"] < 1
    )
    assert metrics == dict.fromkeys(cases, pytest.approx(metrics["folders"], rel=1e-6))


@each_format
def test_it_is_the_same_source_on_s3(case, s3):
    if case.name in ("dataframe", "table"):  # executors that can reach the server: see test_s3.py
        keys = {"type": "parquet", "path": case.split.source.shards.folder}
        case = replace(case, keys=keys, root=Path(keys["path"]))
        case.split = case.open()
    if case.name in ("converter", "arrays"):
        copy = case.open(work=f"{s3.bucket()}/work")
    else:
        url = s3.copy_of(case.root)
        copy = case.open({key: moved(value, case.root, url) for key, value in case.keys.items()})
    assert all(place.startswith("s3://") for place in copy.source.places)
    assert (copy.fingerprint, numbers(copy)) == (case.split.fingerprint, numbers(case.split))


def moved(value, old, new):
    return value.removeprefix("file://").replace(str(old), new) if isinstance(value, str) else value


@pytest.mark.parametrize("home", ["dbfs:", "/dbfs", "/Volumes"])
@pytest.mark.parametrize("name", ["folders", "tfrecord raw", "parquet paths", "tfds", "npz"])
def test_it_is_the_same_source_on_a_mount(cases, name, home, tmp_path, monkeypatch):
    case = cases[name]
    monkeypatch.setenv("DBX_LIB_MOUNT_ROOT", str(tmp_path))
    (tmp_path / home.strip("/:")).symlink_to(case.root.parent)
    keys = {key: moved(value, case.root.parent, home) for key, value in case.keys.items()}
    assert case.open(keys).fingerprint == case.split.fingerprint


@each_source
def test_what_travels_to_a_rank_is_an_index_and_no_pixels(case):
    pixels = numbered_scene(0)[0]
    payload = pickle.dumps(case.split)
    assert len(payload) < COUNT * pixels.size / 4 and pixels.tobytes()[:30] not in payload


@pytest.mark.parametrize("name", [name for name in WRITERS if name not in IN_PYTHON])
def test_a_label_out_of_range_names_an_example_and_the_fixes(cases, name):
    with pytest.raises(
        InputError, match=r"/data/.* has the label values .*label_offset.*label_map"
    ):
        cases[name].open(cases[name].keys | {"label_offset": 5})
