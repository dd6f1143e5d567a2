import pickle
import subprocess
import sys

import cloudpickle
import pytest

from dbx_lib.config.schema import convert
from dbx_lib.errors import InputError
from dbx_lib.models.builders import build_model, find_builder
from dbx_lib.models.heads.classifier import Classifier
from dbx_lib.models.heads.pspnet import PSPNet
from dbx_lib.models.settings import AnyModel, Application, Custom, head_names

NETS = """
from __future__ import annotations

import dataclasses

import keras

@dataclasses.dataclass
class Options:
    units: int = 4

def build(input_shape, num_classes):
    hidden = keras.layers.Dense(Options().units)
    return keras.Sequential([keras.layers.Flatten(), hidden, keras.layers.Dense(num_classes)])
"""


@pytest.fixture
def nets(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets.py").write_text(NETS)
    return tmp_path / "nets.py"


def test_a_builder_from_a_file_travels_without_its_file(nets):
    sent = cloudpickle.dumps(find_builder(f"{nets}:build"))
    nets.unlink()
    model = build_model(Custom(builder=pickle.loads(sent)), (2, 2, 3), 5, None)
    assert [tuple(weight.shape) for weight in model.weights] == [(12, 4), (4,), (4, 5), (5,)]


def test_a_builder_may_be_in_a_module():
    assert find_builder("dbx_lib.models:pspnet").__name__ == "pspnet"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("{nets}", "Write file.py:function"),
        ("{nets}:biuld", "no function 'biuld'. Did you mean 'build'"),
        ("{nets}.gone.py:build", r"Cannot import .*gone\.py"),
        ("no_such_package.nets:build", "Cannot import no_such_package.nets"),
        (".nets:build", "Write file.py:function"),
    ],
)
def test_a_builder_that_cannot_be_found_is_explained(nets, reference, message):
    with pytest.raises(InputError, match=message):
        find_builder(reference.format(nets=nets))


def test_a_builder_must_return_a_model():
    with pytest.raises(InputError, match=r"NoneType\. Return a keras\.Model"):
        build_model(Custom(builder=lambda shape, classes: None), (2, 2, 3), 5, None)


@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        (Classifier(name="resnet18", width=0.05), [(None, 5)]),
        (PSPNet(backbone="resnet18", width=0.05), [(None, 8, 8, 5)] * 2),
    ],
)
def test_settings_pick_a_built_in_model(settings, shapes):
    assert [output.shape for output in build_model(settings, (8, 8, 3), 5, None).outputs] == shapes


@pytest.mark.parametrize(
    ("settings", "per_pixel", "part"),
    [
        (PSPNet(), True, "PSPNet's 1x1 pyramid branch"),
        (PSPNet(bins=(2, 3)), True, None),
        (Classifier(name="resnet18"), False, None),
        (Application(name="MobileNet", head_batch_norm=True), False, "model.head_batch_norm"),
        (Custom(builder="nets.py:build"), None, None),
    ],
)
def test_settings_tell_the_driver_about_their_model(settings, per_pixel, part):
    assert (settings.per_pixel, settings.norm_over_batch_alone()) == (per_pixel, part)


def test_head_names_are_those_that_settings_take():
    assert "pspnet" in head_names(per_pixel=True)
    assert {"resnet18", "MobileNet"} < set(head_names(per_pixel=False))
    for per_pixel in (True, False):
        for name in head_names(per_pixel):
            assert convert({"name": name}, AnyModel, "model").per_pixel is per_pixel


def test_reading_the_tables_loads_neither_keras_nor_tensorflow():
    code = "import sys, dbx_lib.models; assert not {'keras', 'tensorflow'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
