"""Trains a head on each pretrained backbone, and prints what int8 saves in size and costs in score.

    python benchmarks/int8_cost.py PETS FOLDER resnet18 unet/resnet18

PETS holds the Oxford-IIIT Pet photos. Those of trainval.txt train, and those of test.txt score.
"""

import argparse
from pathlib import Path
from typing import Any

import dbx_lib


def source(pets: Path, folder: Path, name: str, *, masks: bool) -> dict[str, Any]:
    listing = pets / "annotations" / f"{name}.txt"
    if masks:
        places = {"images": pets / "images", "masks": pets / "annotations/trimaps", "list": listing}
        return {"type": "mask_folder", "label_offset": -1} | {k: str(v) for k, v in places.items()}
    stems = (line.split()[0] for line in listing.read_text().splitlines())
    rows = "".join(f"{stem}.jpg,{stem.rpartition('_')[0]}\n" for stem in stems)
    (sheet := folder / f"{name}.csv").write_text(f"image,label\n{rows}")
    return {"type": "csv", "path": str(sheet), "root": str(pets / "images")}


def measure(pets: Path, folder: Path, model: str) -> str:
    name, _, backbone = model.partition("/")
    head = {"backbone": backbone, "head_channels": 64} if backbone else {}
    experiment: dict[str, Any] = {
        "task": {"type": "segmentation", "num_classes": 3} if head else "classification",
        "model": {"name": name, "weights": "pretrained", "freeze_backbone": True, **head},
        "image_size": 128 if head else 224,
        "train_data": source(pets, folder, "trainval", masks=bool(head)),
        "validation_data": source(pets, folder, "test", masks=bool(head)),
        "augment": [],
        "optimizer": {"name": "adamw", "learning_rate": 0.004, "schedule": {"name": "cosine"}},
        "global_batch_size": 16,
        "epochs": 4,
        "monitor": "val_miou" if head else "val_accuracy",
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
    }
    run = dbx_lib.train(experiment, folder / model / "run", launcher="local")
    # The best checkpoint would have been chosen by the photos that score it.
    options: dict[str, Any] = {"checkpoint": "last", "format": "tflite", "int8": True}
    export = dbx_lib.export(run, folder / model / "export", **options)
    cost = export.int8_cost
    assert export.tflite and export.tflite_int8 and cost
    sizes = (
        f"{Path(file).stat().st_size / 1e6:.1f}" for file in (export.tflite, export.tflite_int8)
    )
    scores = (f"{metrics[cost.monitor]:.3f}" for metrics in (cost.float32, cost.int8))
    return f"| `{model}` | {' | '.join(sizes)} | `{cost.monitor}` | {' | '.join(scores)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pets", type=Path)
    parser.add_argument("folder", type=Path, help="for the runs and the exports")
    parser.add_argument("models", nargs="+", help="BACKBONE for a classifier, or HEAD/BACKBONE")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for model in arguments.models:
        print(measure(arguments.pets.resolve(), arguments.folder.resolve(), model), flush=True)


if __name__ == "__main__":
    main()
