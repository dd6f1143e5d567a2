"""MLflow's errors are told apart by their types and codes."""

import contextlib
import logging
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from mlflow.exceptions import MlflowException

from dbx_lib.runs.mlflow_store import find_run, is_outage, open_client
from tests import runs

pytestmark = pytest.mark.short


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def failure_at(uri):
    with pytest.raises(MlflowException) as caught:
        open_client(uri).create_experiment("pets")
    return caught.value


def test_a_server_that_is_down_is_an_outage():
    assert is_outage(failure_at(f"http://127.0.0.1:{runs.free_port()}"))


def test_the_log_of_a_retry_has_no_secret(monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    monkeypatch.setattr(logging.getLogger("urllib3.connectionpool"), "disabled", False)
    failure_at(f"http://127.0.0.1:{runs.free_port()}/?word=hunter2")
    assert "word=***" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(("status", "expected"), [(503, True), (429, True), (403, False)])
def test_a_busy_server_is_an_outage_and_a_refusal_is_none(status, expected):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(status, explain="Connection timeout")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        error = failure_at(f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert is_outage(error) == expected


def test_a_locked_database_is_an_outage_and_a_broken_one_is_none(tmp_path):
    client = open_client(uri := f"sqlite:///{tmp_path}/mlflow.db")
    assert find_run(client, "0" * 32) is None
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as other:
        # Not through MLflow, which would wait for the lock for 20 seconds.
        with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db", timeout=0)) as blocked:
            other.execute("BEGIN EXCLUSIVE")
            with pytest.raises(sqlite3.OperationalError) as locked:
                blocked.execute("SELECT * FROM runs")
        other.execute("ALTER TABLE experiments RENAME TO gone")
        other.commit()
    (wrapped := MlflowException("The store failed.")).__context__ = locked.value
    assert is_outage(wrapped)
    assert not is_outage(failure_at(uri))
