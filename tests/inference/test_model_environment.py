from importlib import metadata

import keras
import mlflow
from packaging.requirements import Requirement

from dbx_lib.inference.exports.job import pip_requirements


def needed():
    return {wanted.name: wanted.specifier for wanted in map(Requirement, pip_requirements())}


def test_what_computes_is_pinned_and_pandas_is_free():
    found = needed()
    assert found["keras"] == f"=={keras.__version__}" and found["pandas"] == ""
    assert all(metadata.version(name) in specifier for name, specifier in found.items())


def test_only_mlflow_2_gets_a_setuptools_with_pkg_resources(monkeypatch):
    monkeypatch.setattr(mlflow, "__version__", "2.13.1")
    assert "80.9" in needed()["setuptools"] and "81.0" not in needed()["setuptools"]
    monkeypatch.setattr(mlflow, "__version__", "3.0.1")
    assert "setuptools" not in needed()


def test_a_dicom_decoder_that_training_could_use_comes_along(tmp_path, monkeypatch):
    assert "pylibjpeg" not in needed()
    (about := tmp_path / "pylibjpeg-2.0.1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: pylibjpeg\nVersion: 2.0.1")
    monkeypatch.syspath_prepend(tmp_path)
    assert needed()["pylibjpeg"] == "==2.0.1"
