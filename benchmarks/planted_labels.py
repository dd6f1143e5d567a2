"""Gives a share of the pictures a wrong class, and prints how well `audit` finds them.

    python benchmarks/planted_labels.py FOLDER --output runs/planted --seeds 0 1 2

FOLDER has a folder for each class, or files that are named like `beagle_12.jpg`. With
`--examples`, each seed also draws other pictures. The memory is the peak of this process, which is
the driver, and of the largest rank.
"""

import argparse
import csv
import resource
import time
from pathlib import Path

import numpy as np

import dbx_lib


def write_sheet(arguments: argparse.Namespace, seed: int, sheet: Path) -> dict[str, str]:
    """Returns the true class of each picture that got a wrong one."""
    folder, random = arguments.folder, np.random.default_rng(seed)
    files = np.array(sorted(str(file.relative_to(folder)) for file in folder.rglob("*.jpg")))
    if arguments.examples:
        files = np.sort(random.choice(files, arguments.examples, replace=False))
    classes = [file.split("/")[0] if "/" in file else file.rpartition("_")[0] for file in files]
    names, labels = np.unique(classes, return_inverse=True)
    wrong = random.choice(len(files), round(arguments.share * len(files)), replace=False)
    labels[wrong] = (labels[wrong] + random.integers(1, len(names), len(wrong))) % len(names)
    with sheet.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label"), *zip(files, names[labels], strict=True)])
    return {files[place]: classes[place] for place in wrong}


def measure(arguments: argparse.Namespace, seed: int) -> str:
    (folder := arguments.output / f"seed-{seed}").mkdir(parents=True)
    planted = write_sheet(arguments, seed, sheet := folder / "planted.csv")
    experiment = {
        "task": "classification",
        "train_data": {"type": "csv", "path": sheet, "root": arguments.folder},
        # An audit uses none of these.
        "model": "resnet18",
        "image_size": 224,
        "optimizer": {"name": "adam", "learning_rate": 0.001},
        "global_batch_size": 2,
        "epochs": 1,
    }
    began = time.perf_counter()
    dbx_lib.audit(experiment, folder / "audit", backbone=arguments.backbone)
    seconds = time.perf_counter() - began
    with (folder / "audit/labels.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    found = [row for row in rows[: len(planted)] if row["file"] in planted]
    mended = sum(row["suggested"] == planted[row["file"]] for row in found)
    flagged = [row["file"] in planted for row in rows if row["probably_wrong"] == "1"]
    who = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    driver, rank = (resource.getrusage(one).ru_maxrss / 2**20 for one in who)
    return (
        f"Seed {seed}: {len(found)} of the first {len(planted)} rows were planted, and {mended} of "
        f"those suggest the true class. {sum(flagged)} of the {len(flagged)} that are probably "
        f"wrong were planted. {seconds:.0f} s, driver {driver:.2f} GiB, rank {rank:.2f} GiB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--share", type=float, default=0.1)
    parser.add_argument("--examples", type=int)
    parser.add_argument("--backbone", default="dinov2_small")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        print(measure(arguments, seed), flush=True)


if __name__ == "__main__":
    main()
