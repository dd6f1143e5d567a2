"""What only knowing a data set or a tool can tell. Each is a row, recognised by its files."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from dbx_lib import storage
from dbx_lib.tools.init.readings import Evidence, Reading
from dbx_lib.tools.init.tree import Folder

_FOLDERS_SEEN, _FILES_SEEN, _MOST_READ = 2000, 5, 12


class Known(NamedTuple):
    name: str = ""
    marks: str = ""  # a regular expression that finds it among the paths, one on each line
    refusal: str = ""
    masks: str = ""  # the folder that has the labels, where another seems to
    classes: dict[int, str] | None = None  # those that are scored, of `ids`
    ids: int = 0
    unlabelled: str = ""  # a split whose masks are placeholders
    numbered_split: tuple[str, ...] = ()  # files that give each number a picture, and a 1 to train


_CITYSCAPES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
KNOWN = (
    Known(
        "Cityscapes", r"_gt(Fine|Coarse)_labelIds", classes=_CITYSCAPES, ids=34, unlabelled="test"
    ),
    Known("DRIVE", r"/1st_manual/", masks="1stmanual"),
    Known("CUB", r"/train_test_split\.txt$", numbered_split=("images.txt", "train_test_split.txt")),
    Known(
        "MVTec AD, for anomaly detection",
        r"\A(?![\s\S]*/train/(?!good/).*/)(?=[\s\S]*/ground_truth/)[\s\S]*/train/good/",
        refusal="It trains on good pictures only, and dbx_lib needs examples of the defects too. "
        "Put some of each kind in class folders, or pair them with their masks.",
    ),
    Known(
        "nnU-Net, with volumes or a file for each channel",
        r"/imagesTr/.*\.nii|/imagesTr/(.*)_0001\.[\s\S]*/labelsTr/\1\.",
        refusal="Save each slice as one picture, with its channels as the bands of a TIFF.",
    ),
)
_BOX_TITLES = re.compile(rb"(?i)\A[^\n]*\b(x_?min|bbox)")


def recognise(root: Folder) -> Known:
    paths = "\n".join(
        folder.file(name).removeprefix(root.path)
        for folder in itertools.islice(root.walk(), _FOLDERS_SEEN)
        for name in itertools.islice(folder.files, None if folder.folders else _FILES_SEEN)
    )
    return next((row for row in KNOWN if re.search(row.marks, paths, re.MULTILINE)), Known())


def propose(root: Folder, known: Known) -> Iterator[Reading]:
    if known.refusal:
        yield Reading(
            f"{root.path} is laid out like {known.name}. {known.refusal}", Evidence.KNOWN, 1
        )
    firsts = dict(root.ending(".csv"))
    for folder, name in itertools.islice(firsts.items(), _MOST_READ):
        if _BOX_TITLES.search(storage.read_range(path := folder.file(name), 0, 4096)):
            why = (
                f"{path} is a sheet of boxes, which no source reads. Export them in the format of "
                "COCO, Pascal VOC or YOLO, or the pictures' classes as a sheet."
            )
            # Class folders often come with boxes too, so those count only if called labels.
            are_labels = "/labels/" in path.removeprefix(root.path).lower()
            yield Reading(why, Evidence.WORD if are_labels else Evidence.LAST, 1)
