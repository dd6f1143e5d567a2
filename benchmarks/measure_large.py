"""Measures how the cost of drawn objects and of a tiled scene grows when they grow tenfold.

python -m benchmarks.measure_large WORK_FOLDER
"""

import argparse
import itertools
import json
import statistics
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from dbx_lib.config.schema import convert
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources import AnySource
from dbx_lib.data.sources.tiles import Tiling
from dbx_lib.driver.preparation import PictureKeys, open_settings
from dbx_lib.tasks import Segmentation

OBJECTS, PICTURE_SIDE, OBJECT_SIDE = (100, 1000), 4000, 12
SCENE_SIDES, TILE_SIDE = (10_240, 32_512, 102_400), 256
READS = 21


def write_coco(folder: Path, count: int) -> dict[str, Any]:
    Image.new("L", (PICTURE_SIDE, PICTURE_SIDE)).save(folder / "a.png")
    corners = np.random.RandomState(0).randint(PICTURE_SIDE - OBJECT_SIDE, size=(count, 1, 2))
    squares = corners + OBJECT_SIDE * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": PICTURE_SIDE, "width": PICTURE_SIDE}],
        "categories": [{"id": 1, "name": "square"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "segmentation": [square.ravel().tolist()]}
            for square in squares
        ],
    }
    (folder / "all.json").write_text(json.dumps(document))
    return {"type": "coco", "path": str(folder / "all.json")}


def write_scene(folder: Path, side: int) -> dict[str, Any]:
    """One compressed tile over and over, so that the files stay small."""
    stripes = np.indices((TILE_SIDE, TILE_SIDE), np.uint8)[0] // 128
    for name, tile in (("images", stripes * 200), ("masks", stripes)):
        (folder / name).mkdir()
        tiles: Any = itertools.repeat(zlib.compress(tile.tobytes()), (side // TILE_SIDE) ** 2)
        options: Any = {"dtype": "u1", "tile": tile.shape, "compression": "zlib"}
        tifffile.imwrite(folder / name / "a.tif", tiles, shape=(side, side), **options)
    return {"type": "mask_folder", "images": f"{folder}/images", "masks": f"{folder}/masks"}


def measure(title: str, source: dict[str, Any], folder: Path, tiles: Tiling | None) -> None:
    settings, task = convert(source, AnySource, "data"), Segmentation(num_classes=2)
    pictures = PictureKeys(image_size=(TILE_SIDE, TILE_SIDE), tiles=tiles)
    start, workspace = time.perf_counter(), Workspace(str(folder / "work"))
    split = open_settings(settings, "data", task, workspace, training=True, pictures=pictures)
    opening, reads = time.perf_counter() - start, []
    for position in np.random.RandomState(0).randint(len(split), size=READS).tolist():
        start = time.perf_counter()
        split.source.read([position])
        reads.append(time.perf_counter() - start)
    print(f"| {title} | {opening:.2f} s | {1000 * statistics.median(reads):.1f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder.absolute()
    for count in OBJECTS:
        (folder := root / f"objects-{count}").mkdir(parents=True)
        measure(f"{count:,} objects", write_coco(folder, count), folder, None)
    for side in SCENE_SIDES:
        (folder := root / f"scene-{side}").mkdir()
        measure(f"A scene of {side:,} pixels a side", write_scene(folder, side), folder, Tiling())


if __name__ == "__main__":
    main()
