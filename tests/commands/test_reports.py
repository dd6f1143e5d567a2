import json

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dbx_lib
from dbx_lib import storage
from dbx_lib.runs.checkpoints import list_checkpoints
from tests import runs
from tests.pictures import write_image_folder
from tests.strict_store import strict_url

pytestmark = pytest.mark.usefixtures("in_process")


def test_d6_tensorboard_has_each_step_once_on_a_write_once_store(tmp_path, experiment):
    experiment |= {"reports": {"histograms": True}, "checkpoint": {"every_steps": 2, "keep": 9}}
    run_dir = strict_url(tmp_path / "run")
    dbx_lib.train(experiment, run_dir, max_steps=8)
    storage.remove(f"{run_dir}/checkpoints/{list_checkpoints(run_dir)[-1]}")
    result = dbx_lib.train(experiment, run_dir)
    events = EventAccumulator(str(tmp_path / "run/tensorboard"), {"histograms": 0}).Reload()
    for key in ("loss", "accuracy", "learning_rate"):
        assert [event.step for event in events.Scalars(key)] == list(range(1, 16))
    assert events.Scalars("val_miou")[-1].value == pytest.approx(result.metrics["val_miou"])
    histograms = events.Histograms("conv2d/kernel")
    kernel = runs.weights_of(run_dir)["conv2d/kernel"]
    assert [event.step for event in histograms] == [5, 10, 15]
    last = histograms[-1].histogram_value
    assert (last.max, sum(last.bucket)) == (kernel.max(), kernel.size)
    assert Image.open(tmp_path / "run/pictures/samples.png").width == 1200


def test_mlflow_gets_speed_and_charts_but_none_of_the_users_pictures(tmp_path):
    names = ["$\\frac{$", *"bcdefg"]
    experiment = runs.tiny_experiment(tmp_path, "classifier", task="classification", reports={}) | {
        "train_data": write_image_folder(tmp_path / "a", 21, classes=names),
        "validation_data": write_image_folder(tmp_path / "b", 14, classes=names),
        "class_weights": "balanced",
    }
    result = dbx_lib.train(experiment, tmp_path / "run")
    client, (run,) = runs.mlflow_runs(experiment)
    speed = run.data.metrics
    assert speed["images_per_second"] * speed["step_seconds"] == pytest.approx(4)
    assert 0 <= speed["data_wait_share"] <= 1
    files = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    assert files == {
        "experiment.yaml",
        "curves.png",
        "confusion_matrix.png",
        "confusion_matrix.json",
    }
    kept_here = set(storage.list_names(f"{tmp_path}/run/pictures")) - files
    assert kept_here == {"samples.png", "_dbx_lib_pictures.json"}

    paths = sorted((tmp_path / "b").rglob("*.png"))
    logits = np.asarray(
        dbx_lib.load_model(result.run_dir, "last")(np.stack([Image.open(p) for p in paths]))
    )
    truth, expected = np.arange(14) // 2, np.zeros((7, 7), int)
    np.add.at(expected, (truth, logits.argmax(-1)), 1)
    table = json.loads((tmp_path / "run/pictures/confusion_matrix.json").read_text())
    assert table == {"classes": names, "truth_by_prediction": expected.tolist()}
    in_top_5 = (np.argsort(-logits)[:, :5] == truth[:, None]).any(axis=1).mean()
    assert result.metrics["val_top5_accuracy"] == in_top_5 < 1
