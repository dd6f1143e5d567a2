import csv
import json
from pathlib import Path

import numpy as np
import pytest

import dbx_lib
from dbx_lib.reports.bootstrap import class_figure, plain
from dbx_lib.runs.registry import choose_registry
from tests import runs


def test_each_classes_figures():
    right, true, predicted = np.array([[3, 0, 0, 0], [4, 2, 0, 0], [5, 1, 0, 1]])
    for name, wanted in (("precision", 0.6), ("recall", 0.75), ("f1", 2 / 3), ("iou", 0.5)):
        assert plain(class_figure(name, right, true, predicted)) == [wanted, 0, None, None]


@pytest.mark.cluster
def test_a_report_on_two_ranks_goes_to_a_folder_and_a_child_run(trained, monkeypatch):
    experiment, result = trained("window segmenter")
    where = ["--workers", 2, "--launcher", "local", "--output", "two", "--mlflow"]
    where += ["--set", "mlflow.pictures=true"]
    scored = runs.command_here("evaluate", result.run_dir, "--flip", "--sliding-window", *where)
    runs.join_group_of_one(monkeypatch)
    alone = dbx_lib.evaluate(result, flip=True, sliding_window=True, output="one")
    assert scored["metrics"] == pytest.approx(alone.metrics, abs=1e-5)
    assert alone.metrics != dbx_lib.evaluate(result).metrics

    def table(name):
        return list(csv.DictReader(Path(name).read_text().splitlines()))

    losses = [float(row["loss"]) for row in table("two/worst.csv")]
    assert len(losses) == 4 and losses == sorted(losses, reverse=True)
    assert [r["file"] for r in table("two/worst.csv")] == [
        r["file"] for r in table("one/worst.csv")
    ]
    assert float(table("two/classes.csv")[1]["iou"]) == pytest.approx(
        scored["metrics"]["val_iou_1"]
    )
    assert json.loads(Path("two/metrics.json").read_text())["flip"] is True
    client, found = runs.mlflow_runs(experiment)
    (child,) = (r for r in found if r.data.tags.get("mlflow.parentRunId") == result.mlflow_run_id)
    assert child.data.metrics["val_miou"] == scored["metrics"]["val_miou"]
    logged = {artifact.path for artifact in client.list_artifacts(child.info.run_id)}
    assert (
        logged
        == {file.name for file in Path("two").glob("[!_]*")}
        > {"confusion_matrix.png", "report.html"}
    )
    assert {"report.html", "examples.csv"} < logged
    assert alone._repr_html_().count("<img") == 2 + 4 * 3
    for two, one in zip(table("two/examples.csv"), table("one/examples.csv"), strict=True):
        assert float(two.pop("loss")) == pytest.approx(float(one.pop("loss")), abs=1e-5)
        assert two == one
    dbx_lib.evaluate(result, output="one")
    assert json.loads(Path("one/metrics.json").read_text())["flip"] is False


def test_a_result_shows_its_pictures_in_a_notebook_and_its_text_stays_text(experiment, in_process):
    result = dbx_lib.train(experiment | {"epochs": 1, "reports": {}}, "<b>run")
    shown = result._repr_html_()
    assert shown.count("data:image/png;base64,iVBOR") == 2
    assert "&lt;b&gt;run" in shown and "<b>" not in shown


@pytest.mark.slow
def test_only_a_finished_run_that_is_good_enough_is_registered_and_only_once(
    experiment, in_process, monkeypatch
):
    monkeypatch.delenv("MLFLOW_REGISTRY_URI", raising=False)
    experiment |= {"epochs": 1, "monitor": "val_miou"}
    dbx_lib.train(experiment, "run", max_steps=2)
    with pytest.raises(dbx_lib.InputError, match="is not finished: it has 0 of 1"):
        dbx_lib.register("run", "it's", overrides=["epochs=9"])
    result, client = dbx_lib.train(experiment, "run"), runs.mlflow_runs(experiment)[0]
    miou, loss = result.metrics["val_miou"], result.metrics["val_loss"]
    assert not dbx_lib.register(result, "it's", threshold=miou + 1e-6).registered
    assert not dbx_lib.register(result, "it's", metric="val_loss", threshold=loss - 1e-6).registered
    with pytest.raises(SystemExit, match=r"^1$"):
        runs.command_here("register", "run", "--name", "it's", "--threshold", 2)
    for keys, message in (({"metric": "miou"}, "'val_miou'"), ({"alias": "v2"}, "be an alias")):
        with pytest.raises(dbx_lib.InputError, match=message):
            dbx_lib.register(result, "it's", **keys)
    assert client.search_registered_models() == []

    first = dbx_lib.register(result, "it's", threshold=miou)
    again = dbx_lib.register(result, "it's", alias="champion")
    assert (first.version, again.model_uri) == (1, "models:/it's/1")
    dbx_lib.train(experiment | {"epochs": 4}, "run")
    assert dbx_lib.register(result, "it's").version == 2
    champion = client.get_model_version_by_alias("it's", "champion")
    assert (int(champion.version), champion.run_id) == (1, result.mlflow_run_id)
    assert first.checkpoint in Path(champion.source.removeprefix("file://"), "MLmodel").read_text()


def test_a_name_of_three_parts_means_unity_catalog_on_databricks_alone():
    assert choose_registry("ml.vision.pets", "databricks://dev") == "databricks-uc://dev"
    assert choose_registry("ml.vision.pets", "databricks-uc") == "databricks-uc"
    assert choose_registry("pets", "databricks") == "databricks"
    assert choose_registry("ml.vision.pets", "sqlite:///a.db") == "sqlite:///a.db"
    with pytest.raises(dbx_lib.InputError, match=r"catalog\.schema\.model"):
        choose_registry("pets", "databricks-uc")
