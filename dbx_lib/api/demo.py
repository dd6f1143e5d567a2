"""A whole run that needs no download: a small PSPNet learns to segment handwritten digits."""

import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from dbx_lib import extras, storage
from dbx_lib.api.load_model import load_model
from dbx_lib.api.run import run
from dbx_lib.api.sample_data import sample_data
from dbx_lib.api.train import train
from dbx_lib.errors import InputError
from dbx_lib.inference.records import Sample
from dbx_lib.launch import spark
from dbx_lib.launch.options import LauncherName
from dbx_lib.reports.outputs import OutputFolder
from dbx_lib.reports.pictures import draw_samples
from dbx_lib.tasks.segmentation import Segmentation
from dbx_lib.tools.digits import MASK_CLASSES

_PICTURE = "predictions.png"
_SHOWN = 9


def run_demo(
    output: str, launcher: LauncherName | None, *, train_scenes: int = 1600, epochs: int = 6
) -> str:
    """Train in the folder `output`, and return the text that says what to look at."""
    extras.require("tensorflow")
    if not storage.is_own_disk(output := storage.absolute(output)):
        raise InputError(f"The demo keeps an SQLite file, which {output} cannot. Use a local disk.")
    folder = Path(storage.local_path(output) or output)
    data = sample_data(folder / "data", examples=train_scenes)
    tracking_uri = f"sqlite:///{folder / 'mlflow.db'}"
    experiment = dict(data) | {
        "name": "digits-demo",
        "model": {"name": "pspnet", "backbone": "resnet18", "width": 0.125, "head_channels": 384},
        "optimizer": {
            "name": "adamw",
            "learning_rate": 0.01,
            "schedule": {"name": "cosine", "warmup_epochs": 0.5},
        },
        "global_batch_size": 16,
        "epochs": epochs,
        "monitor": "val_miou",
        "mlflow": {"tracking_uri": tracking_uri},
    }
    result = train(experiment, folder / "run", workers=2, launcher=launcher or _best_launcher())
    if result.status == "paused":
        return str(result)

    images, truths = (
        np.stack([np.asarray(Image.open(file)) for file in sorted(place.iterdir())[:_SHOWN]])
        for place in (Path(data["validation_data"][kind]) for kind in ("images", "masks"))
    )
    (predictions,) = run(_predict, launcher="local", run_dir=result.run_dir, images=images)
    samples = [Sample("", 0, *parts) for parts in zip(images, truths, predictions, strict=True)]
    task = Segmentation(class_names=MASK_CLASSES)
    drawn = draw_samples(samples, task, MASK_CLASSES, "Scenes that training has not seen")
    place = OutputFolder(str(folder), [_PICTURE], kind="demo").write_or_beside({_PICTURE: drawn})
    picture = Path(place, _PICTURE)
    # MLflow starts its server by name, so the environment's programs must be on the PATH.
    programs = Path(sys.executable).parent
    is_active = shutil.which("mlflow") == str(programs / "mlflow")
    prefix = "" if is_active else f"PATH={shlex.quote(str(programs))}:$PATH "
    return (
        f"{result}\nPicture:    {picture}\n"
        f"MLflow:     {prefix}mlflow ui --backend-store-uri {shlex.quote(tracking_uri)}"
    )


def _best_launcher() -> LauncherName:
    if not (extras.is_installed("pyspark") and spark.has_java()):
        return "local"
    return "horovod-spark" if extras.is_installed("horovod") else "spark-barrier"


def _predict(run_dir: str, images: np.ndarray) -> np.ndarray:
    return np.argmax(load_model(run_dir)(images.astype(np.float32)), axis=-1)
