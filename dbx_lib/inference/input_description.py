"""Tells the user of a bare model how a stored picture becomes its input."""

from typing import Any

from dbx_lib.data.augment import RandomCrop, RandomResizedCrop, find_crop
from dbx_lib.inference.trained import TrainedModel


def describe_input(trained: TrainedModel) -> dict[str, Any]:
    """The same keys for every run, so that one piece of code can feed any of them."""
    scaling, count = trained.scaling, trained.scaling.count
    ranges = scaling.pixel_range or ((0, 255),)
    black, white = zip(*ranges * (count // len(ranges)), strict=True)
    return {
        "shape": [None, *trained.experiment.height_width, count],
        "bands": list(scaling.bands or (1, 2, 3)),
        "black": list(black),
        "white": list(white),
        **_framing(trained),
    }


def _framing(trained: TrainedModel) -> dict[str, Any]:
    """How evaluation brings a picture to the model's size."""
    crop, per_pixel = find_crop(trained.experiment.augment), trained.task.target.per_pixel
    if trained.experiment.tiles or isinstance(crop, RandomCrop):
        return {"framing": "windows" if per_pixel else "centre"}
    if isinstance(crop, RandomResizedCrop) and not per_pixel:
        return {"framing": "resized_centre", "centre_share": crop.evaluation_crop}
    return {"framing": "resized"}
