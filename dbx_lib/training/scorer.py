"""From pictures of any size to logits: cut into views, run in batches, and put together."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from dbx_lib.data.augment import RandomCrop, find_crop
from dbx_lib.data.decode.example import Example
from dbx_lib.data.loading.framing import frame_one
from dbx_lib.data.parallel.threads import in_groups
from dbx_lib.experiment.definition import Experiment
from dbx_lib.specs import ImageSpec, Size
from dbx_lib.tiling import window_corners
from dbx_lib.training.tta import TtaSettings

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
    def __init__(
        self,
        model: Any,
        experiment: Experiment,
        image: ImageSpec,
        tta: TtaSettings,
        batch_size: int,
        *,
        xla: bool = False,
    ) -> None:
        self._tta, self._batch_size, self._scores = tta, batch_size, experiment.task.scores
        self._size, self._crop = experiment.height_width, find_crop(experiment.augment)
        self._per_pixel = experiment.task.target.per_pixel
        self.keeps_resolution = tta.sliding_window or isinstance(self._crop, RandomCrop)

        def logits(pixels: tf.Tensor) -> tf.Tensor:
            outputs = model(tf.cast(pixels, tf.float32), training=False)
            return tf.cast(tf.nest.flatten(outputs)[0], tf.float32)

        signature = [tf.TensorSpec((None, *image.shape(self._size)), image.dtype)]
        self._logits = logits
        if not experiment.eager:
            self._logits = tf.function(logits, signature, autograph=False, jit_compile=xla)

    def views(self, pixels: np.ndarray, size: Size | None = None) -> Views:
        """From any thread. A mask is at `size`, by default the picture's own."""
        own, passes = (pixels.shape[0], pixels.shape[1]), []
        for scale in self._tta.scales:
            height, width = own if self.keeps_resolution else self._size
            canvas = self._canvas(
                pixels, (max(1, round(scale * height)), max(1, round(scale * width)))
            )
            for is_flipped in (False, True)[: 1 + self._tta.flip]:
                passes.append(self._cover(canvas[:, ::-1] if is_flipped else canvas, is_flipped))
        return Views(passes, size or own)

    def _canvas(self, pixels: np.ndarray, size: Size) -> np.ndarray:
        if self._per_pixel:
            return frame_one(pixels, size)
        pixels = frame_one(pixels, size, None if self.keeps_resolution else self._crop)
        return pixels if size == self._size else frame_one(pixels, self._size, RandomCrop())

    def _cover(self, canvas: np.ndarray, is_flipped: bool) -> _Pass:
        whole = Example(image=canvas, label=0, size=(canvas.shape[0], canvas.shape[1]))
        # A run on crops is validated on windows side by side, and by default predicts so too.
        overlapping = self._tta.sliding_window or not self.keeps_resolution
        corners = window_corners(whole.size, self._size, overlapping=overlapping)
        windows = [whole.window(*corner, self._size).pixels() for corner in corners]
        return _Pass(windows, corners, whole.size, is_flipped)

    def score(self, items: Iterable[tuple[T, Views | None]]) -> Iterator[tuple[list[T], Any]]:
        """The items in order, in groups, each with its logits; None for an item without views."""
        waiting: list[tuple[T, Views | None]] = []
        count = 0
        for item in items:
            waiting.append(item)
            count += sum(len(one.windows) for one in item[1].passes) if item[1] else 1
            if count >= self._batch_size:
                yield from self._score(waiting)
                waiting, count = [], 0
        yield from self._score(waiting) if waiting else ()

    def _score(self, items: list[tuple[T, Views | None]]) -> Iterator[tuple[list[T], Any]]:
        windows = [w for _, views in items if views for one in views.passes for w in one.windows]
        batches = map(self._logits, map(np.stack, in_groups(iter(windows), self._batch_size)))
        if all(views and self._is_plain(views) for _, views in items):
            yield [key for key, _ in items], next(batches)  # which stays on the GPU
            return
        logits = (one for batch in batches for one in batch.numpy())
        for key, views in items:
            yield [key], views and self._merge(views, logits)[None]

    def _is_plain(self, views: Views) -> bool:
        first, *more = views.passes
        return not more and (not self._per_pixel or first.canvas == views.size == self._size)

    def _merge(self, views: Views, logits: Iterator[np.ndarray]) -> np.ndarray:
        """Of several passes, the logits of their mean probabilities."""
        mean = None
        for count, one in enumerate(views.passes, 1):
            own = self._stitch(one, logits, views.size) if self._per_pixel else next(logits)
            with tf.device("CPU"):
                mean = own if mean is None else self._scores.mean_of(mean, own, 1 / count)
        return np.asarray(mean)

    def _stitch(self, one: _Pass, logits: Iterator[np.ndarray], size: Size) -> np.ndarray:
        total: Any = None
        counts = np.zeros((*one.canvas, 1), np.float32)
        for (top, left), window in zip(one.corners, logits, strict=False):
            if total is None:
                total = np.zeros((*one.canvas, window.shape[-1]), np.float32)
            box = np.s_[top : top + self._size[0], left : left + self._size[1]]
            height, width, _ = counts[box].shape
            total[box] += window[:height, :width]
            counts[box] += 1
        mean = np.divide(total, counts, out=total)[:, :: -1 if one.is_flipped else 1]
        with tf.device("CPU"):
            return mean if one.canvas == size else tf.image.resize(mean, size).numpy()
