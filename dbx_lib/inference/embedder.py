"""A vector for each record, a bad one among them included, on the path that `predict` takes."""

import hashlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import cv2
import numpy as np

from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.decode.scenes import Scene, open_windows
from dbx_lib.data.record import Record
from dbx_lib.data.threads import in_groups, read_ahead
from dbx_lib.errors import InputError
from dbx_lib.inference.features import Features
from dbx_lib.inference.memory import uses_gpu
from dbx_lib.inference.predictor import AHEAD_BYTES, Answer, describe_fault, describe_loss
from dbx_lib.portable.tiling import cut_windows

EMBEDDING, DIGEST, SKETCH = "embedding", "digest", "sketch"
SKETCH_SIDE = 12
Prepared = tuple[Answer, np.ndarray | Scene | None]
_Window = tuple[int, Answer, np.ndarray | None]  # after the number of its picture


class Embedder:
    """With `marks`, an answer also has what tells a copy by its pixels. Scenes lack a sketch."""

    def __init__(self, features: Features, batch_size: int, *, marks: bool = False) -> None:
        import tensorflow as tf

        from dbx_lib.inference.compiling import as_graph
        from dbx_lib.models.kernels import use_faster_kernels

        self._features, self._batch_size, self._marks = features, batch_size, marks
        use_faster_kernels(model := features.open(features.precision if uses_gpu() else "float32"))

        def pooled(pixels: tf.Tensor) -> tf.Tensor:
            found = tf.cast(model(tf.cast(pixels, tf.float32), training=False), tf.float32)
            return tf.reduce_mean(found, list(range(1, found.shape.rank - 1)))

        pictures = tf.TensorSpec((None, *features.image.shape(features.size)), features.image.dtype)
        self._vectors = as_graph(pooled, pictures, xla=False)

    def prepare(self, record: Record, decoder: Decoder) -> Prepared:
        """From any thread."""
        name = record.image_name
        try:
            if self._features.is_windowed and (file := open_windows(record.image, name)):
                return Answer(name), Scene(file, name, decoder.scaling)
            stored = decoder.stored(record)
            pixels = np.ascontiguousarray(decoder.pixels(stored).values)
        except (InputError, OSError) as error:
            return Answer(name, error=describe_fault(name, error)), None
        fields = _mark(pixels) if self._marks else {}
        lost = describe_loss(pixels, stored.picture, decoder.scaling)
        return Answer(name, fields=fields, lost=lost), self._framed(pixels)

    def _framed(self, pixels: np.ndarray) -> np.ndarray:
        from dbx_lib.data.loading.framing import frame_one

        features, (height, width) = self._features, self._features.size
        if features.is_windowed:
            return pixels
        if features.enlarges_sharply and pixels.shape[0] <= height and pixels.shape[1] <= width:
            larger = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC)
            return larger.clip(0, 255).reshape(height, width, -1)
        return frame_one(pixels, features.size, features.crop)

    def ahead(self, prepared: Generator[Prepared, None, None]) -> Generator[Prepared, None, None]:
        """Keeps a batch ready. Close what it returns."""

        def held_bytes(one: Prepared) -> int:
            return AHEAD_BYTES if isinstance(one[1], Scene) else np.asarray(one[1]).nbytes

        return read_ahead(
            prepared, most=self._batch_size, most_bytes=AHEAD_BYTES, bytes_of=held_bytes
        )

    def whole_answers(self, prepared: Iterable[Prepared]) -> Iterator[Answer]:
        for _, own in itertools.groupby(self._embedded(prepared), lambda window: window[0]):
            total: Any = 0.0
            for count, (_, answer, vector) in enumerate(own, 1):  # noqa: B007
                total = total if vector is None else total + vector.astype(np.float64)
            if answer.error:
                yield answer
            elif not np.isfinite(total).all():
                advice = "If the run is in float16, pass --set precision=float32."
                yield Answer(answer.name, error=f"The model overflows on {answer.name}. {advice}")
            else:
                mean = (total / count).astype(np.float32)
                yield answer._replace(fields=(answer.fields or {}) | {EMBEDDING: mean})

    def _embedded(self, prepared: Iterable[Prepared]) -> Iterator[_Window]:
        for group in in_groups(self._windows(prepared), self._batch_size):
            pictures = [window for _, _, window in group if window is not None]
            vectors = iter(self._vectors(np.stack(pictures)).numpy() if pictures else ())
            for number, answer, window in group:
                yield number, answer, None if window is None else next(vectors)

    def _windows(self, prepared: Iterable[Prepared]) -> Iterator[_Window]:
        for number, (answer, pixels) in enumerate(prepared):
            if pixels is None:
                yield number, answer, None
                continue
            digest = hashlib.sha256(repr(pixels.shape).encode())
            try:
                # With any overlap the last window ends at the edge, so no black is averaged in.
                for window in cut_windows(pixels, self._features.size, 1e-9):
                    if self._marks and isinstance(pixels, Scene):  # which is never held whole
                        digest.update(window.tobytes())
                        answer = answer._replace(fields={DIGEST: digest.digest()[:16]})
                    yield number, answer, window
            except (InputError, OSError) as error:  # in the middle of a scene
                yield number, Answer(answer.name, error=describe_fault(answer.name, error)), None


def _mark(pixels: np.ndarray) -> dict[str, Any]:
    """A digest, and a tiny grey picture whose brightness and contrast are evened out."""
    (digest := hashlib.sha256(b"%d" % len(pixels))).update(pixels.data)
    size, bands = (SKETCH_SIDE, SKETCH_SIDE), range(min(3, pixels.shape[2]))
    small = [cv2.resize(pixels[..., n], size, interpolation=cv2.INTER_AREA) for n in bands]
    grey = np.array(small, np.float32).mean(axis=0).ravel()
    grey -= grey.mean()
    return {DIGEST: digest.digest()[:16], SKETCH: grey / max(float(np.linalg.norm(grey)), 1e-3)}
