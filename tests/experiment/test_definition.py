import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment, load_experiment, to_record
from tests.pictures import write

ROOT = Path(__file__).parents[2]


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Saves an experiment in conf/, and works from another folder."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return lambda plain: write(tmp_path / "conf/a.yaml", yaml.safe_dump(plain).encode())


def test_a_file_a_dict_and_the_dataclass_are_one_experiment(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    experiment = load_experiment(write(tmp_path / "a.yaml", yaml.safe_dump(plain).encode()))
    assert (
        experiment == load_experiment(plain) == Experiment(**plain) == load_experiment(experiment)
    )
    assert experiment == pickle.loads(pickle.dumps(experiment))
    assert experiment.image_size == (32, 32)


def test_the_record_loads_again_as_the_same_experiment(plain, save):
    overrides = ["name=a", "train_data.masks=m", "augment=[random_flip]", "model.weights=imagenet"]
    experiment = load_experiment(save(plain), [*overrides, "train_data.label_map={255: 1}"])
    assert load_experiment(save(to_record(experiment))) == experiment


def test_overrides_leave_the_callers_dict_alone(plain):
    assert load_experiment(plain, ["optimizer.learning_rate=1e-3"]).optimizer.learning_rate == 0.001
    assert plain["optimizer"] == {"name": "sgd"}


def test_paths_in_a_file_are_relative_to_it(plain, save, tmp_path):
    plain["model"] = {"builder": "../nets.py:build"}
    plain["mlflow"] = {"tracking_uri": "sqlite:///mlflow.db"}
    experiment = load_experiment(save(plain))
    assert experiment.train_data.images == f"{tmp_path}/conf/data/images"
    assert experiment.model.builder == f"{tmp_path}/nets.py:build"
    assert experiment.mlflow.tracking_uri == f"sqlite:///{tmp_path}/conf/mlflow.db"


def test_paths_from_the_shell_are_relative_to_the_working_folder(plain, save, monkeypatch):
    monkeypatch.setenv("PETS", "pets")
    monkeypatch.delenv("UNSET", raising=False)
    plain["train_data"] |= {"images": "${env:PETS}/images", "list": "${env:UNSET,all.txt}"}
    path = save(plain)
    source = load_experiment(path, ["train_data.masks=masks"]).train_data
    assert (source.images, source.masks) == (f"{Path.cwd()}/pets/images", f"{Path.cwd()}/masks")
    assert source.list == f"{path.parent}/all.txt"

    (path.parent / "masks").mkdir()
    source = load_experiment(path, ["train_data.masks=masks"]).train_data
    assert source.masks == f"{path.parent}/masks"


def test_a_file_on_dbfs_keeps_its_paths_on_dbfs(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("DBX_LIB_MOUNT_ROOT", str(tmp_path))
    write(tmp_path / "dbfs/a.yaml", yaml.safe_dump(plain).encode())
    assert load_experiment("dbfs:/a.yaml").train_data.images == "dbfs:/data/images"


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ("imagenet", "imagenet"),
        ("timm/resnet50.a1_in1k", "timm/resnet50.a1_in1k"),
        ("nets/a.safetensors", "{conf}/nets/a.safetensors"),
        ("nets/kept", "{conf}/nets/kept"),
    ],
)
def test_weights_are_a_hub_id_unless_they_are_a_path(plain, save, tmp_path, weights, expected):
    (tmp_path / "conf/nets/kept").mkdir(parents=True)
    plain["model"]["weights"] = weights
    assert load_experiment(save(plain)).model.weights == expected.format(conf=tmp_path / "conf")


@pytest.mark.parametrize("uri", ["databricks", "databricks://dev", "http://localhost:5000"])
def test_a_tracking_server_is_not_taken_for_a_path(plain, save, uri):
    plain["mlflow"] = {"tracking_uri": uri}
    assert load_experiment(save(plain)).mlflow.tracking_uri == uri


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["epoch=3"], "Unknown key 'epoch'. Did you mean 'epochs'?"),
        (["learning_rate=1"], "It belongs under 'optimizer'"),
        (["optimizer.momentun=0.9"], "'optimizer.momentun'. Did you mean 'momentum'?"),
        (["model={bulder: a.py:b}"], "Did you mean 'builder'?"),
        (["model.backbone=resnet19"], "Did you mean 'resnet18'?"),
        (["model.name=resnet18"], "resnet18 is not for segmentation"),
        (["model.freeze_backbone=true"], "would keep random weights"),
        (["model.freeze_backbone=auto"], "would keep random weights"),
        (["model.weights=imagenet", "model.width=0.5"], "fit only stem: plain and width: 1"),
        (["task=classification"], "train_data is of type mask_folder"),
        (["task.num_classes=1"], "task.num_classes must be 2 or more"),
        (["task.num_classes=300"], "ignore_label is 255, which is one of the 300 classes"),
        (["train_data.masks=data/images"], "'images' and 'masks' are one folder"),
        (["monitor=miou"], "Did you mean 'val_miou'?"),
        (["early_stopping.patience=2"], "early_stopping needs validation_data"),
        (["validation_fraction=10"], "validation_fraction must be more than 0 and less than 1"),
        (["augment=[{name: random_scale, min: 3}]"], "augment.0: min (3.0) is more than max"),
        (["optimizer.schedule={name: poly, end_learning_rate: 1}"], "is above learning_rate"),
    ],
)
def test_a_mistake_is_explained(plain, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_experiment(plain, overrides)


def test_all_missing_keys_are_named_at_once(plain):
    del plain["epochs"], plain["model"]
    with pytest.raises(InputError, match="Add the required keys model, epochs"):
        load_experiment(plain)


def test_the_record_holds_no_code_and_no_password(plain):
    def build(input_shape, num_classes): ...

    plain |= {"model": {"builder": build}, "mlflow": {"tracking_uri": "mysql://ann:dummy@db/x"}}
    experiment = load_experiment(plain)
    assert experiment.model.builder is build
    record = to_record(experiment)
    assert record["model"]["builder"] == "<build>"
    assert record["mlflow"]["tracking_uri"] == "mysql://ann:***@db/x"


def test_reading_an_experiment_loads_no_framework(plain):
    script = (
        "import sys; from dbx_lib.experiment.definition import load_experiment; "
        f"load_experiment({plain!r}); "
        "print({'tensorflow', 'keras', 'pyspark'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"set()\n"


def test_overrides_reach_into_bare_words_and_numbers_may_be_written_freely(experiment):
    experiment |= {"task": "segmentation", "optimizer": "sgd"}
    changes = ["task.num_classes=2", "optimizer.momentum=0.90", "optimizer.schedule=polynomial"]
    loaded = load_experiment(experiment, [*changes, "optimizer.schedule.power=2", "epochs=1_000"])
    assert (loaded.optimizer.name, loaded.optimizer.momentum, loaded.epochs) == ("sgd", 0.9, 1000)
    assert (loaded.optimizer.schedule.name, loaded.optimizer.schedule.power) == ("poly", 2)
