"""Each experiment in conf/ makes a few steps on stand-in data, at a small size."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import dbx_lib
from tests.recipe_data import SMALL, STAND_INS

RECIPES = {file.stem: file for file in (Path(__file__).parents[1] / "conf").glob("*.yaml")}
RUN_BY_NOTEBOOKS = {
    *("pets_pspnet_small", "cinic10_resnet50v2", "cifar10_resnet50", "imagenet_efficientnet_b0"),
}


@pytest.mark.release
@pytest.mark.parametrize("name", sorted(RECIPES.keys() - RUN_BY_NOTEBOOKS))
def test_a_recipe_trains_and_evaluates(name, tmp_path, monkeypatch, in_process):
    overrides = [*SMALL, *STAND_INS[name](tmp_path / "data", monkeypatch)]
    result = dbx_lib.train(f"recipe:{name}", tmp_path / "run", overrides=overrides)
    assert (result.status, result.step) == ("finished", 2)
    if "test_data" in RECIPES[name].read_text():
        result = dbx_lib.evaluate(result.run_dir, split="test")
    assert np.isfinite(result.metrics["val_loss"])


@pytest.mark.parametrize("name", sorted(RECIPES))
def test_no_recipe_trains_or_chooses_by_its_test_split(name):
    keys = yaml.safe_load(RECIPES[name].read_text())
    for key in {"train_data", "validation_data"} & keys.keys():
        assert keys[key] != keys.get("test_data")
        assert "test" not in re.findall("[a-z]+", str(keys[key]).lower())


def test_an_unknown_recipe_suggests_the_nearest():
    with pytest.raises(dbx_lib.InputError, match=r"no recipe 'cifar10_smal'.*cifar10_small"):
        dbx_lib.check("recipe:cifar10_smal")
