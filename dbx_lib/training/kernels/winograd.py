"""A 3x3 convolution in a quarter of the multiplications (Lavin and Gray, 2016), for CPUs.

Tiles of 6x6 inputs and the kernel go into a space where convolving is one matrix product for each
of 36 points, and come back as 4x4 outputs. Every stage is linear, so the gradients need no code.
cuDNN does this by itself on a GPU; oneDNN does not.
"""

import functools

import numpy as np
import tensorflow as tf

_POINTS = np.array([0, 1, -1, 0.5, -2])  # and infinity; these lose the fewest bits
_OUTPUTS, _TAPS, _INPUTS = 4, 3, 6
# Measured: beyond these, moving between the spaces costs more than the products save.
_LEAST_CHANNELS, _LEAST_TILES, _LONGEST_SIDE, _LEAST_FILL = 256, 64, 64, 0.7


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _tile_starts(length: int, dilation: int) -> list[int]:
    """A dilated convolution is a plain one on each interleaved grid."""
    return [start for start in range(length) if start // dilation % _OUTPUTS == 0]


@functools.cache
def _axis_matrices(length: int, dilation: int) -> tuple[np.ndarray, np.ndarray]:
    """From a side to (point, tile), and back. They hold the zero padding and the dilation."""
    starts, places = np.array(_tile_starts(length, dilation))[:, None, None], np.arange(length)
    reads = starts + dilation * (np.arange(_INPUTS)[:, None] - 1) == places
    writes = starts + dilation * np.arange(_OUTPUTS)[:, None] == places
    there = np.einsum("ip,til->ptl", np.linalg.inv(_powers(_INPUTS)), reads)
    back = np.einsum("po,tol->lpt", _powers(_OUTPUTS), writes)
    return there.reshape(-1, length).astype(np.float32), back.reshape(length, -1).astype(np.float32)


def pays(x: tf.Tensor, kernel: tf.Tensor, dilations: tuple[int, ...]) -> bool:
    if not x.shape.is_fully_defined() or tuple(kernel.shape[:2]) != (_TAPS, _TAPS):
        return False
    batch, height, width, _ = x.shape
    tiles = len(_tile_starts(height, dilations[0])) * len(_tile_starts(width, dilations[1]))
    return bool(
        min(kernel.shape[2:]) >= _LEAST_CHANNELS
        and batch * tiles >= _LEAST_TILES
        and max(height, width) <= _LONGEST_SIDE
        and height * width >= _LEAST_FILL * tiles * _OUTPUTS**2
    )


def convolve(x: tf.Tensor, kernel: tf.Tensor, dilations: tuple[int, ...]) -> tf.Tensor:
    """With stride 1 and `same` padding."""
    (batch, height, width, channels), filters = x.shape, kernel.shape[-1]
    (rows, rows_back), (columns, columns_back) = map(_axis_matrices, (height, width), dilations)
    tall, wide, points = len(rows) // _INPUTS, len(columns) // _INPUTS, _INPUTS**2

    spread = np.kron(_powers(_TAPS), _powers(_TAPS)).astype(np.float32)
    kernel = tf.matmul(spread, tf.reshape(kernel, [_TAPS**2, -1]))
    x = tf.matmul(rows, tf.reshape(tf.transpose(x, [1, 2, 0, 3]), [height, -1]))
    x = _along_middle(columns, tf.reshape(x, [len(rows), width, -1]))
    x = tf.transpose(tf.reshape(x, [_INPUTS, tall, _INPUTS, -1]), [0, 2, 1, 3])
    y = tf.matmul(tf.reshape(x, [points, -1, channels]), tf.reshape(kernel, [points, channels, -1]))
    y = tf.transpose(tf.reshape(y, [_INPUTS, _INPUTS, tall, -1]), [0, 2, 1, 3])
    y = _along_middle(columns_back, tf.reshape(y, [len(rows), _INPUTS * wide, -1]))
    y = tf.matmul(rows_back, tf.reshape(y, [len(rows), -1]))
    return tf.transpose(tf.reshape(y, [height, width, batch, filters]), [2, 0, 1, 3])


def _along_middle(matrix: np.ndarray, x: tf.Tensor) -> tf.Tensor:
    return tf.matmul(np.broadcast_to(matrix, (x.shape[0], *matrix.shape)), x)
