"""Where the time of a first epoch goes, for each photo, on one thread.

python -m benchmarks.speed.input_profile PETS
"""

import functools
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any

import cv2
import pyarrow.parquet as pq
import simplejpeg
import tensorflow as tf

from benchmarks.speed.inputs import SIDE
from benchmarks.speed.photos import lay_out
from dbx_lib.data.augment import ColorJitter, RandAugment
from dbx_lib.data.decode.example import Example
from dbx_lib.data.decode.image_files import decode_reduced_jpeg


def _augment(step: ColorJitter | RandAugment, random: Random, example: Example) -> None:
    step.apply(example, (SIDE, SIDE), random).pixels()


def main(pets: Path, folder: Path) -> None:
    cv2.setNumThreads(0)
    files, table = lay_out(pets, folder)
    contents = [file.read_bytes() for file in sorted(files.glob("*/*"))]

    def show(title: str, action: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        times = []
        for _ in range(3):
            began = time.perf_counter()
            results = list(map(action, items))
            times.append(time.perf_counter() - began)
        print(f"{1e6 * min(times) / len(contents):6.0f} us  {title}")
        return results

    show("reading the Parquet file", lambda path: pq.read_table(path, use_threads=False), [table])
    least = {"min_height": 1, "min_width": 1, "strict": False}
    show("decoding at 1/8: entropy", lambda jpeg: simplejpeg.decode_jpeg(jpeg, **least), contents)
    ours = show("our decoding", lambda jpeg: decode_reduced_jpeg(jpeg, "", (SIDE, SIDE)), contents)
    sized = show("our resizing", lambda found: found and cv2.resize(found[0], (SIDE, SIDE)), ours)
    examples = [Example(image=p, label=0, size=(SIDE, SIDE)) for p in sized if p is not None]
    steps: dict[str, ColorJitter | RandAugment] = {
        "color_jitter": ColorJitter(),
        "rand_augment": RandAugment(),
    }
    for title, step in steps.items():
        show(title, functools.partial(_augment, step, Random(0)), examples)
    fast = {"channels": 3, "dct_method": "INTEGER_FAST"}
    theirs = show("TensorFlow's decoding", lambda jpeg: tf.io.decode_jpeg(jpeg, **fast), contents)
    show(
        "TensorFlow's resizing", lambda pixels: tf.image.resize(pixels, (SIDE, SIDE)).shape, theirs
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))
