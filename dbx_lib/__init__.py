"""Distributed TensorFlow image training on Databricks and Spark.

The names below, with those that `dbx_lib.models` and `dbx_lib.data` list, are the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dbx_lib.errors import InputError, RunError, WorkerError

if TYPE_CHECKING:
    from dbx_lib.api.audit import audit
    from dbx_lib.api.benchmark_input import benchmark_input
    from dbx_lib.api.benchmark_predict import benchmark_predict
    from dbx_lib.api.benchmark_train import benchmark_train
    from dbx_lib.api.check import check
    from dbx_lib.api.compare import compare
    from dbx_lib.api.doctor import doctor
    from dbx_lib.api.embed import embed
    from dbx_lib.api.evaluate import evaluate
    from dbx_lib.api.export import export
    from dbx_lib.api.init import init
    from dbx_lib.api.load_model import load_model
    from dbx_lib.api.pack import pack
    from dbx_lib.api.predict import predict
    from dbx_lib.api.register import register
    from dbx_lib.api.run import run
    from dbx_lib.api.sample_data import sample_data
    from dbx_lib.api.train import train
    from dbx_lib.api.tune import tune
    from dbx_lib.experiment.definition import Experiment
    from dbx_lib.launch.membership import current_worker
    from dbx_lib.reports.result import Result
    from dbx_lib.training.distribute import distribute

__all__ = [
    "Experiment",
    "InputError",
    "Result",
    "RunError",
    "WorkerError",
    "audit",
    "benchmark_input",
    "benchmark_predict",
    "benchmark_train",
    "check",
    "compare",
    "current_worker",
    "data",
    "distribute",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "init",
    "load_model",
    "models",
    "pack",
    "predict",
    "register",
    "run",
    "sample_data",
    "train",
    "tune",
]
_MODULES = {  # of what is no command
    "Experiment": "experiment.definition",
    "Result": "reports.result",
    "current_worker": "launch.membership",
    "distribute": "training.distribute",
}


def __getattr__(name: str) -> Any:
    # On first use, so that importing the package loads neither TensorFlow nor Spark.
    if name in ("data", "models"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _MODULES.get(name, f"api.{name}")
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return __all__
