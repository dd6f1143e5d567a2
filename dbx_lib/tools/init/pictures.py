"""Proposes tiles, bands and a range for pictures that are not ordinary photos."""

import contextlib
import statistics
from dataclasses import replace

import numpy as np

from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.prepare.pixels import PixelRequest, describe_range, doubt_pixels, fit_scaling
from dbx_lib.data.prepare.sampling import glance_at_sample
from dbx_lib.data.sources.base import Source, Subset
from dbx_lib.data.sources.tiles import measure_pictures
from dbx_lib.errors import InputError
from dbx_lib.portable.ranges import Extent
from dbx_lib.portable.scaling import Scaling
from dbx_lib.tools.init.measures import BoxSizes, pool_boxes
from dbx_lib.tools.init.readings import Findings, Keys

TILE_SIDE = 256
_MEASURED = 16
# From these shorter sides on, a picture is taken for a scene. A camera's JPEG shows one subject.
_SCENE_SIDES = {(".tif", ".tiff"): 1024, (".jpg", ".jpeg"): 4500, ("",): 2048}
_SMALL_BOX = 1 / 40  # of its picture's side
_LARGE_SIDE, _FEW_PICTURES = 1024, 20


def wants_tiles(source: Source, decoder: Decoder, findings: Findings) -> bool:
    if not (decoder.target.is_spatial and len(source)):
        return False
    few = Subset.of(source, np.arange(0, len(source), -(-len(source) // _MEASURED)))
    measured = measure_pictures(few, decoder)
    found = [one for one in measured if not one.problem]
    side = statistics.median_low([min(one.size) for one in found] or [0])
    if side < _LARGE_SIDE:
        return False
    if few.labels:
        places = ((few.labels.at(n), one.size) for n, one in enumerate(measured) if not one.problem)
        boxes = pool_boxes([decoder.target.placed(own or (), size, "") for own, size in places])
        return _have_small_boxes(boxes, side, findings)
    least = next(n for ends, n in _SCENE_SIDES.items() if found[0].name.lower().endswith(ends))
    if is_scene := side >= least or len(source) < _FEW_PICTURES:
        findings.assume(
            f"Pictures of {side:,} pixels are scenes, so `tiles` cuts them up at their own scale. "
            "If each shows one large subject, remove `tiles`."
        )
    else:
        findings.ask(
            f"Do the pictures, of {side:,} pixels, hold small objects? They are now shrunk to "
            "image_size. To keep their scale, set `tiles: true`."
        )
    return is_scene


def _have_small_boxes(boxes: BoxSizes | None, side: int, findings: Findings) -> bool:
    """Whether shrinking would lose them, while a tile holds them whole."""
    if not boxes or boxes.small > _SMALL_BOX or boxes.large * side > TILE_SIDE / 2:
        return False
    findings.assume(
        f"Boxes of about {boxes.small * side:.0f} pixels would vanish if pictures of {side:,} were "
        "shrunk, so `tiles` cuts them up at their own scale."
    )
    return True


def propose_pixels(
    source: Source, decoder: Decoder, request: PixelRequest, findings: Findings
) -> tuple[Scaling, Keys]:
    """Also returns the source's keys. The experiment needs `bands: all` if the scaling has any."""
    try:
        glances = glance_at_sample(source, decoder, request)
        needs_bands = bool(glances) and all(g.bands == 1 and g.dtype != "uint8" for g in glances)
    except InputError:  # neither grey nor RGB
        glances, needs_bands = [], True
    if needs_bands:
        glances = glance_at_sample(source, decoder, request := replace(request, bands="all"))
    deep = [one.extent for one in glances if one.extent and one.dtype != "uint8"]
    choices: list[Keys] = [{}]
    if deep and not (request.given or request.is_auto):
        sensor = Extent.around(deep).proposed_range()
        is_one_sensor = deep[0].kind != "f" and sensor[0] == 0 and glances[0].bands in (1, 3)
        choices += [{"pixel_range": list(sensor)}] * is_one_sensor + [{"pixel_range": "auto"}]
    for keys in choices[:-1]:
        with contextlib.suppress(InputError):
            scaling = fit_scaling(glances, _with(request, keys))
            if not doubt_pixels([one._replace(lost=None) for one in glances], scaling):
                break
    else:
        scaling = fit_scaling(glances, _with(request, keys := choices[-1]))
    if deep and not (keys or request.given or request.is_auto) and scaling.span:
        keys = {"pixel_range": list(scaling.span)}
    if scaling.bands:
        findings.assume(f"The model should get all {scaling.count} band(s), as `bands` says.")
    if keys.get("pixel_range") == "auto":
        findings.assume(f"Black and white are measured, since the data has {Extent.around(deep)}.")
    elif len(choices) > 1:
        findings.assume(
            f"The data has {Extent.around(deep)}, with {describe_range(scaling.pixel_range)}."
        )
    return scaling, keys


def _with(request: PixelRequest, keys: Keys) -> PixelRequest:
    if (given := keys.get("pixel_range")) == "auto":
        return replace(request, is_auto=True)
    return replace(request, given=(tuple(given),)) if given else request
