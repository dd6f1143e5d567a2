import shutil
import subprocess
import sys

import pytest

from tests import runs
from tests.databricks.bundle import ROOT


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder for Volumes and DBFS, and an MLflow store that is set from outside."""
    monkeypatch.setenv("DBX_LIB_MOUNT_ROOT", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", runs.empty_store(tmp_path))
    return tmp_path


@pytest.fixture(scope="session")
def installed_wheel(tmp_path_factory):
    """The folder that the wheel of `make wheel` is installed in, without its dependencies."""
    copy, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for name in ("dbx_lib", "conf"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("Makefile", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    subprocess.run(
        ["make", "wheel", "WHEEL_FLAGS=--no-index --no-build-isolation"], cwd=copy, check=True
    )
    (wheel,) = copy.glob("dist/*.whl")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--target", folder, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder
