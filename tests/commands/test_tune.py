import math
import shutil
import signal
from pathlib import Path

import pytest

import dbx_lib
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.tools.tune.folder import SearchFolder, Trial
from dbx_lib.tools.tune.space import read_space, settings_of, suggest_point
from dbx_lib.tools.tune.trials import median_thresholds
from tests import runs


def space_of(experiment, search):
    return read_space(search, lambda overrides: load_experiment(experiment, overrides))


@pytest.mark.cluster
def test_a_killed_search_goes_on_prunes_on_all_ranks_and_outlives_a_failure(experiment, tmp_path):
    """Three earlier trials are given, so that a few launches show everything."""
    experiment |= {"model": {"builder": f"{runs.BUILDERS}:held"}, "checkpoint": {"every_steps": 1}}
    good, poor, broken = (
        {"name": "adam", "learning_rate": 0.05},
        {"name": "sgd", "learning_rate": 1e-9},
        "sdg",
    )
    choices = [*({"name": "sgd", "momentum": n / 10} for n in range(3)), good, poor, broken]
    search, file = {"optimizer": choices}, runs.save_yaml(experiment, tmp_path / "e.yaml")
    folder = SearchFolder(f"{tmp_path}/search", load_experiment(file), space_of(experiment, search))
    folder.begin({"run_id": "0" * 32, "tracking_uri": experiment["mlflow"]["tracking_uri"]})
    for number in range(3):
        scores = [(1, -9.0), (2, -0.55), (3, -0.55)]
        folder.note(
            Trial(number=number, point={"optimizer": number}, status="finished", scores=scores)
        )
    (slow := tmp_path / "slow").touch()
    arguments = ["tune", file, "--run-dir", folder.path, "--search", f"optimizer={choices}"]
    arguments += ["--workers", 2, "--launcher", "local"]

    killed = runs.Command(*arguments, TEST_SLOW=str(slow))
    killed.until(lambda: any(runs.saved_steps(folder.run_dir(n)) for n in (3, 4)))
    killed.process.send_signal(signal.SIGKILL)
    command = runs.Command(*arguments)
    result = command.finish()

    assert "Resuming from step" in command.stderr and "All 6 combinations" in command.stderr
    by_choice = {choices.index(t["settings"]["optimizer"]): t for t in result["trials"]}
    endings = [(by_choice[n]["status"], by_choice[n]["epochs"]) for n in (3, 4, 5)]
    assert endings == [("finished", 3), ("pruned", 2), ("failed", 0)]
    assert runs.saved_steps(by_choice[4]["run_dir"])[-1] == 10 and "sdg" in by_choice[5]["error"]
    assert result["best"] == by_choice[3]
    assert load_experiment(result["best_experiment"]) == load_experiment(
        experiment | {"optimizer": good}
    )
    found = {run.info.run_id: run for run in runs.mlflow_runs(experiment)[1]}
    parent = found.pop(result["mlflow_run_id"])
    assert parent.info.status == "FINISHED"
    assert parent.data.tags["best.trial"] == str(result["best"]["number"])
    assert {run.data.tags["mlflow.parentRunId"] for run in found.values()} == {parent.info.run_id}
    assert sorted(run.data.tags["trial_status"] for run in found.values()) == ["finished", "pruned"]
    with pytest.raises(dbx_lib.InputError, match=r"another search:\n  validation_data\.images"):
        dbx_lib.tune(file, folder.path, search=search, overrides=["validation_data.images=other"])


def test_a_search_stops_if_its_data_has_changed_and_stores_no_secret(experiment, tmp_path):
    search = {"seed": [1, 2]}
    folder = SearchFolder(
        f"{tmp_path}/s", load_experiment(experiment), space_of(experiment, search)
    )
    folder.begin({"run_id": "0" * 32, "tracking_uri": experiment["mlflow"]["tracking_uri"]})
    listings = {"validation_data": "of other files"}
    folder.note(Trial(number=0, point={"seed": 0}, status="finished", listings=listings))
    with pytest.raises(dbx_lib.InputError, match="validation_data has changed since trial 0"):
        dbx_lib.tune(experiment, folder.path, search=search)
    with pytest.raises(dbx_lib.InputError, match="has a secret"):
        space_of(experiment, {"leave_out": ["http://me:hunter2@127.0.0.1:9/a.txt"]})


def test_a_search_in_which_all_fail_says_why_and_can_be_tried_again(experiment):
    experiment["train_data"]["images"] = "unmounted"
    with pytest.raises(dbx_lib.RunError, match=r"No trial has finished.*unmounted"):
        dbx_lib.tune(experiment, "search", search={"seed": [1, 2]})
    assert sorted(file.name for file in Path("search/trials").iterdir()) == [
        *("0000-begun.json", "0001-begun.json")
    ]


def test_the_search_homes_in_and_depends_only_on_the_earlier_trials(experiment):
    search = ["optimizer.learning_rate={low: 1e-6, high: 1, log: true}"]
    search += ["global_batch_size={low: 2, high: 9}", "label_smoothing={low: 0, high: 1}"]
    space, earlier = space_of(experiment, search), []
    for _ in range(40):
        point = suggest_point(space, earlier, seed=0)
        earlier.append((point, -abs(math.log10(point["optimizer.learning_rate"]) + 2)))
    assert suggest_point(space, earlier[:17], seed=0) == earlier[17][0]
    assert sorted(score for _, score in earlier[20:])[10] > -0.75  # at random, about -1.5
    assert [type(value) for value in settings_of(space, point).values()] == [float, int, float]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({}, "nothing to search"),
        (["epochs"], "Cannot search 'epochs'"),
        ({"optimizer.learning_rat": [0.1]}, "Did you mean 'learning_rate'"),
        ({"epochs": 3}, "List choices"),
        ({"seed": {"low": 3, "high": 1}}, "must be less than high"),
        ({"label_smoothing": {"low": 0, "high": 0.2, "log": True}}, "log needs"),
        ({"monitor": ["val_loss"]}, "cannot be compared"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(experiment, search, message):
    with pytest.raises(dbx_lib.InputError, match=message):
        dbx_lib.tune(experiment, "search", search=search)
    assert not Path("search").exists()


def test_the_bar_is_the_median_where_three_trials_have_come_that_far():
    curves = [[(1, 0.1), (2, 0.5)], [(1, 0.9), (2, 0.9)], [(1, 0.2)], []]
    assert median_thresholds([Trial(number=0, point={}, scores=curve) for curve in curves]) == {
        1: 0.2
    }


STORED = {
    "task": "classification",
    "model": "resnet18",
    "image_size": 32,
    "train_data": {"type": "image_folder", "path": "/data/pets"},
    "validation_fraction": 0.2,
    "optimizer": {"name": "sgd"},
    "global_batch_size": 4,
    "epochs": 2,
}
STORED_SEARCH = {"optimizer.momentum": {"low": 0, "high": 0.9}, "seed": [1, 2]}


def test_a_search_of_format_1_goes_on(tmp_path):
    """The archive stands for what users have stored: never write it again."""
    shutil.unpack_archive(Path(__file__).with_name("search_of_format_1.zip"), tmp_path)
    space = space_of(STORED, STORED_SEARCH)
    folder = SearchFolder(str(tmp_path), load_experiment(STORED, edition=1), space)
    assert [(t.status, t.score) for t in folder.trials] == [("finished", -0.5), ("running", None)]
    assert settings_of(space, folder.trials[1].point) == {"optimizer.momentum": 0.25, "seed": 2}
    assert folder.link.run_id == "a" * 32
