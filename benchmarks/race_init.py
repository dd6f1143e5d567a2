"""Races `init`, `train` and `evaluate`, untouched, against `short_script.py` on the same data.

    python benchmarks/race_init.py PETS CIFAR10 NEW_FOLDER --torch-python OTHER_VENV/bin/python

The classes are the first five of CIFAR-10, with 100 training and 100 test images of each.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

IMAGES_A_CLASS, CLASSES = 100, 5


def timed(*command: object, folder: Path) -> tuple[str, float]:
    began = time.perf_counter()
    done = subprocess.run(
        [*map(str, command)], cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    )
    return done.stdout, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("pets", "cifar10", "work"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--torch-python", required=True, help="has transformers and scikit-learn")
    parser.add_argument(
        "--kinds", nargs="+", choices=("classes", "masks"), default=["classes", "masks"]
    )
    arguments = parser.parse_args()
    work, ours = arguments.work, Path(sys.executable).with_name("dbx-lib")
    for split in ("train", "test"):
        for folder in sorted((arguments.cifar10 / split).iterdir())[:CLASSES]:
            (target := work / "photos" / split / folder.name).mkdir(parents=True)
            for file in sorted(folder.iterdir())[:IMAGES_A_CLASS]:
                shutil.copy(file, target)
    races = {
        "classes": (work / "photos", "val_accuracy"),
        "masks": (arguments.pets, "val_miou"),
    }
    for kind in arguments.kinds:
        data, metric = races[kind]
        script = Path(__file__).absolute().with_name("short_script.py")
        score, seconds = timed(arguments.torch_python, script, kind, data, folder=work)
        print(f"| {kind} | the script | {float(score):.3f} | {seconds:.0f} s |", flush=True)
        steps = [
            ["init", data, "--output", f"{kind}.yaml"],
            ["train", f"{kind}.yaml", "--run-dir", kind],
            ["evaluate", kind, "--split", "test", "--json"],
        ]
        outputs, times = zip(*(timed(ours, *step, folder=work) for step in steps), strict=True)
        score, parts = (
            json.loads(outputs[-1])["metrics"][metric],
            " + ".join(f"{t:.0f}" for t in times),
        )
        print(f"| {kind} | dbx_lib | {score:.3f} | {sum(times):.0f} s ({parts}) |", flush=True)


if __name__ == "__main__":
    main()
