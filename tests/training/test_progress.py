import pytest

from dbx_lib.experiment.definition import load_experiment
from dbx_lib.experiment.progress import Progress
from dbx_lib.runs.checkpoints import Checkpoint
from dbx_lib.runs.records import Manifest, RunDescription
from dbx_lib.tasks.metrics import METRICS
from dbx_lib.tasks.metrics.base import Mean


def follow(experiment, values, **keys):
    """The progress after each epoch, each time through its stored form as on a resume."""
    experiment = load_experiment(experiment | {"epochs": 100, "optimizer": {"name": "sgd"}} | keys)
    progress, history = Progress(), []
    for value in values:
        progress = progress.after_epoch({experiment.monitor: value}, experiment)
        about = RunDescription(experiment={})
        Manifest(progress=progress, score=None, best=None, description=about).write("saved.json")
        progress = Progress.at(Checkpoint("run", "last", Manifest.read("saved.json")))
        history.append(progress)
    return experiment, history


@pytest.mark.parametrize(("monitor", "best"), [("val_loss", (2, 0.1)), ("val_miou", (3, 0.9))])
def test_the_best_is_the_first_of_the_lowest_loss_or_highest_score(experiment, monitor, best):
    _, history = follow(experiment, [0.5, 0.1, 0.9, 0.9, 0.1], monitor=monitor)
    assert (history[-1].best_epoch, history[-1].best_value) == best


def test_gains_below_min_delta_use_up_patience_but_still_pick_the_best(experiment):
    rule = {"patience": 2, "min_delta": 0.1}
    experiment, history = follow(experiment, [1.0, 0.95, 0.8, 0.78, 0.76], early_stopping=rule)
    assert [p.is_finished(experiment) for p in history] == [False] * 4 + [True]
    assert history[-1].best_epoch == 5


def test_a_plateau_lowers_the_rate_down_to_its_floor(experiment):
    rule = {"patience": 2, "factor": 0.5, "min_learning_rate": 0.002}
    experiment, history = follow(experiment, [1.0] * 7, reduce_on_plateau=rule)
    rates = [p.learning_rate(experiment, 5) for p in history]
    assert rates == [0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025, 0.002]


def test_a_new_error_metric_picks_the_epoch_with_the_least(monkeypatch):
    class Doubt(Mean):
        name, lower_is_better = "doubt", True

        def of_labels(self, scores):
            return 1 - scores.confidences()

    monkeypatch.setitem(METRICS, "doubt", Doubt())
    plain = {"task": "classification", "model": "resnet18", "image_size": 2, "epochs": 3}
    plain |= {"train_data": {"type": "image_folder", "path": "unused"}, "optimizer": "sgd"}
    experiment = load_experiment(plain | {"global_batch_size": 2, "monitor": "val_doubt"})
    progress = Progress()
    for doubt in (0.4, 0.1, 0.3):
        progress = progress.after_epoch({"val_doubt": doubt}, experiment)
    assert (progress.best_epoch, progress.best_value) == (2, 0.1)
