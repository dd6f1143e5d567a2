"""Races `init`, `train` and `evaluate`, untouched, against `short_script.py` on the same data.

    python benchmarks/race_init.py FOLDER --cracks CRACKS --cells CELLS --torch-python PYTHON

It races on the sets that it is given, and prints one table. FOLDER keeps each finished run, so
the same command goes on where it stopped, and more sets or seeds can be added later.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

Metrics = dict[str, float]


def dice(metrics: Metrics) -> float:
    return 2 * metrics["val_iou_1"] / (1 + metrics["val_iou_1"])


class Race(NamedTuple):
    title: str
    layout: str
    script: str | None  # the recipe of `short_script.py` that does best on this kind of data
    scores: Mapping[str, Callable[[Metrics], float]]  # the script gives the first


_FOLDERS = "train/ and test/, each with a folder for each class"
_PAIRS = "train/ and test/, each with images/ and masks/"
_ACCURACY, _DICE = {"Accuracy": itemgetter("val_accuracy")}, {"Dice": dice}
_AP = {"AP50": itemgetter("val_ap50"), "AP": itemgetter("val_ap")}
RACES = {
    "cracks": Race("Road cracks", _PAIRS, "crops", _DICE),
    "tiles": Race("Magnetic tiles", _PAIRS, "crops", _DICE),
    "pets": Race("Pets", "the official layout", "masks", {"mIoU": itemgetter("val_miou")}),
    "cells": Race("Solar cells", _FOLDERS, "tuned", _ACCURACY),
    "cifar10": Race("CIFAR-10", _FOLDERS, "classes", _ACCURACY),
    "fashion": Race("Fashion-MNIST", _FOLDERS, "tuned", _ACCURACY),
    "blood": Race("Blood cells", "Pascal VOC's layout, with its lists", None, _AP),
    "steel": Race("Steel defects", "YOLO's layout, with a test split", None, _AP),
}


def timed(*command: object, folder: Path) -> tuple[str, float]:
    began = time.perf_counter()
    done = subprocess.run(
        [*map(str, command)], cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    )
    return done.stdout, time.perf_counter() - began


def run_ours(race: Race, data: Path, seed: int, folder: Path) -> Metrics:
    command, experiment = Path(sys.executable).with_name("dbx-lib"), folder / "experiment.yaml"
    if not experiment.exists():  # all seeds follow one plan
        timed(command, "init", data, "--output", experiment, folder=folder)
    run = folder / f"run-{seed}-{time.time():.0f}"  # a resumed run's time would be too short
    training = ["train", experiment, "--run-dir", run, "--set", f"seed={seed}"]
    _, seconds = timed(command, *training, folder=folder)
    report, _ = timed(command, "evaluate", run, "--split", "test", "--json", folder=folder)
    expected = re.findall(r"Training takes about (\d+) minute", experiment.read_text())[0]
    scores = {name: score(json.loads(report)["metrics"]) for name, score in race.scores.items()}
    return scores | {"minutes": seconds / 60, "expected": float(expected)}


def run_script(race: Race, data: Path, seed: int, folder: Path, python: str) -> Metrics:
    script = Path(__file__).absolute().with_name("short_script.py")
    score, seconds = timed(python, script, race.script, data, seed, folder=folder)
    return {next(iter(race.scores)): float(score), "minutes": seconds / 60}


def summary(runs: list[Metrics], name: str) -> str:
    """The time is the first seed's, so that the others may share the machine."""
    if not runs:
        return "not run"
    scores = [run[name] for run in runs]
    each = f" ({', '.join(f'{score:.3f}' for score in scores)})" * (len(runs) > 1)
    return f"{statistics.mean(scores):.3f}{each} in {runs[0]['minutes']:.1f} min"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    for name, race in RACES.items():
        parser.add_argument(f"--{name}", type=lambda path: Path(path).absolute(), help=race.layout)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--torch-python", help="has transformers, timm and scikit-learn")
    arguments = parser.parse_args()
    rows = ["| Data | Score | `init` | It expected | The script |", "|---|---|---|---|---|"]
    for name, race in RACES.items():
        (folder := arguments.folder / name).mkdir(parents=True, exist_ok=True)
        for seed in arguments.seeds if (data := getattr(arguments, name)) else ():
            if not (file := folder / f"ours-{seed}.json").exists():
                file.write_text(json.dumps(run_ours(race, data, seed, folder)))
            is_raced = arguments.torch_python and race.script
            if is_raced and not (file := folder / f"script-{seed}.json").exists():
                found = run_script(race, data, seed, folder, arguments.torch_python)
                file.write_text(json.dumps(found))
        ours, script = (
            [json.loads(file.read_text()) for file in sorted(folder.glob(f"{who}-*.json"))]
            for who in ("ours", "script")
        )
        for score in race.scores if ours else ():
            cells = race.title, score, summary(ours, score), f"{ours[0]['expected']:.0f} min"
            rows.append(f"| {' | '.join(cells)} | {summary(script, score)} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
