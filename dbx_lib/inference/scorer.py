"""From pictures of any size to logits: cut into views, run in batches, and put together."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from dbx_lib.data.augment import RandomCrop
from dbx_lib.data.decode.example import Example, Size
from dbx_lib.data.loading.framing import frame_one
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.training.kernels.swaps import use_faster_kernels
from dbx_lib.training.tta import TtaSettings, window_starts

T = TypeVar("T")


class _Pass(NamedTuple):
    """One scale and direction: windows of the model's size that cover a canvas."""

    windows: list[np.ndarray]
    corners: list[tuple[int, int]]
    canvas: Size
    is_flipped: bool


class Views(NamedTuple):
    passes: list[_Pass]
    size: Size  # of the mask that is wanted


class Scorer:
    def __init__(self, trained: TrainedModel, tta: TtaSettings, batch_size: int, model: Any = None):
        self._trained, self._test_time_augmentation, self._batch_size = trained, tta, batch_size
        self._size = trained.experiment.height_width
        self.keeps_resolution = tta.sliding_window or isinstance(trained.crop, RandomCrop)
        if model is None:
            use_faster_kernels(model := trained.open())

        def logits(pixels: tf.Tensor) -> tf.Tensor:
            outputs = model(tf.cast(pixels, tf.float32), training=False)
            return tf.cast(tf.nest.flatten(outputs)[0], tf.float32)

        signature = [tf.TensorSpec((None, *self._size, 3), tf.uint8)]
        self._logits = logits
        if not trained.experiment.eager:
            self._logits = tf.function(logits, signature, autograph=False)

    def views(self, pixels: np.ndarray, size: Size | None = None) -> Views:
        """From any thread. A mask is at `size`, by default the picture's own."""
        own, passes = (pixels.shape[0], pixels.shape[1]), []
        for scale in self._test_time_augmentation.scales:
            height, width = own if self.keeps_resolution else self._size
            canvas = self._canvas(
                pixels, (max(1, round(scale * height)), max(1, round(scale * width)))
            )
            for is_flipped in (False, True)[: 1 + self._test_time_augmentation.flip]:
                passes.append(self._cover(canvas[:, ::-1] if is_flipped else canvas, is_flipped))
        return Views(passes, size or own)

    def _canvas(self, pixels: np.ndarray, size: Size) -> np.ndarray:
        if self._trained.has_masks:
            return frame_one(pixels, size)
        pixels = frame_one(pixels, size, None if self.keeps_resolution else self._trained.crop)
        return pixels if size == self._size else frame_one(pixels, self._size, RandomCrop())

    def _cover(self, canvas: np.ndarray, is_flipped: bool) -> _Pass:
        whole = Example(image=canvas, label=0, size=(canvas.shape[0], canvas.shape[1]))
        # A run on crops is validated on windows side by side, and by default predicts so too.
        overlapping = self._test_time_augmentation.sliding_window or not self.keeps_resolution
        tops, lefts = (
            window_starts(length, window, overlapping=overlapping)
            for length, window in zip(whole.size, self._size, strict=True)
        )
        corners = list(itertools.product(tops, lefts))
        windows = [whole.window(*corner, self._size).pixels() for corner in corners]
        return _Pass(windows, corners, whole.size, is_flipped)

    def score(self, items: Iterable[tuple[T, Views | None]]) -> Iterator[tuple[T, Any]]:
        """Each item's logits, in order; None where it has no views."""
        waiting: list[tuple[T, Views | None]] = []
        count = 0
        for item in items:
            waiting.append(item)
            count += sum(len(one.windows) for one in item[1].passes) if item[1] else 1
            if count >= self._batch_size:
                yield from self._score(waiting)
                waiting, count = [], 0
        yield from self._score(waiting)

    def _score(self, items: list[tuple[T, Views | None]]) -> Iterator[tuple[T, Any]]:
        windows = [w for _, views in items if views for one in views.passes for w in one.windows]
        starts = range(0, len(windows), self._batch_size)
        batches = (np.stack(windows[start : start + self._batch_size]) for start in starts)
        logits = (one for batch in batches for one in self._logits(batch).numpy())
        for key, views in items:
            yield key, views and self._merge(views, logits)

    def _merge(self, views: Views, logits: Iterator[np.ndarray]) -> np.ndarray:
        """Of several passes, the logarithm of their mean probabilities."""
        total = None
        with tf.device("CPU"):
            for one in views.passes:
                own = (
                    self._stitch(one, logits, views.size)
                    if self._trained.has_masks
                    else next(logits)
                )
                if len(views.passes) == 1:
                    return own
                own = tf.nn.log_softmax(own).numpy()
                total = own if total is None else np.logaddexp(total, own)
        return total - np.log(np.float32(len(views.passes)))

    def _stitch(self, one: _Pass, logits: Iterator[np.ndarray], size: Size) -> np.ndarray:
        total = np.zeros((*one.canvas, len(self._trained.class_names)), np.float32)
        counts = np.zeros((*one.canvas, 1), np.float32)
        for top, left in one.corners:
            box = np.s_[top : top + self._size[0], left : left + self._size[1]]
            height, width, _ = counts[box].shape
            total[box] += next(logits)[:height, :width]
            counts[box] += 1
        total /= counts
        total = total[:, ::-1] if one.is_flipped else total
        return total if one.canvas == size else tf.image.resize(total, size).numpy()
