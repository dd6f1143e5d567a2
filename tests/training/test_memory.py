"""`accumulation_steps: auto`, and what a lack of memory says. The CPU stands in for a GPU."""

import os
from unittest import mock

import pytest

import dbx_lib
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.experiment.passes import choices_of_passes, first_that_fits
from dbx_lib.inference.trained import find_trained
from dbx_lib.training import memory_trial
from tests import runs
from tests.pictures import write_mask_folder


def choices(batch, workers, recorded=None, **model):
    plain = {"task": "classification", "train_data": {"type": "arrays", "path": "unused"}}
    plain |= {"model": {"name": "resnet18", **model}, "image_size": 32, "optimizer": "sgd"}
    experiment = load_experiment(plain | {"global_batch_size": batch, "epochs": 1})
    return choices_of_passes(experiment, workers, recorded)


def test_only_numbers_that_make_a_pass_smaller_are_tried():
    assert choices(16, 1) == [1, 2, 3, 4, 6, 8, 16]
    assert choices(17, 2) == [1, 2, 3, 4, 5, 8]  # shares of 8 and 9


def test_a_norm_over_the_batch_alone_keeps_two_examples():
    assert choices(16, 2, head_batch_norm=True)[-1] == 8
    assert choices(16, 2, head_batch_norm=True, per_worker=True)[-1] == 4
    assert choices(16, 2, head_batch_norm=True, per_worker=True, sync_batch_norm=True)[-1] == 8


def test_a_recorded_number_comes_first_if_the_workers_allow_it():
    assert choices(16, 1, recorded=5) == [5, 6, 8, 16]
    assert choices(16, 4, recorded=5) == [1, 2, 4]


def test_the_search_finds_the_fewest_in_few_tries():
    numbers = choices(256, 1)
    for least in range(1, 258):
        fits = mock.Mock(side_effect=lambda passes, least=least: passes >= least)
        assert first_that_fits(numbers, fits) == next((n for n in numbers if n >= least), None)
        assert fits.call_count <= (least if least < 3 else 2 * len(numbers).bit_length())


def hungry_experiment(root, **keys):
    keys = {"global_batch_size": 12, "steps_per_epoch": 2, "epochs": 2, "ema": True} | keys
    return runs.tiny_experiment(root, "hungry", **{"accumulation_steps": "auto"} | keys)


def train(experiment, folder, *, room, gpu=True, **options):
    with (
        mock.patch.dict(os.environ, TEST_ROOM=str(room)),
        mock.patch.object(memory_trial, "uses_gpu", lambda: gpu),
    ):
        return dbx_lib.train(experiment, folder, **options)


def logged_passes(experiment, result):
    client, _ = runs.mlflow_runs(experiment)
    history = client.get_metric_history(result.mlflow_run_id, "accumulation_steps")
    return {metric.step: metric.value for metric in history}


def on_each_rank(root, experiment):
    fixed = train(experiment | {"accumulation_steps": 2}, root / "fixed", room=3)
    train(experiment, root / "auto", room=3, max_steps=1)
    return fixed, train(experiment, root / "auto", room=99)


@pytest.mark.cluster
def test_ranks_agree_on_what_fits_all_and_neither_the_trials_nor_a_resume_change_anything(tmp_path):
    experiment = hungry_experiment(tmp_path, augment=["mixup"])
    experiment["model"]["sync_batch_norm"] = True  # sums within a pass
    options = {"launcher": "local", "workers": 2}
    for fixed, auto in dbx_lib.run(on_each_rank, root=tmp_path, experiment=experiment, **options):
        assert (auto.weights_sha256, auto.metrics) == (fixed.weights_sha256, fixed.metrics)
    assert logged_passes(experiment, auto) == {0: 2, 1: 2}
    assert find_trained(auto.run_dir, "last").experiment.accumulation_steps == 2


@pytest.mark.cluster
def test_a_rank_that_runs_out_of_memory_names_the_keys_and_is_not_relaunched(
    tmp_path, monkeypatch, capsys
):
    # The ranks have no GPU, so auto is 1, and the other rank is waiting in a sum.
    monkeypatch.setenv("TEST_ROOM", "3")
    with pytest.raises(dbx_lib.RunError, match=r"memory in training.*accumulation_steps"):
        options = {"launcher": "local", "workers": 2, "max_restarts": 1}
        dbx_lib.train(hungry_experiment(tmp_path), tmp_path / "run", **options)
    said = capsys.readouterr().err
    assert "accumulation_steps: auto is 1." in said and "Relaunching" not in said


@pytest.mark.slow
def test_a_resume_on_a_smaller_gpu_takes_more_passes_until_none_fit(tmp_path, in_process, capsys):
    experiment = hungry_experiment(tmp_path, global_batch_size=2)
    experiment["model"]["per_worker"] = True
    train(experiment, tmp_path / "run", room=2, max_steps=1)
    result = train(experiment, tmp_path / "run", room=1, max_steps=2)
    assert logged_passes(experiment, result) == {0: 1, 1: 2}
    assert "The run had 1 accumulation_steps" in capsys.readouterr().err
    with pytest.raises(dbx_lib.RunError, match=r"even with accumulation_steps: 2.*image_size"):
        train(experiment, tmp_path / "run", room=0)


@pytest.mark.slow
def test_auto_keeps_the_groups_of_batch_norm_or_refuses(tmp_path, in_process):
    keys = {"global_batch_size": 64, "epochs": 1, "validation_data": None, "optimizer": "sgd"}
    experiment = hungry_experiment(tmp_path, **keys)
    experiment["train_data"] = write_mask_folder(tmp_path / "many", 64)
    train(experiment, tmp_path / "whole", room=64, gpu=False)
    train(experiment, tmp_path / "cut", room=64, gpu=False, max_steps=1)
    with pytest.raises(dbx_lib.RunError, match=r"whole group does not fit.*accumulation_steps: 3,"):
        train(experiment, tmp_path / "cut", room=31)
    result = train(experiment, tmp_path / "cut", room=32)
    assert logged_passes(experiment, result) == {0: 1, 1: 2}
    assert runs.largest_difference(tmp_path / "whole", tmp_path / "cut") < 1e-6


def test_evaluation_and_prediction_name_their_own_batch_sizes(tmp_path, in_process, monkeypatch):
    keys = {"global_batch_size": 2, "evaluation": {"global_batch_size": 4}}
    experiment, run = hungry_experiment(tmp_path, **keys), tmp_path / "run"
    train(experiment, run, room=2, gpu=False, max_steps=1)
    monkeypatch.setenv("TEST_ROOM", "2")
    for call in (lambda: dbx_lib.train(experiment, run), lambda: dbx_lib.evaluate(run)):
        with pytest.raises(dbx_lib.RunError, match=r"in evaluation.*evaluation\.global_batch_size"):
            call()
    with pytest.raises(dbx_lib.RunError, match=r"in prediction.*--batch-size"):
        dbx_lib.predict(run, tmp_path / "validation/images", tmp_path / "masks")
