"""What a label is: a file for each kind, and an entry in `TARGETS`."""

from dbx_lib.targets.base import Target, Unlabelled
from dbx_lib.targets.boxes import Boxes
from dbx_lib.targets.classes import OneClass
from dbx_lib.targets.masks import Mask
from dbx_lib.targets.sets import ClassSet
from dbx_lib.targets.values import Values

TARGETS: dict[str, type[Target]] = {
    target.kind: target for target in (Unlabelled, OneClass, ClassSet, Mask, Values, Boxes)
}
