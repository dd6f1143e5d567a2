"""Says what this machine or cluster can run, and proves that two ranks average a gradient."""

import contextlib
import importlib
import os
import platform
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import TypedDict

from dbx_lib import extras
from dbx_lib.compat import patching
from dbx_lib.errors import InputError, RunError
from dbx_lib.launch import shipping, spark
from dbx_lib.launch.devices import asks_for_cpu, check_own_gpu, find_gpus
from dbx_lib.launch.launchers import LAUNCHERS, claim_slots, open_launcher
from dbx_lib.launch.membership import current_worker
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.launch.supervisor import supervise
from dbx_lib.reports.page import NotebookResult

Versions = Mapping[str, str | None]

_PACKAGES = (
    *("dbx-lib", "tensorflow", "mlflow", "keras", "numpy", "protobuf", "pyarrow", "pyspark"),
    *("horovod", "petastorm", "sqlalchemy", "alembic", "optuna", "tensorflow-datasets"),
)
_OTHER_NAMES = {
    "tensorflow": ("tensorflow-cpu", "tensorflow-aarch64", "tf-nightly"),
    "mlflow": ("mlflow-skinny",),
}
# One step of SGD at 0.1 on (w - target)^2, from 0, with the targets 1 and 3. Alone: 0.2 and 0.6.
_AVERAGED = 0.4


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


class RankStep(TypedDict):
    """Where a rank took the trial step, and what came of it."""

    host: str
    gpu: str | None
    weight: float


@dataclass(frozen=True, kw_only=True)
class Diagnosis(NotebookResult):
    ok: bool
    errors: list[str]
    warnings: list[str]
    versions: dict[str, str | None]
    gpus: list[str]  # of this machine
    launchers: dict[str, str | None]  # what each lacks; None if it is usable
    launcher: str | None  # the one that was tried
    ranks: list[RankStep]

    def __str__(self) -> str:
        lines = ["Versions"]
        lines += [f"  {name:20}{version or '-'}" for name, version in self.versions.items()]
        lines += [f"GPUs of this machine: {', '.join(self.gpus) or 'none'}", "Launchers"]
        lines += [f"  {name:20}{lack or 'usable'}" for name, lack in self.launchers.items()]
        if self.ranks:
            lines.append(f"One step with {self.launcher}, which should give {_AVERAGED}")
        lines += [
            f"  rank {n}: {rank['weight']:.6g}, on {rank['gpu'] or 'the CPU'} of {rank['host']}"
            for n, rank in enumerate(self.ranks)
        ]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        lines += [f"Error: {error}" for error in self.errors]
        return "\n".join([*lines, "Ready to train." if self.ok else "Not ready to train."])


def diagnose_setup(options: LaunchOptions) -> Diagnosis:
    versions, gpus = find_versions(), find_gpus()
    errors, warnings = judge(versions, os.environ)
    expects_gpus = bool(gpus) and not asks_for_cpu()
    name, ranks = None, list[RankStep]()
    try:
        with open_launcher(options) as (name, opened), contextlib.ExitStack() as stack:
            if len(gpus) == 1 and (name == "local" or opened.context is None):
                check_own_gpu(thoroughly=True)  # since no rank will try it
                warnings.append("Two ranks cannot share this machine's one GPU, so they took none.")
                stack.enter_context(patching.environment(CUDA_VISIBLE_DEVICES=""))
                expects_gpus = False
            claim_slots(opened, wanted=2, least=2)
            ranks = supervise(opened, shipping.pack(_take_a_step), 2, options)
    except (InputError, RunError) as error:
        errors.append(str(error))
    if any(abs(rank["weight"] - _AVERAGED) > 1e-6 for rank in ranks):
        errors.append("The ranks did not average their gradients. Try another launcher.")
    if expects_gpus and not all(rank["gpu"] for rank in ranks):
        errors.append(
            "This machine has a GPU, but a rank saw none. Give the workers GPUs, or set "
            'CUDA_VISIBLE_DEVICES="" to train on CPUs.'
        )
    return Diagnosis(
        ok=not errors,
        errors=list(dict.fromkeys(errors)),
        warnings=warnings,
        versions=versions,
        gpus=gpus,
        launchers={title: _missing_requirement(title) for title in LAUNCHERS},
        launcher=name,
        ranks=ranks,
    )


def _missing_requirement(name: str) -> str | None:
    try:
        LAUNCHERS[name].require()
    except InputError as error:
        return str(error).split(". ")[0]
    return None if name == "local" or spark.has_java() else "Spark needs Java 17"


def _take_a_step() -> RankStep:
    import keras
    import numpy as np
    import tensorflow as tf

    from dbx_lib.training.distribute import distribute

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    target = np.full((1, 1), 1.0 + 2 * current_worker().rank)
    distribute(model).fit(np.ones((1, 1)), target, verbose=0)
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return {
        "host": socket.gethostname(),
        "gpu": next((gpu.get("device_name", "a GPU") for gpu in details), None),
        "weight": model.get_weights()[0].item(),
    }
