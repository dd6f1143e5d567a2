"""The verdicts of `doctor`. The checklist job's tests run it on real ranks."""

import pytest

import dbx_lib
from dbx_lib.tools.doctor import find_versions, judge

GOOD = {"tensorflow": "2.16.1", "keras": "3.2.1", "numpy": "1.23.5", "protobuf": "4.25.9"}
GOOD |= {"mlflow": "2.13.1", "sqlalchemy": "2.0.59", "alembic": "1.20.1"}


def test_this_stack_and_a_databricks_runtime_pass():
    assert judge(find_versions(), {})[0] == []
    assert judge(GOOD | {"alembic": None, "databricks runtime": "15.4"}, {}) == ([], [])


@pytest.mark.parametrize(
    ("versions", "environment", "words"),
    [
        ({"tensorflow": None}, {}, "dbx-lib[local]"),
        ({"tensorflow": "2.9.1"}, {}, "no Keras 3"),
        ({"numpy": "2.0.0rc1"}, {}, "numpy<2"),
        ({"protobuf": "5.29.4"}, {}, "protobuf<5"),
        ({"sqlalchemy": "2.1.0"}, {}, "sqlalchemy<2.1"),
        ({"alembic": None}, {}, "no SQLite store"),
        ({"mlflow": "3.18.2"}, {"MLFLOW_TRACKING_URI": "./mlruns"}, "refuses a folder"),
        ({}, {"KERAS_BACKEND": "torch"}, "KERAS_BACKEND"),
    ],
)
def test_a_known_bad_combination_is_an_error(versions, environment, words):
    (error,), _ = judge(GOOD | versions, environment)
    assert words in error


def test_what_only_harms_other_code_is_a_warning():
    others = {"horovod": "0.28.1+db1", "petastorm": "0.12.1", "pyarrow": "19.0.1"}
    errors, warnings = judge(GOOD | others, {})
    assert (errors, len(warnings)) == ([], 2)


@pytest.mark.cluster
def test_ranks_that_neither_average_nor_see_the_gpus_fail(monkeypatch):
    def alone():
        return {"host": "here", "gpu": None, "weight": 0.2 + 0.4 * dbx_lib.current_worker().rank}

    monkeypatch.setattr("dbx_lib.tools.doctor._take_a_step", alone)
    monkeypatch.setattr("dbx_lib.tools.doctor.find_gpus", lambda: ["first", "second"])
    monkeypatch.setattr("dbx_lib.tools.doctor.asks_for_cpu", lambda: False)
    diagnosis = dbx_lib.doctor(launcher="local")
    assert not diagnosis.ok
    assert "did not average" in str(diagnosis)
    assert "a rank saw none" in str(diagnosis)
    assert diagnosis.launchers["local"] is None
    assert "only on Databricks" in diagnosis.launchers["horovod-runner"]
