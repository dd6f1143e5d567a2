"""A run that bf81887 paused ends as it would have there. Never regenerate the stored files."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import dbx_lib
from tests import runs
from tests.release import paused_run

pytestmark = [pytest.mark.short, pytest.mark.usefixtures("in_process")]

TOLERANCE = 1e-5


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(paused_run.ARCHIVE, tmp_path)
    return tmp_path


def assert_same_weights(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)


def test_a_paused_run_goes_on_to_the_released_weights_and_metrics(root, tracking_uri):
    result = dbx_lib.train(paused_run.experiment(root, tracking_uri), root / "run")

    last = load_file(root / "last_weights.safetensors")
    assert_same_weights(runs.weights_of(root / "run"), last, TOLERANCE)
    for key, expected in json.loads((root / "ending.json").read_text()).items():
        found = paused_run.ending(result)[key]
        if isinstance(expected, dict):  # there may be new metrics
            found = {name: found[name] for name in expected}
        assert found == pytest.approx(expected, abs=TOLERANCE), key


def test_a_seed_gives_the_released_first_weights(root, tracking_uri):
    first = load_file(root / "first_weights.safetensors")
    assert_same_weights(paused_run.first_weights(root, tracking_uri), first, 1e-7)
