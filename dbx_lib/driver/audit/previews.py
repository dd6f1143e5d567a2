"""Reads the few pictures that an audit's page shows."""

import numpy as np

from dbx_lib.data.decode.example import resize
from dbx_lib.data.decode.scenes import Scene, open_windows
from dbx_lib.driver.audit.examples import Examples
from dbx_lib.portable.pictures import as_rgb

_SIDE, _SCENE_SIDE = 256, 4096


def read_preview(examples: Examples, row: int) -> np.ndarray:
    part, place = examples.locate(row)
    pictures = part._replace(positions=part.positions[place : place + 1]).pictures
    (record,), decoder = pictures.source.read([0]), pictures.decoder
    if (file := open_windows(record.image, record.image_name)) and max(file.size) > _SCENE_SIDE:
        scene, step = Scene(file, record.image_name, decoder.scaling), max(file.size) // _SIDE
        rows = (scene[top : top + 1][:, ::step] for top in range(0, file.size[0], step))
        return as_rgb(np.concatenate([*rows]))
    pixels = np.asarray(decoder.pixels(decoder.stored(record)).values)
    shrinking = max(1, max(pixels.shape[:2]) / _SIDE)
    height, width = (max(1, round(side / shrinking)) for side in pixels.shape[:2])
    return np.asarray(resize(as_rgb(pixels), (height, width)))
