"""The optimizer, and all else that happens to the summed gradients.

Every rank has the same gradients, so all decide alike.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from dbx_lib.experiment.definition import Experiment
from dbx_lib.experiment.optimization import AnyOptimizer, OptimizerSettings
from dbx_lib.models.base import block_of, is_backbone
from dbx_lib.models.saving import named_weights
from dbx_lib.training.layers import running_statistics

FIRST_LOSS_SCALE = 2.0**15
STEPS_TO_DOUBLE_LOSS_SCALE = 2000
# A fresh Adam's first steps are all of full size, which pretrained weights do not bear.
_THAWING_STEPS = 20
_KERAS_OPTIMIZERS = {"sgd": "SGD", "rmsprop": "RMSprop", "adam": "Adam", "adamw": "AdamW"}
_OWN_SETTINGS = {"name", *(field.name for field in dataclasses.fields(OptimizerSettings))}


def _is_decayed(weight: keras.Variable) -> bool:
    """Decaying biases and normalisation scales regularises nothing."""
    return len(weight.shape) > 1 and not weight.path.endswith("stem_tokens/positions")


def rate_factors(names: Sequence[str], settings: OptimizerSettings) -> list[float]:
    """Each weight's share of the rate. The last block is one step of decay below the head."""
    blocks = sorted({block_of(name) for name in names if is_backbone(name)}, reverse=True)
    steps = {block: number for number, block in enumerate(blocks, 1)}
    return [
        settings.backbone_rate_factor * settings.layer_decay ** steps[block_of(name)]
        if is_backbone(name)
        else 1.0
        for name in names
    ]


def build_optimizer(
    settings: AnyOptimizer, weights: Sequence[keras.Variable], names: Mapping[int, str]
) -> tuple[keras.Optimizer, dict[str, keras.Variable]]:
    """The optimizer, and its state by names such as `optimizer/stem_conv1/kernel/momentum`."""
    optimizer = getattr(keras.optimizers, _KERAS_OPTIMIZERS[settings.name])(
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay or (0.0 if settings.name == "adamw" else None),
        **{key: value for key, value in vars(settings).items() if key not in _OWN_SETTINGS},
    )
    optimizer.exclude_from_weight_decay(var_list=[w for w in weights if not _is_decayed(w)])

    # Keras' own names and order for this state vary with its version and the process.
    slots, add = {}, optimizer.add_variable_from_reference

    def add_named(
        reference_variable: keras.Variable, name: str | None = None, **options: object
    ) -> keras.Variable:
        slot = add(reference_variable, name=name, **options)
        slots[f"optimizer/{names[id(reference_variable)]}/{name}"] = slot
        return slot

    optimizer.add_variable_from_reference = add_named
    optimizer.build(weights)
    return optimizer, slots


def _copy(weight: keras.Variable) -> tf.Variable:
    return tf.Variable(weight.value, trainable=False)


class _Group(NamedTuple):
    optimizer: keras.Optimizer
    factor: float  # of the rate
    numbers: list[int]  # of its weights
    starts_late: bool  # after `head_first_epochs`


class Updater:
    """`state` is what a resume needs of it, and `averages` stand in for the model's weights."""

    def __init__(self, experiment: Experiment, model: keras.Model) -> None:
        self._settings, self._ema = experiment.optimizer, experiment.ema
        self._weights = model.trainable_weights
        names = {id(weight): name for name, weight in named_weights(model).items()}
        self.state: dict[str, keras.Variable | tf.Variable] = {}

        # A Keras optimizer has one rate, so each rate gets its own.
        own_names = [names[id(weight)] for weight in self._weights]
        factors = rate_factors(own_names, self._settings)
        is_late = [bool(experiment.head_first_epochs) and is_backbone(name) for name in own_names]
        by_factor: dict[tuple[float, bool], list[int]] = {}
        for number, key in enumerate(zip(factors, is_late, strict=True)):
            by_factor.setdefault(key, []).append(number)
        self._groups = []
        for (factor, starts_late), numbers in by_factor.items():
            weights = [self._weights[n] for n in numbers]
            optimizer, slots = build_optimizer(self._settings, weights, names)
            self._groups.append(_Group(optimizer, factor, numbers, starts_late))
            self.state |= slots
            if starts_late:  # its count does not follow from the run's step
                first = min(own_names[n] for n in numbers)
                self.state[f"optimizer/{first}/iterations"] = optimizer.iterations
        self.optimizer = [group for group in self._groups if not group.starts_late][-1].optimizer

        self._slow = [(w, _copy(w)) for w in self._weights] if self._settings.lookahead else []
        self.state |= {f"lookahead/{names[id(weight)]}": slow for weight, slow in self._slow}
        self._moving = [*self._weights, *running_statistics(model)] if self._ema else []
        self.averages = {id(weight): _copy(weight) for weight in self._moving}
        self._scaling: dict[str, tf.Variable] = {}
        if experiment.precision == "float16":
            firsts = {"loss_scale": FIRST_LOSS_SCALE, "finite_steps": 0.0, "overflowed_steps": 0.0}
            self._scaling = {name: tf.Variable(v, trainable=False) for name, v in firsts.items()}
            self.state |= {f"float16/{name}": value for name, value in self._scaling.items()}

    def loss_scale(self) -> tf.Variable | None:
        return self._scaling.get("loss_scale")

    def scaling_metrics(self) -> dict[str, tf.Variable]:
        shown = ("loss_scale", "overflowed_steps")
        return {name: value for name, value in self._scaling.items() if name in shown}

    def resume_at(self, step: int) -> None:
        """Once `state` is restored."""
        for optimizer in (group.optimizer for group in self._groups if not group.starts_late):
            optimizer.iterations.assign(step - int(self._scaling.get("overflowed_steps", 0)))

    def apply(self, gradients: list[tf.Tensor | None], rate: tf.Tensor) -> None:
        if not self._scaling:
            self._update(gradients, rate)
            return
        checks = [tf.reduce_all(tf.math.is_finite(g)) for g in gradients if g is not None]
        is_finite = tf.reduce_all(checks)
        tf.cond(is_finite, lambda: self._update(gradients, rate), lambda: None)
        scale, finite_steps, overflowed = self._scaling.values()
        count = tf.where(is_finite, finite_steps + 1, 0.0)
        is_due = count >= STEPS_TO_DOUBLE_LOSS_SCALE
        scale.assign(scale * tf.where(is_finite, tf.where(is_due, 2.0, 1.0), 0.5))
        finite_steps.assign(tf.where(is_due, 0.0, count))
        overflowed.assign_add(tf.where(is_finite, 0.0, 1.0))

    def _update(self, gradients: list[tf.Tensor | None], rate: tf.Tensor) -> None:
        settings, weights = self._settings, self._weights
        if settings.l2_penalty:
            gradients = [
                g + settings.l2_penalty * w.value if g is not None and _is_decayed(w) else g
                for g, w in zip(gradients, weights, strict=True)
            ]
        if settings.clip_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, settings.clip_norm)
        for optimizer, factor, numbers, starts_late in self._groups:
            if starts_late and all(gradients[n] is None for n in numbers):
                continue
            if starts_late:
                updates = tf.cast(tf.convert_to_tensor(optimizer.iterations), tf.float32)
                factor *= tf.minimum(1.0, (updates + 1) / _THAWING_STEPS)
            optimizer.learning_rate = rate * factor
            optimizer.apply([gradients[n] for n in numbers], [weights[n] for n in numbers])
        updates = tf.convert_to_tensor(self.optimizer.iterations)
        if settings.lookahead:
            tf.cond(updates % settings.lookahead.every_steps == 0, self._step_back, lambda: None)
        if self._ema:
            count, decay = tf.cast(updates, tf.float32), self._ema.decay
            if self._ema.warmup:  # or the first weights would linger for 1 / (1 - decay) steps
                decay = tf.minimum(decay, (1 + count) / (10 + count))
            for weight in self._moving:
                average = self.averages[id(weight)]
                average.assign_add((1 - decay) * (weight.value - average))

    def _step_back(self) -> None:
        assert self._settings.lookahead
        for weight, slow in self._slow:
            weight.assign(slow.assign_add(self._settings.lookahead.share * (weight.value - slow)))

    def forget_earlier_weights(self) -> None:
        """Or the averages and Lookahead would pull new weights back to the old."""
        for weight in self._moving:
            self.averages[id(weight)].assign(weight.value)
        for weight, slow in self._slow:
            slow.assign(weight.value)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """The model has its averaged weights within the block."""
        own = [tf.identity(weight.value) for weight in self._moving]
        for weight in self._moving:
            weight.assign(self.averages[id(weight)])
        try:
            yield
        finally:
            for weight, value in zip(self._moving, own, strict=True):
                weight.assign(value)
