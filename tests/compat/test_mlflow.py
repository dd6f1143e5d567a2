import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import sqlalchemy
from mlflow.exceptions import MlflowException
from mlflow.store.db.utils import _verify_schema

from dbx_lib.compat.mlflow import needs_upgrade, served_artifacts
from dbx_lib.runs.mlflow_store import experiment_path, open_client

pytestmark = pytest.mark.short


@pytest.fixture
def server(monkeypatch):
    """Its address, and the files that were put there."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/api/2.0/preview/scim/v2/Me" else 404)
            self.end_headers()
            self.wfile.write(b'{"userName": "user@example.com"}')

        def do_PUT(self):
            files[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", files
        running.shutdown()


def test_creating_a_database_leaves_the_log_handlers_alone(tmp_path):
    before = list(logging.root.handlers)
    open_client(f"sqlite:///{tmp_path}/mlflow.db")
    assert before and logging.root.handlers == before


def test_a_database_of_another_version_is_recognised():
    """By MLflow's own check, since each version has other rules for when it migrates instead."""
    with pytest.raises(MlflowException) as caught:
        _verify_schema(sqlalchemy.create_engine("sqlite://"))
    assert needs_upgrade(caught.value)
    assert not needs_upgrade(MlflowException("Something else is wrong."))


def test_on_databricks_a_bare_experiment_name_goes_in_the_users_folder(server, monkeypatch):
    monkeypatch.setenv("DATABRICKS_HOST", server[0])
    monkeypatch.setenv("DATABRICKS_TOKEN", "dummy")
    assert experiment_path("databricks", "pets") == "/Users/user@example.com/pets"
    assert experiment_path("databricks", "/Shared/pets") == "/Shared/pets"


def test_served_artifacts_go_to_the_clients_own_server(server, tmp_path):
    address, files = server
    (file := tmp_path / "notes.txt").write_text("kept")
    served_artifacts("mlflow-artifacts:/7/run/artifacts", address).log_artifact(str(file))
    assert files == {"/api/2.0/mlflow-artifacts/artifacts/7/run/artifacts/notes.txt": b"kept"}
