"""The optional packages, and the extra that brings each."""

import importlib.util
import os

from dbx_lib.errors import InputError

_EXTRAS = {
    "adlfs": ("adlfs", "azure"),
    "boto3": ("boto3", "s3"),
    "cleanlab": ("cleanlab", "audit"),
    "deltalake": ("deltalake", "delta"),
    "horovod": ("Horovod", "horovod"),
    "mlflow": ("MLflow", "local"),
    "onnxruntime": ("ONNX Runtime", "onnx"),
    "optuna": ("Optuna", "tune"),
    "pycocotools": ("pycocotools", "coco"),
    "pyspark": ("PySpark", "spark"),
    "sklearn": ("scikit-learn", "local"),
    "tensorflow": ("TensorFlow", "local"),
    "tf2onnx": ("tf2onnx", "onnx"),
    "tifffile": ("tifffile", "tiff"),
    "tensorflow_datasets": ("TensorFlow Datasets", "tfds"),
}


def is_installed(module: str) -> bool:
    """By import path, since a Databricks runtime's PySpark has no package metadata."""
    return importlib.util.find_spec(module) is not None


def describe_missing(module: str) -> str:
    title, extra = _EXTRAS[module]
    if extra == "local" and "DATABRICKS_RUNTIME_VERSION" in os.environ:  # it has its own MLflow
        return f"{title} is not installed. Use an ML runtime, or %pip install {title.lower()}."
    return f"{title} is not installed. Install dbx-lib[{extra}]."


def require(module: str, otherwise: str = "") -> None:
    if not is_installed(module):
        raise InputError(f"{describe_missing(module)} {otherwise}".rstrip())
