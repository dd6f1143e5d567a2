"""Recognises files that hold many examples: Parquet, TFRecords and arrays."""

import contextlib
import itertools
import re

from dbx_lib import storage
from dbx_lib.data.formats import delta_log, npz
from dbx_lib.data.formats.names import find_split, is_clutter
from dbx_lib.data.prepare.unlabelled import container_type
from dbx_lib.data.sources import delta_place
from dbx_lib.errors import InputError
from dbx_lib.tools.init.findings import Sources
from dbx_lib.tools.init.folders import SPLITS, data_names

# The usual names of a picture and its label, after the source's own defaults.
_FIELDS = (
    *(("image", "mask"), ("image", "segmentation_mask"), ("img", "label"), ("image_raw", "label")),
    *(("image", "labels"), ("image", "tags")),
    ("image/encoded", "image/class/label"),
    ("image/encoded", "image/segmentation/class/encoded"),
)


def with_usual_fields(found: Sources) -> list[Sources]:
    if (kind := found["train_data"]["type"]) not in ("tfrecord", "parquet"):
        return [found]
    keys = ("image_key", "label_key") if kind == "tfrecord" else ("image_column", "label_column")
    namings = [{}, *(dict(zip(keys, names, strict=True)) for names in _FIELDS)]
    return [{key: source | naming for key, source in found.items()} for naming in namings]


def find_delta(path: str) -> Sources:
    if (place := delta_place.find_by_path(path)) is None:
        return {}
    splits = {}
    with contextlib.suppress(delta_log.NotInPlaceError):  # opening it will say why
        splits = delta_place.find_splits(place.select(delta_log.read_newest(place.folder)))
    places = {f"{split}_data": storage.join(path, name) for split, name in splits.items()}
    places = places if "train_data" in places else {"train_data": path}
    return {key: {"type": "parquet", "path": places[key]} for key in SPLITS if key in places}


def find_containers(path: str) -> Sources:
    if (kind := container_type(path)) is None:
        names = [name for name in storage.list_names(path) if not is_clutter(name)]
        is_archive = len(names) == 1 and names[0].lower().endswith(".npz")
        return read_container(storage.join(path, names[0])) if is_archive else {}
    while len(inner := data_names(path)) == 1 and storage.is_folder(storage.join(path, inner[0])):
        if "=" in inner[0]:  # a partition's name is a column
            break
        path = storage.join(path, inner[0])  # such as the hub's `data/`
    found_splits = filter(None, map(find_split, inner))
    patterns = {f"{split}_data": storage.join(path, f"{start}*") for split, start in found_splits}
    starts = {re.split(r"[-_.\d]", name)[0] for name in storage.list_names(path)}
    for key, start in itertools.product(SPLITS, sorted(starts)):
        if start.lower() in SPLITS[key]:
            patterns[key] = storage.join(path, f"{start}*")
    patterns = {key: patterns[key] for key in SPLITS if key in patterns}
    places = patterns if "train_data" in patterns else {"train_data": path}
    return {key: {"type": kind, "path": place} for key, place in places.items()}


def read_container(path: str) -> Sources:
    if not (start := storage.read_range(path, 0, 4)).startswith(b"PK"):
        return {"train_data": {"type": "parquet" if start == b"PAR1" else "tfrecord", "path": path}}
    try:
        keys = npz.Archive(path).keys
    except ValueError:
        keys = []
    if not keys:
        raise InputError(
            f"{path} is an archive, but not of arrays. Unpack it, and give the folder."
        )
    source = {"type": "arrays", "path": path}
    found = {
        key: source | {"image_key": images, "label_key": labels}
        for key, names in SPLITS.items()
        for n in names
        for images, labels in ((f"x_{n}", f"y_{n}"), (f"{n}_images", f"{n}_labels"))
        if images in keys and labels in keys
    }
    return found if "train_data" in found else {"train_data": source}
