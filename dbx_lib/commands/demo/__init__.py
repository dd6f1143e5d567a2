"""A whole run that needs no download: a small PSPNet learns to segment handwritten digits."""

import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from dbx_lib import console
from dbx_lib.commands.demo import scenes
from dbx_lib.commands.demo.picture import draw_comparison
from dbx_lib.commands.load_model import load_model
from dbx_lib.commands.result import summarise
from dbx_lib.commands.run import run
from dbx_lib.commands.train import train
from dbx_lib.launch.options import LauncherName

_SHOWN = 8


def run_demo(
    output: str, launcher: LauncherName, *, train_scenes: int = 1600, epochs: int = 6
) -> str:
    """Train in the folder `output`, and return the text that says what to look at."""
    folder = Path(output).absolute()
    console.say(f"Composing scenes of handwritten digits in {folder / 'data'}")
    counts = {"train": train_scenes, "validation": max(_SHOWN, train_scenes // 8)}
    sources = scenes.write_scenes(folder / "data", counts)
    tracking_uri = f"sqlite:///{folder / 'mlflow.db'}"
    experiment = {
        "name": "digits-demo",
        "task": {"type": "segmentation", "num_classes": len(scenes.CLASS_NAMES)},
        "model": {"name": "pspnet", "backbone": "resnet18", "width": 0.125, "head_channels": 384},
        "image_size": scenes.SIZE,
        "train_data": sources["train"],
        "validation_data": sources["validation"],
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
    result = train(experiment, folder / "run", workers=2, launcher=launcher)
    if result.status == "paused":
        return summarise(result)

    images, truths = (
        np.stack([np.asarray(Image.open(file)) for file in sorted(place.iterdir())[:_SHOWN]])
        for place in (Path(sources["validation"][kind]) for kind in ("images", "masks"))
    )
    (predictions,) = run(_predict, launcher="local", run_dir=result.run_dir, images=images)
    picture = folder / "predictions.png"
    draw_comparison(picture, images, truths, predictions, scenes.CLASS_NAMES)
    # MLflow starts its server by name, so the environment's programs must be on the PATH.
    programs = Path(sys.executable).parent
    is_active = shutil.which("mlflow") == str(programs / "mlflow")
    prefix = "" if is_active else f"PATH={shlex.quote(str(programs))}:$PATH "
    return (
        f"{summarise(result)}\nPicture:    {picture}\n"
        f"MLflow:     {prefix}mlflow ui --backend-store-uri {shlex.quote(tracking_uri)}"
    )


def _predict(run_dir: str, images: np.ndarray) -> np.ndarray:
    return np.argmax(load_model(run_dir)(images.astype(np.float32)), axis=-1)
