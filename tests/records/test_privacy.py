"""What a run lets out: none of its address's secrets, and its pictures only on request."""

import pytest

import dbx_lib
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.runs import side_run
from dbx_lib.runs.mlflow_store import resolve_tracking_uri
from tests import runs

PICTURES = {"samples.png", "report.html"}


def sent_files(experiment):
    client, found = runs.mlflow_runs(experiment)
    return {file.path for run in found for file in client.list_artifacts(run.info.run_id)}


@pytest.mark.filterwarnings("ignore:Query string argument")
def test_no_secret_is_kept_and_pictures_are_sent_only_on_request(
    in_process, experiment, tmp_path, capfd
):
    store = experiment["mlflow"]["tracking_uri"]
    secret = {
        "mlflow": {"experiment": "tests", "tracking_uri": f"{store}?passwd=hunter2&x=a hunter2"}
    }
    changed = experiment | secret | {"reports": {"pictures": True}, "epochs": 1}
    result = dbx_lib.train(changed, tmp_path / "run")
    dbx_lib.evaluate(result, mlflow=True)  # which has only the stored address
    assert (tmp_path / "run/pictures/samples.png").exists()
    assert sent_files(experiment) > {"curves.png", "metrics.json", "confusion_matrix.png"}
    assert not sent_files(experiment) & PICTURES

    asking = load_experiment(changed, ["mlflow.pictures=true"]).mlflow
    with side_run.opened(asking, "tests", "report") as run:
        run.log(files=dict.fromkeys(PICTURES, b""))
    assert sent_files(experiment) > PICTURES

    printed = "".join(capfd.readouterr())
    assert "set mlflow.pictures=true" in printed
    kept = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [*kept, printed.encode()])


def test_a_stored_address_gets_its_secrets_from_mlflows_own_setting(monkeypatch):
    monkeypatch.setattr("mlflow.is_tracking_uri_set", lambda: True)
    monkeypatch.setattr("mlflow.get_tracking_uri", lambda: "mysql://db/a?passwd=hunter2")
    assert resolve_tracking_uri("mysql://db/a?passwd=***", None) == "mysql://db/a?passwd=hunter2"
    assert resolve_tracking_uri("mysql://db/other?passwd=***", None) == "mysql://db/other"
    with pytest.raises(dbx_lib.InputError, match="whole in MLFLOW_TRACKING_URI"):
        resolve_tracking_uri("mssql+pyodbc:///?odbc_connect=***", None)
