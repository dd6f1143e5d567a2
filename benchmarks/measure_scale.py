"""Measures start-up time and memory on 60,000 and 600,000 examples, in four formats.

    python benchmarks/measure_scale.py WORK_FOLDER

Each figure comes from a fresh process. The driver opens the source and holds out a tenth, as
`train` does: first in a new run folder, and then as a resume. Rank 0 of 4 then reads its share of
a whole epoch.
"""

import argparse
import io
import json
import os
import pickle
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dbx_lib import storage
from dbx_lib.storage import reading

SIZES = (60_000, 600_000)
SHARD_EXAMPLES = 2_000
CLASSES = 10
FORMATS = ("image_folder", "tfrecord", "parquet", "arrays")
WORKERS, GLOBAL_BATCH_SIZE = 4, 32
OPTIMIZER = {"name": "sgd", "learning_rate": 0.1}


def write_data(folder: Path, count: int) -> None:
    """32-pixel JPEGs of noise, about as large as CIFAR-10's, class by class. No two are copies."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from dbx_lib.data.formats import npz, tfrecord

    pixels = np.random.RandomState(0).randint(256, size=(SHARD_EXAMPLES, 32, 32, 3), dtype=np.uint8)
    jpegs = []
    for picture in pixels:
        Image.fromarray(picture).save(buffer := io.BytesIO(), "JPEG")
        jpegs.append(buffer.getvalue())
    labels = np.arange(count) * CLASSES // count
    for name in ("tfrecord", "parquet", *(f"image_folder/{label}" for label in range(CLASSES))):
        (folder / name).mkdir(parents=True)
    for start in range(0, count, SHARD_EXAMPLES):
        marked = (jpeg + start.to_bytes(4) for jpeg in jpegs)  # after the picture's end
        pairs = zip(marked, labels[start:].tolist(), strict=False)
        rows: list[dict[str, Any]] = [{"image": image, "label": label} for image, label in pairs]
        frames = (tfrecord.frame(tfrecord.serialise(row)) for row in rows)
        (folder / f"tfrecord/{start:07}").write_bytes(b"".join(frames))
        pq.write_table(pa.Table.from_pylist(rows), folder / f"parquet/{start:07}")
        for number, row in enumerate(rows, start):
            (folder / f"image_folder/{row['label']}/{number:07}.jpg").write_bytes(row["image"])
    with (folder / "arrays").open("wb") as file:
        images = np.tile(pixels, (count // SHARD_EXAMPLES, 1, 1, 1))
        images[:, 0, :4, 0] = np.arange(count, dtype="<u4")[:, None].view(np.uint8)
        npz.write(file, {"images": images, "labels": labels})


def peak_megabytes() -> float:
    """Not `getrusage`, whose peak a child inherits."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def as_driver(data: str, work: str) -> dict[str, float]:
    from dbx_lib.data.scratch.workspace import Workspace
    from dbx_lib.data.sides import Sides
    from dbx_lib.driver.training_data import open_data
    from dbx_lib.experiment.definition import load_experiment
    from dbx_lib.runs.records import RunDescription

    keys: dict[str, Any] = {
        "task": "classification",
        "model": "resnet18",
        "image_size": 32,
        "optimizer": OPTIMIZER,
    }
    keys |= {"global_batch_size": GLOBAL_BATCH_SIZE, "epochs": 1, "validation_fraction": 0.1}
    source = {"type": os.path.basename(data), "path": data}
    experiment, record = load_experiment(keys | {"train_data": source}), Path(work, "record")
    stored = pickle.loads(record.read_bytes()) if record.exists() else None
    began = time.perf_counter()
    sides = stored and Sides.read(work, stored.split)
    found = open_data(experiment, Workspace(work, keeps_indexes=True), stored, sides)
    found.sides.write(work)
    storage.write_bytes(f"{work}/split", pickle.dumps(found.train))
    seconds, train = time.perf_counter() - began, found.train
    stored = RunDescription(
        experiment={},
        data=found.fingerprints,
        split=found.sides.file_name,
        stored_names=train.source.class_names,
        scaling=train.decoder.scaling,
    )
    record.write_bytes(pickle.dumps(stored))
    return {"seconds": seconds}


def as_rank(data: str, work: str) -> dict[str, float]:
    from dbx_lib.data.loading.loader import Loader

    began = time.perf_counter()
    split = pickle.loads(storage.read_bytes(f"{work}/split"))
    fetched, with_retries = [0], reading.with_retries

    def counting(path: str, action: Any) -> Any:
        content = with_retries(path, action)
        with lock:
            fetched[0] += len(content)
        return content

    lock, reading.with_retries = threading.Lock(), counting
    loader = Loader(
        split=split, image_size=(32, 32), global_batch_size=GLOBAL_BATCH_SIZE, world_size=WORKERS
    )
    seconds = [time.perf_counter() - began for _ in loader.training_batches(0)]
    files = storage.walk_files(data) if os.path.isdir(data) else [storage.stat(data)]
    return {"seconds": seconds[0], "share": fetched[0] / sum(file.size for file in files)}


def measure(role: str, data: Path, work: Path) -> dict[str, float]:
    command = [sys.executable, __file__, str(work), "--role", role, "--data", str(data)]
    cache = {"DBX_LIB_CACHE_DIR": str(work / "cache")}
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | cache)
    return dict(json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="needs 6 GB; the data in it is used again")
    parser.add_argument("--repeats", type=int, default=3, help="of the driver's start")
    parser.add_argument("--role", choices=("driver", "rank"), help=argparse.SUPPRESS)
    parser.add_argument("--data", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.role:
        role = as_driver if arguments.role == "driver" else as_rank
        figures = role(arguments.data, str(arguments.work))
        print(json.dumps(figures | {"megabytes": peak_megabytes()}))
        return
    for count in SIZES:
        if not (arguments.work / f"{count}/arrays").exists():
            write_data(arguments.work / str(count), count)
    print(
        "| Source | Examples | Driver: first start | later start | peak memory "
        "| Rank: first batch | peak memory | share of the bytes |\n" + "|---" * 8 + "|"
    )
    work = arguments.work.absolute() / "run"
    for name, count in ((name, count) for name in FORMATS for count in SIZES):
        data, firsts, laters = arguments.work.absolute() / str(count) / name, [], []
        for _ in range(arguments.repeats):
            storage.remove(str(work))
            firsts.append(measure("driver", data, work))
            laters.append(measure("driver", data, work))
        first, later = (statistics.median(f["seconds"] for f in fs) for fs in (firsts, laters))
        rank = measure("rank", data, work)
        print(
            f"| `{name}` | {count:,} | {first:.1f} s | {later:.1f} s "
            f"| {max(f['megabytes'] for f in firsts):.0f} MB | {rank['seconds']:.2f} s "
            f"| {rank['megabytes']:.0f} MB | {rank['share']:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
