"""What is installed, and which combinations are known not to work."""

import importlib
import os
import platform
import re
from collections.abc import Mapping
from importlib import metadata

from dbx_lib import extras

Versions = Mapping[str, str | None]

_PACKAGES = (
    *("dbx-lib", "tensorflow", "mlflow", "keras", "numpy", "protobuf", "pyarrow", "pyspark"),
    *("horovod", "petastorm", "sqlalchemy", "alembic", "optuna", "tensorflow-datasets"),
)
_OTHER_NAMES = {
    "tensorflow": ("tensorflow-cpu", "tensorflow-aarch64", "tf-nightly"),
    "mlflow": ("mlflow-skinny",),
}


def find_versions() -> dict[str, str | None]:
    found = {
        "python": platform.python_version(),
        "databricks runtime": os.environ.get("DATABRICKS_RUNTIME_VERSION"),
    }
    for title in _PACKAGES:
        names = (title, *_OTHER_NAMES.get(title, ()))
        installed = (d.version for name in names for d in metadata.distributions(name=name))
        found[title] = next(installed, None)
    if found["pyspark"] is None and extras.is_installed("pyspark"):
        found["pyspark"] = importlib.import_module("pyspark").__version__
    return found


def judge(versions: Versions, environment: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """What stops dbx_lib, and what it gets round but would harm other code."""

    def has(name: str, least: str = "0", below: str = "9999") -> bool:
        version = versions.get(name)
        return version is not None and _numbers(least) <= _numbers(version) < _numbers(below)

    uri = environment.get("MLFLOW_TRACKING_URI", "")
    uses_sqlite = uri.startswith("sqlite:") or not (uri or versions.get("databricks runtime"))
    is_file_store = bool(re.match(r"file:|(?!databricks)[^:]+$", uri))
    errors = {
        extras.describe_missing("tensorflow"): not has("tensorflow"),
        extras.describe_missing("mlflow"): not has("mlflow"),
        "TensorFlow before 2.16 has no Keras 3. Use Databricks Runtime 15.4 ML or later.": (
            has("tensorflow", below="2.16") or has("keras", below="3")
        ),
        "KERAS_BACKEND names another back end. Unset it, or set it to tensorflow.": (
            environment.get("KERAS_BACKEND", "") not in ("", "tensorflow")
        ),
        "TensorFlow before 2.18 cannot load NumPy 2. Install numpy<2.": (
            has("tensorflow", below="2.18") and has("numpy", "2")
        ),
        "TensorFlow before 2.18 needs an older protobuf. Install protobuf<5.": (
            has("tensorflow", below="2.18") and has("protobuf", "5")
        ),
        "This MLflow cannot use SQLite through SQLAlchemy 2.1. Install sqlalchemy<2.1.": (
            uses_sqlite and has("mlflow", below="3.1") and has("sqlalchemy", "2.1")
        ),
        "MLflow has no SQLite store here. Set MLFLOW_TRACKING_URI, or install dbx-lib[local].": (
            uses_sqlite and has("mlflow") and not (has("alembic") and has("sqlalchemy"))
        ),
        "This MLflow refuses a folder as its store. Set MLFLOW_TRACKING_URI=sqlite:///mlflow.db.": (
            is_file_store and has("mlflow", "3.18")
        ),
    }
    warnings = {
        "Under Keras 3, Horovod's DistributedOptimizer averages nothing. dbx_lib does not use it; "
        "in your own loops, use dbx_lib.distribute.": has("horovod") and has("keras", "3"),
        "Petastorm needs pyarrow<15 and numpy<2. dbx_lib reads its data sets without it.": (
            has("petastorm") and (has("pyarrow", "15") or has("numpy", "2"))
        ),
    }
    return [text for text in errors if errors[text]], [text for text in warnings if warnings[text]]


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]
