"""Dropout and every other random draw in a model, made for each example and not for each worker.

A value is a hash of the step, the layer, the example's slot and the place within the example. So a
worker draws only what its own examples need, and gets the same with and without XLA, which
TensorFlow's generators do not promise. Stored runs resume by this arithmetic, so its results must
never change.
"""

import contextlib
import functools
import inspect
import math
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from dbx_lib.compat import patching
from dbx_lib.compat.keras_private import random_functions
from dbx_lib.models.blocks import Length
from dbx_lib.models.saving import named_layers
from dbx_lib.training.layers import Slots, norms_at_rest
from dbx_lib.training.objective import on_trial

# Keras makes these itself, from the step's key. They suit only a draw for the whole batch.
_LEFT_TO_KERAS = ("beta", "binomial", "categorical", "gamma", "shuffle")
_WITHIN_TWO_DEVIATIONS = math.erf(2**0.5)

_Number: TypeAlias = float | tf.Tensor
_Shape: TypeAlias = Sequence[Length] | tf.Tensor
_NoiseShape: TypeAlias = Sequence[Length | None] | tf.Tensor | None  # None is the inputs' own
_Draw = Callable[..., tf.Tensor]
_Bits = Callable[[_Shape], tf.Tensor]  # from a shape to random uint32s of that shape


class Draws:
    """Within `for_each_example`, it stands in for Keras' and TensorFlow's random functions."""

    def __init__(self, model: keras.Model, slots: Slots) -> None:
        self._model, self._slots = model, slots
        # By name, so that a head draws the same whether or not its backbone runs before it.
        self._names = {id(generator): name for name, generator in seed_generators(model)}
        self._generator = keras.random.SeedGenerator(0)
        self._made: list[tuple[str, tuple[int | None, ...]]] = []  # in this pass, with their shapes
        self._shared: set[tuple[str, tuple[int | None, ...]]] = set()  # those with no batch axis
        self._counts: Counter[str] = Counter()
        self.is_same_under_xla = True

    @contextlib.contextmanager
    def for_each_example(self) -> Iterator[None]:
        """Around one forward pass, once the slots are assigned."""
        self._made, self._counts, of_keras = [], Counter(), random_functions()
        makers: list[tuple[ModuleType, str, _Draw | None]] = [
            *((of_keras, name, None) for name in _LEFT_TO_KERAS),
            *((owner, "uniform", _uniform) for owner in (of_keras, tf.random)),
            *((owner, "normal", _normal) for owner in (of_keras, tf.random)),
            *((owner, "truncated_normal", _truncated_normal) for owner in (of_keras, tf.random)),
            *((owner, "dropout", _dropout) for owner in (of_keras, tf.nn)),
            (of_keras, "randint", _uniform),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, make in makers:
                stand_in = self._stand_in(getattr(owner, name), make, owner is of_keras)
                stack.enter_context(patching.attribute(owner, name, stand_in))
            yield

    def _stand_in(self, stock: _Draw, make: _Draw | None, is_of_keras: bool) -> _Draw:
        thread = threading.get_ident()

        @tf.autograph.experimental.do_not_convert
        def draw(*arguments: object, **options: object) -> tf.Tensor:
            if threading.get_ident() != thread:  # the loader's threads draw too
                return stock(*arguments, **options)
            call = inspect.signature(stock).bind(*arguments, **options)
            call.apply_defaults()
            seed = call.arguments["seed"]
            name = self._names.get(id(seed), "")
            self._counts[name] += 1
            salt = zlib.crc32(f"{name}{self._counts[name]}".encode()) >> 1
            if make is None:
                self.is_same_under_xla, state = False, self._generator.state
                state.assign(tf.cast(tf.stack([self._slots.key, salt]), state.dtype))
                return stock(**call.arguments | {"seed": self._generator})
            values = [value for key, value in call.arguments.items() if key not in ("seed", "name")]
            drawn = make(functools.partial(self._bits, name, salt), *values)
            # Keras gives the same values for a whole number as the seed, in evaluation too.
            is_constant = is_of_keras and isinstance(seed, int) and self._made[-1] in self._shared
            return stock(*arguments, **options) if is_constant else drawn

        return draw

    def _bits(self, name: str, salt: int, shape: _Shape) -> tf.Tensor:
        shape, known = _as_shape(shape)
        self._made.append((name, known))
        sides = [shape[axis] if side is None else side for axis, side in enumerate(known)]
        if not sides or (name, known) in self._shared:
            rows, columns = tf.zeros(1, tf.int64), math.prod(sides)
        else:
            rows, columns = self._slots.of_rows(sides[0])[1], math.prod(sides[1:])
        key = _hash(_hash(tf.cast(self._slots.key, tf.uint32)) ^ _word(salt))
        by_row = _hash(_hash(tf.cast(rows, tf.uint32)) ^ key)
        by_column = _hash(tf.cast(tf.range(columns), tf.uint32))
        # Both are random already, so the large tensor needs only part of a hash.
        bits = (tf.reshape(by_row, [-1, 1]) ^ by_column) * _word(0x7FEB352D)
        return tf.reshape(_fold(bits, 15) * _word(0x846CA68B), sides)

    def study(self, make_inputs: Callable[[range], object]) -> bool:
        """Learn which draws have no batch axis, by running a model whose layers we do not know.

        Returns whether an example's outputs are the same in another place among other examples.
        """

        def outputs(slots: range) -> list[np.ndarray]:
            self._slots.assign(key=0, first=slots.start, stride=1, count=len(slots))
            with on_trial(self._model), self.for_each_example():
                found = self._model(make_inputs(slots), training=True)
            return [np.asarray(tf.cast(output, tf.float32)) for output in tf.nest.flatten(found)]

        with norms_at_rest(self._model):
            early, of_four = outputs(range(4)), self._made
            if of_four:
                outputs(range(3))
                self._shared = {a for a, b in zip(of_four, self._made, strict=False) if a == b}
                early = outputs(range(4)) if self._shared else early
            late = outputs(range(2, 6))
        is_half = any("16" in layer.compute_dtype for _, layer in named_layers(self._model))
        return not any(
            np.abs(a[2:] - b[:2]).max() > (2e-2 if is_half else 1e-4) * np.abs(a).max()
            for a, b in zip(early, late, strict=True)
            if a.shape[:1] == (4,)
        )


@contextlib.contextmanager
def as_in_one_process(first: Length, count: Length, total: Length) -> Iterator[None]:
    """For a user's own loop, where one rank runs stock Keras: its draws, cut to this rank's part.

    This rank has `count` of the `total` examples, from `first` on. Drawing for all of them is more
    work, so `train` does not.
    """
    of_keras, thread = random_functions(), threading.get_ident()

    def own_part(make: Callable[[tf.Tensor], tf.Tensor], shape: _Shape) -> tf.Tensor:
        shape, known = _as_shape(shape)
        if not known:
            return make(shape)
        # Without a batch axis, there are no rows to add.
        each = tf.where(shape[0] % count == 0, shape[0] // count, 0)
        whole = make(tf.concat([shape[:1] + each * (total - count), shape[1:]], axis=0))
        return tf.ensure_shape(whole[each * first :][: shape[0]], known)

    @tf.autograph.experimental.do_not_convert
    def draw(stock: _Draw, *arguments: object, **options: object) -> tf.Tensor:
        given = inspect.signature(stock).bind(*arguments, **options).arguments
        if threading.get_ident() != thread:
            return stock(**given)
        if "shape" in given:
            return own_part(lambda shape: stock(**given | {"shape": shape}), given["shape"])
        inputs = tf.convert_to_tensor(given.pop("inputs"))
        shape = _noise_shape(inputs, given.pop("noise_shape", None))
        return inputs * own_part(lambda whole: stock(tf.ones(whole, inputs.dtype), **given), shape)

    with contextlib.ExitStack() as stack:
        for name in ("uniform", "normal", "truncated_normal", "randint", "dropout"):
            stand_in = functools.partial(draw, getattr(of_keras, name))
            stack.enter_context(patching.attribute(of_keras, name, stand_in))
        yield


def seed_generators(model: keras.Model) -> Iterator[tuple[str, keras.random.SeedGenerator]]:
    """What dropout and its kin draw from, each with its layer's name."""
    for name, layer in named_layers(model):
        held = vars(layer).values()
        yield from ((name, one) for one in held if isinstance(one, keras.random.SeedGenerator))


def _is_list(shape: object) -> bool:
    return isinstance(shape, list | tuple | tf.TensorShape) and len(shape) > 0


def _as_shape(shape: _Shape) -> tuple[tf.Tensor, tuple[int | None, ...]]:
    """As one tensor, and as far as it is known while a graph is traced."""
    shape = [tf.cast(side, tf.int32) for side in shape] if _is_list(shape) else shape
    shape = tf.cast(shape, tf.int32)
    return shape, tuple(tf.fill(shape, False).shape)


def _noise_shape(inputs: tf.Tensor, asked: _NoiseShape) -> _Shape:
    if asked is not None and not _is_list(asked):
        return asked
    own = [tf.shape(inputs)[n] if side is None else side for n, side in enumerate(inputs.shape)]
    return [own[n] if side is None else side for n, side in enumerate(asked or own)]


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


def _fold(bits: tf.Tensor, shift: int) -> tf.Tensor:
    return bits ^ tf.bitwise.right_shift(bits, _word(shift))


def _hash(bits: tf.Tensor) -> tf.Tensor:
    """Wellons' lowbias32."""
    return _fold(_fold(_fold(bits, 16) * _word(0x7FEB352D), 15) * _word(0x846CA68B), 16)


def _between_0_and_1(bits: tf.Tensor) -> tf.Tensor:
    """Never either of them, and exact in float32."""
    return (tf.cast(tf.bitwise.right_shift(bits, _word(9)), tf.float32) + 0.5) / 2**23


def _uniform(
    bits: _Bits, shape: _Shape, low: _Number, high: _Number | None, dtype: tf.DType | str | None
) -> tf.Tensor:
    kind = tf.as_dtype(dtype or keras.config.floatx())
    if kind.is_integer:
        low, high = (0, 2**31) if high is None else (low, high)
        low, high = tf.cast(low, tf.int64), tf.cast(high, tf.int64)
        return tf.cast(low + tf.cast(bits(shape), tf.int64) % (high - low), kind)
    low, high = tf.cast(low, tf.float32), tf.cast(1 if high is None else high, tf.float32)
    unit = _between_0_and_1(bits(shape))
    if kind.size == 2:  # rounding must not reach 1
        steps = 2**10 if kind == tf.float16 else 2**7
        unit = tf.floor(unit * steps) / steps
    return tf.cast(low + (high - low) * unit, kind)


def _normal(
    bits: _Bits,
    shape: _Shape,
    mean: _Number,
    stddev: _Number,
    dtype: tf.DType | str | None,
    within: float = 1.0,
) -> tf.Tensor:
    dtype = dtype or keras.config.floatx()
    standard = 2**0.5 * tf.math.erfinv(within * (2 * _between_0_and_1(bits(shape)) - 1))
    return tf.cast(mean, dtype) + tf.cast(stddev, dtype) * tf.cast(standard, dtype)


_truncated_normal = functools.partial(_normal, within=_WITHIN_TWO_DEVIATIONS)


def _dropout(bits: _Bits, inputs: tf.Tensor, rate: _Number, noise_shape: _NoiseShape) -> tf.Tensor:
    inputs, rate = tf.convert_to_tensor(inputs), tf.cast(rate, tf.float32)
    drawn = bits(_noise_shape(inputs, noise_shape))
    lowest_kept = tf.cast(tf.cast(rate, tf.float64) * (2**32 - 1), tf.uint32)
    factor = tf.cast(tf.math.divide_no_nan(1.0, 1 - rate), inputs.dtype)
    return inputs * factor * tf.cast(drawn >= lowest_kept, inputs.dtype)
