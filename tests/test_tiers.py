"""The rules of `make test` and `make test-quick`, on a small suite of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiers

SUITE = """
import subprocess

import pytest

from tests import tiers


@pytest.fixture(scope="module")
def spark(request):
    tiers.skip_if_quick(request)


@pytest.fixture(scope="module")
def server():
    subprocess.run(["./mlflow", "server"])


def test_plain():
    subprocess.run(["true"])


@pytest.mark.cluster
def test_marked():
    subprocess.run(["./mlflow", "server"])


@pytest.mark.slow
def test_slow(): ...
@pytest.mark.release
def test_release(): ...
def test_unmarked(server): ...
def test_with_spark(spark): ...
def test_with_spark_later(request):
    request.getfixturevalue("spark")
"""


@pytest.fixture
def outcomes():
    Path("test_suite.py").write_text(SUITE)
    Path("mlflow").symlink_to(shutil.which("true"))

    def run(*flags):
        settings = {"PYTHONPATH": str(Path(__file__).parents[1])}
        settings["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command = [sys.executable, "-m", "pytest", "-p", "tests.tiers", "-v", *flags]
        output = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        lines = output.stdout.splitlines()
        return [" ".join(line.split()[:2]).split("::")[1] for line in lines if "%]" in line]

    return run


def test_an_unmarked_test_fails_if_it_or_its_fixture_starts_a_server(outcomes):
    assert [found for found in outcomes() if "PASSED" not in found] == ["test_unmarked ERROR"]


def test_quick_runs_nothing_that_is_marked_or_takes_spark(outcomes):
    assert outcomes("--quick", "-k", "not unmarked") == [
        "test_plain PASSED",
        "test_with_spark_later SKIPPED",
    ]


def test_a_crossed_table_has_every_pair_and_each_row_and_column_outside_the_release():
    pairs = tiers.crossed("abc", [1, 2])
    assert len({pair.values for pair in pairs}) == 6
    assert [pair.values for pair in pairs if not pair.marks] == [("a", 1), ("b", 2), ("c", 1)]


@pytest.mark.cluster
def test_the_guard_knows_a_launched_rank(cluster_programs):
    import dbx_lib

    dbx_lib.run(os.getpid, launcher="local")
    assert len(cluster_programs) == 1
