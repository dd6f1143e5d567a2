"""Dark pictures with red and green rectangles, in every format for boxes, and COCO's own AP."""

import contextlib
import io
import json

import numpy as np

from tests import runs
from tests.pictures import write

NAMES, SIZE = ["green", "red"], (48, 64)
COLOURS = {"green": (30, 220, 30), "red": (220, 30, 30)}
MODEL = {"name": "detector", "backbone": "resnet18", "width": 1 / 8, "head_channels": 128}
MODEL |= {"pyramid_levels": 2, "head_depth": 0, "activation": "gelu"}


def scene(number, size=SIZE):
    """Pixels, and a name and four corners for each box. Every seventh picture has none."""
    random, boxes = np.random.default_rng(number), []
    pixels = random.integers(0, 40, (*size, 3)).astype(np.uint8)
    for top in range(0, size[0] - 23, 24):
        for left in range(0, size[1] - 31, 32):
            if number % 7 != 6 and (random.random() < 0.5 or not boxes):
                height, width = random.integers(10, (20, 26)).tolist()
                y, x = (
                    top + int(random.integers(24 - height)),
                    left + int(random.integers(32 - width)),
                )
                boxes.append((name := NAMES[random.integers(2)], x, y, x + width, y + height))
                pixels[y : y + height, x : x + width] = COLOURS[name]
    return pixels, boxes


def pictures(folder, numbers, size=SIZE):
    for number in numbers:
        write(folder / f"{number:03d}.png", scene(number, size)[0])


def coco_document(numbers, size=SIZE):
    """As Roboflow writes it: with a root category, and here with gaps in the ids."""
    ids = {"green": 3, "red": 7}
    boxes = [(number, *box) for number in numbers for box in scene(number, size)[1]]
    return {
        "info": {},
        "images": [
            {"id": n, "file_name": f"{n:03d}.png", "height": size[0], "width": size[1]}
            for n in numbers
        ],
        "categories": [{"id": 0, "name": "things", "supercategory": "none"}]
        + [{"id": own, "name": name, "supercategory": "things"} for name, own in ids.items()],
        "annotations": [
            {"id": place, "image_id": n, "category_id": ids[name], "iscrowd": 0, "segmentation": []}
            | {"bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y)}
            for place, (n, name, x, y, right, bottom) in enumerate(boxes, 1)
        ],
    }


def coco(root, numbers, size=SIZE):
    pictures(root, numbers, size)
    write(
        path := root / "_annotations.coco.json", json.dumps(coco_document(numbers, size)).encode()
    )
    return {"type": "coco", "path": str(path)}


def voc_text(boxes, size=SIZE, first=1, difficult=0):
    objects = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox>"
        f"<xmin>{x + first}</xmin><ymin>{y + first}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, x, y, right, bottom in boxes
    )
    stated = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation><filename>old.jpg</filename>{stated}{objects}</annotation>".encode()


def voc(root, numbers, first=1):
    pictures(root / "JPEGImages", numbers)
    for number in numbers:
        write(root / f"Annotations/{number:03d}.xml", voc_text(scene(number)[1], first=first))
    return {"type": "voc", "path": str(root)}


def yolo(root, numbers, split="train"):
    """The paths are another machine's, and a picture of nothing has no file."""
    pictures(root / "images" / split, numbers)
    for number in numbers:
        rows = [
            (
                NAMES.index(name),
                *np.divide(
                    [x + right, y + bottom, 2 * (right - x), 2 * (bottom - y)], [128, 96] * 2
                ),
            )
            for name, x, y, right, bottom in scene(number)[1]
        ]
        if rows:
            text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
            write(root / f"labels/{split}/{number:03d}.txt", text.encode())
    about = f"path: C:\\sets\\boxes\ntrain: images/train\nval: images/val\nnames: {NAMES}\n"
    write(root / "data.yaml", about.encode())
    return {"type": "yolo", "path": str(root / "data.yaml"), "split": split}


def experiment(root, **keys):
    return {
        "task": "detection",
        "model": MODEL,
        "image_size": list(SIZE),
        "train_data": coco(root / "train", range(80)),
        "validation_fraction": 0.2,
        "test_data": coco(root / "test", range(100, 124)),
        "augment": ["random_flip"],
        "optimizer": {"name": "adam", "learning_rate": 0.02, "schedule": "cosine"},
        "global_batch_size": 8,
        "epochs": 24,
        "evaluation": {"every_epochs": 12},
        "monitor": "val_ap",
        "reports": {"pictures": False},
        "mlflow": {"experiment": "tests", "tracking_uri": runs.empty_store(root)},
    } | keys


def coco_scores(document, results, most=100):
    """By pycocotools, under our names. Classes are numbered in the order of their ids."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        (truth := COCO()).dataset = document
        truth.createIndex()
        judge = COCOeval(truth, truth.loadRes(results), "bbox")
        judge.params.catIds = [c["id"] for c in document["categories"] if c["name"] != "things"]
        judge.params.maxDets = [most]
        judge.evaluate()
        judge.accumulate()
    precision = judge.eval["precision"][..., 0, -1]
    held = np.flatnonzero(precision[0, 0] >= 0)
    means = {"ap": slice(None), "ap50": 0, "ap75": 5}
    scores = {name: precision[levels][..., held].mean() for name, levels in means.items()}
    return scores | {f"ap_{n}": precision[..., n].mean() for n in held}


def smooth_detector(input_shape, num_classes):
    """Without relu or a maximum, at which rounding can flip a gradient."""
    import dbx_lib
    from tests import shallow

    with shallow.backbones():
        keys = MODEL | {"backbone": "convnext_atto", "width": 1 / 8}
        return dbx_lib.models.detector(input_shape, num_classes, **keys)
