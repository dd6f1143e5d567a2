"""How a model sees a picture outside training. It is TensorFlow so that an export can hold it."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from dbx_lib.data.decode.example import Example
from dbx_lib.specs import Batch, Framing, Size

RESIZED, CENTRE = Framing(), Framing(kind="centre")


def frame(pixels: tf.Tensor, size: Any, framing: Framing, *, rounded: bool) -> tf.Tensor:
    """Pictures of any size as float32 at `size`: whole, or the centre if training cut them.

    Resizing is bilinear and antialiased, as Pillow's is, and `rounded` for 8-bit pixels.
    """
    size = tf.convert_to_tensor(size, tf.int32)
    if framing.kind == "centre":
        return tf.cast(_centre(pixels, size), tf.float32)
    if framing.centre_share:
        sides = tf.cast(size, tf.float64)
        fitting = tf.reduce_min(tf.cast(tf.shape(pixels)[1:3], tf.float64) / sides)
        box = tf.round(sides * (framing.centre_share * fitting))
        pixels = _centre(pixels, tf.maximum(tf.cast(box, tf.int32), 1))

    def resized() -> tf.Tensor:
        exact = tf.image.resize(pixels, size, antialias=True)
        return tf.round(exact) if rounded else exact

    is_sized = tf.reduce_all(tf.shape(pixels)[1:3] == size)
    return tf.cond(is_sized, lambda: tf.cast(pixels, tf.float32), resized)


def _centre(pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """What lies outside the pictures is black."""
    corner = (tf.shape(pixels)[1:3] - size) // 2
    start, before = tf.maximum(corner, 0), tf.maximum(-corner, 0)
    inside = pixels[:, start[0] : start[0] + size[0], start[1] : start[1] + size[1]]
    after = size - before - tf.shape(inside)[1:3]
    return tf.pad(inside, [[0, 0], [before[0], after[0]], [before[1], after[1]], [0, 0]])


@functools.cache
def _framer(framing: Framing, bands: int, dtype: np.dtype) -> Any:
    signature = [tf.TensorSpec((None, None, bands), dtype), tf.TensorSpec([2], tf.int32)]

    def framed(pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):
            return tf.saturate_cast(
                frame(pixels[None], size, framing, rounded=dtype == np.uint8)[0], dtype
            )

    return tf.function(framed, signature, autograph=False).get_concrete_function()


def frame_one(pixels: np.ndarray, size: Size, framing: Framing = RESIZED) -> np.ndarray:
    """`frame` for one picture, from any thread."""
    if not framing.centre_share and pixels.shape[:2] == size:
        return pixels
    with tf.device("CPU"):
        return _framer(framing, pixels.shape[2], pixels.dtype)(
            tf.constant(pixels), tf.constant(size)
        ).numpy()


def evaluation_views(example: Example, size: Size, framing: Framing) -> list[Batch[np.ndarray]]:
    """Pixels and labels at `size` that between them hold each label once."""
    if framing.kind == "windows":
        return [Batch(tile.pixels(), tile.labels()) for tile in example.windows(size)]
    pixels = frame_one(example.pixels(), size, framing)
    return [Batch(pixels, example.resized(size).labels())]
