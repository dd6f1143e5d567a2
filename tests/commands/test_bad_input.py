"""One message with the cause and the fix, status 2, and nothing launched or written."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import dbx_lib
from dbx_lib import cli
from tests import runs
from tests.pictures import write, write_mask_folder


@pytest.fixture
def refusal(capfd, monkeypatch):
    for module in ("restarts", "launching"):
        monkeypatch.setattr(
            importlib.import_module(f"dbx_lib.driver.{module}"), "open_launcher", None
        )

    def attempt(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main([*map(str, arguments), "--launcher", "horovod-spark", "--json"])
        output, errors = capfd.readouterr()
        assert (ended.value.code, output) == (2, ""), errors
        assert errors.startswith("dbx-lib: ")
        assert errors.count("\n") == 1
        assert not Path("run").exists()
        return errors

    return attempt


@pytest.fixture
def file(experiment, tmp_path):
    return runs.save_yaml(experiment, tmp_path / "experiment.yaml")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "epoch=3"], "Did you mean 'epochs'"),
        (["--set", "train_data.images=/no/such"], "/no/such, which is not a folder"),
        (["--set", "train_data.label_offset=1"], "label_offset"),
        (["--set", "global_batch_size=23"], "22 examples, fewer than the global_batch_size of 23"),
        (["--set", f"model.builder={runs.BUILDERS}:segmentr"], "Did you mean 'segmenter'"),
        (["--workers", 5], "5 workers cannot share a global_batch_size of 4"),
        (["--workers", 2, "--min-workers", 3], "min_workers (3) is more than workers (2)"),
        (["--max-steps", 0], "max_steps must be 1 or more"),
    ],
)
def test_wrong_settings(refusal, file, arguments, words):
    assert words in refusal("train", file, "--run-dir", "run", *arguments)


def test_wrong_files(refusal, file, tmp_path):
    assert "Cannot read" in refusal("train", "missing.yaml", "--run-dir", "run")
    assert "is a file" in refusal("train", file, "--run-dir", file)
    write(tmp_path / "validation/masks/004.png", np.full((16, 16), 7, np.uint8))
    assert "004.png has the label values 7" in refusal("train", file, "--run-dir", "run")
    (tmp_path / "train/masks/003.png").unlink()
    assert "003.png has no mask" in refusal("train", file, "--run-dir", "run")


def test_d15_masks_of_0_and_255(refusal, file, tmp_path):
    write_mask_folder(tmp_path / "train", 22, classes=(0, 255))
    message = refusal("train", file, "--run-dir", "run")
    assert all(words in message for words in ("0, 255", ".png", "label_map"))


def test_evaluating_a_folder_without_a_checkpoint(refusal, tmp_path):
    assert "has no whole checkpoint" in refusal("evaluate", tmp_path)


@pytest.mark.parametrize(
    ("keys", "workers", "message"),
    [
        ({"accumulation_steps": 3}, 2, "2 example.s. of the global batch, too few for 3"),
        ({"accumulation_steps": 4}, 1, "4 accumulation_steps.*head_batch_norm.*Raise"),
        (
            {"model": {"name": "resnet18", "head_batch_norm": True, "per_worker": True}},
            4,
            "head_batch_norm.*sync_batch_norm",
        ),
        ({"xla": True, "model": {"name": "resnet18", "sync_batch_norm": True}}, 2, "XLA cannot"),
    ],
)
def test_settings_that_cannot_work_on_these_workers_are_refused(experiment, keys, workers, message):
    experiment |= {"task": "classification", "model": {"name": "resnet18", "head_batch_norm": True}}
    experiment |= {"train_data": {"type": "image_folder", "path": "a"}, "validation_data": None}
    with pytest.raises(dbx_lib.InputError, match=message):
        dbx_lib.train(experiment | keys, "run", workers=workers)
