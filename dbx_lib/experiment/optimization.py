"""Settings for the optimizer, weight averaging, and the reactions to a stagnant metric."""

import math
from dataclasses import dataclass, field
from typing import Literal

from dbx_lib.config.schema import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    ProperShare,
    Settings,
    Share,
    Whole,
)
from dbx_lib.errors import InputError

# How the learning rate moves. `done` is the share of the run after warm-up, `epoch` the time.


@dataclass(frozen=True, kw_only=True)
class _Schedule(Settings):
    warmup_epochs: NonNegative = 0.0  # for how long the rate first rises in a straight line


@dataclass(frozen=True, kw_only=True)
class Constant(_Schedule):
    name: Literal["constant"] = "constant"  # the rate stays the same

    def decayed(self, peak: float, done: float, epoch: float) -> float:
        return peak


@dataclass(frozen=True, kw_only=True)
class Poly(_Schedule):
    name: Literal["poly", "polynomial"] = "poly"  # the rate falls along a polynomial
    power: Positive = 0.9  # the polynomial's exponent; 1 gives a straight line
    end_learning_rate: NonNegative = 0.0  # the rate at the end of the run

    def check(self) -> None:
        object.__setattr__(self, "name", "poly")  # so that the other spelling is no change

    def decayed(self, peak: float, done: float, epoch: float) -> float:
        return self.end_learning_rate + (peak - self.end_learning_rate) * (1 - done) ** self.power


@dataclass(frozen=True, kw_only=True)
class Cosine(_Schedule):
    name: Literal["cosine"] = "cosine"  # the rate falls along half a cosine
    end_learning_rate: NonNegative = 0.0  # the rate at the end of the run

    def decayed(self, peak: float, done: float, epoch: float) -> float:
        left = (1 + math.cos(math.pi * done)) / 2
        return self.end_learning_rate + (peak - self.end_learning_rate) * left


@dataclass(frozen=True, kw_only=True)
class _Periodic(_Schedule):
    decay_epochs: Positive = 1.0  # the length of a period
    staircase: bool = False  # change the rate only at the end of a period

    def periods(self, epoch: float) -> float:
        # Rounded first, or 7.2 / 2.4 would be just short of 3.
        periods = epoch / self.decay_epochs
        return math.floor(round(periods, 9)) if self.staircase else periods


@dataclass(frozen=True, kw_only=True)
class Exponential(_Periodic):
    name: Literal["exponential"] = "exponential"  # the rate falls by a constant factor
    decay_rate: Share  # what the rate is multiplied by in each period

    def decayed(self, peak: float, done: float, epoch: float) -> float:
        return peak * self.decay_rate ** self.periods(epoch)


@dataclass(frozen=True, kw_only=True)
class InverseTime(_Periodic):
    name: Literal["inverse_time"] = "inverse_time"  # the rate falls ever more slowly
    decay_rate: Positive  # the rate is divided by 1 plus this times the periods so far

    def decayed(self, peak: float, done: float, epoch: float) -> float:
        return peak / (1 + self.decay_rate * self.periods(epoch))


@dataclass(frozen=True, kw_only=True)
class Piecewise(_Schedule):
    name: Literal["piecewise"] = "piecewise"  # the rate changes at given epochs
    factors: dict[float, NonNegative]  # for each epoch, the share of the rate from then on

    def check(self) -> None:
        if not self.factors:
            raise InputError("factors is empty. Give epochs and shares, as {30: 0.1, 60: 0.01}.")

    def decayed(self, peak: float, done: float, epoch: float) -> float:
        reached = [start for start in self.factors if start <= epoch]
        return peak * self.factors[max(reached)] if reached else peak


Schedule = Constant | Poly | Cosine | Exponential | InverseTime | Piecewise


@dataclass(frozen=True, kw_only=True)
class Lookahead(Settings):
    every_steps: Count = 6  # how often the slow weights move
    share: Share = 0.5  # how far the slow weights move towards the fast ones


@dataclass(frozen=True, kw_only=True)
class MovingAverage(Settings):
    decay: Fraction = 0.999  # how much of the average is kept in each step
    warmup: bool = True  # hold the decay to at most (1 + step) / (10 + step)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    learning_rate: NonNegative  # the rate at the end of the warm-up
    weight_decay: NonNegative = 0.0  # each step shrinks a weight by this times the rate
    l2_penalty: NonNegative = 0.0  # this times a weight is added to its gradient
    clip_norm: Positive | None = None  # the largest norm of the gradient, over all weights
    backbone_rate_factor: Positive = 1.0  # the backbone learns at this share of the rate
    layer_decay: Share = 1.0  # each block of the backbone learns at this share of the next one's
    head_first_epochs: Whole = 0  # for how many epochs a pretrained backbone stays frozen
    reference_batch_size: Count | None = None  # scale the rate by `global_batch_size` over this
    lookahead: Lookahead | None = None  # wrap the optimizer in Lookahead
    schedule: Schedule = field(default_factory=Constant)  # how the rate changes over the run

    def check(self) -> None:
        if (end := getattr(self.schedule, "end_learning_rate", 0)) > self.learning_rate:
            raise InputError(
                f"schedule.end_learning_rate ({end:g}) is above learning_rate "
                f"({self.learning_rate:g}). Lower it."
            )

    def warmup_steps(self, steps_per_epoch: int) -> int:
        return round(self.schedule.warmup_epochs * steps_per_epoch)

    def rate_at(self, step: int, *, steps_per_epoch: int, epochs: int) -> float:
        """The rate of the update that follows `step` finished ones."""
        warmup = self.warmup_steps(steps_per_epoch)
        if step < warmup:
            return self.learning_rate * (step + 1) / warmup
        done = (step - warmup) / max(1, steps_per_epoch * epochs - warmup)
        return self.schedule.decayed(self.learning_rate, min(done, 1.0), step / steps_per_epoch)


@dataclass(frozen=True, kw_only=True)
class SGD(OptimizerSettings):
    name: Literal["sgd"] = "sgd"  # stochastic gradient descent
    learning_rate: NonNegative = 0.01
    momentum: Fraction = 0.0  # how much of the last update is kept
    nesterov: bool = False  # use Nesterov's momentum


@dataclass(frozen=True, kw_only=True)
class RMSprop(OptimizerSettings):
    name: Literal["rmsprop"] = "rmsprop"  # scales each gradient by its recent size
    learning_rate: NonNegative = 0.001
    rho: Fraction = 0.9  # the decay of the mean of squared gradients
    momentum: Fraction = 0.0  # how much of the last update is kept
    epsilon: Positive = 1e-7  # keeps the divisor above 0


@dataclass(frozen=True, kw_only=True)
class _Adaptive(OptimizerSettings):
    learning_rate: NonNegative = 0.001
    beta_1: Fraction = 0.9  # the decay of the mean of gradients
    beta_2: Fraction = 0.999  # the decay of the mean of squared gradients
    epsilon: Positive = 1e-7  # keeps the divisor above 0


@dataclass(frozen=True, kw_only=True)
class Adam(_Adaptive):
    name: Literal["adam"] = "adam"  # momentum, with a rate for each weight


@dataclass(frozen=True, kw_only=True)
class AdamW(_Adaptive):
    name: Literal["adamw"] = "adamw"  # Adam with weight decay
    weight_decay: NonNegative = 0.004


AnyOptimizer = SGD | RMSprop | Adam | AdamW


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Settings):
    patience: Whole = 3  # how many evaluations may pass without an improvement
    min_delta: NonNegative = 0.0  # the least change that counts as an improvement


@dataclass(frozen=True, kw_only=True)
class ReduceOnPlateau(Settings):
    factor: ProperShare = 0.1  # what the rate is multiplied by
    patience: Count = 3  # how many evaluations may pass without an improvement
    min_delta: NonNegative = 0.0  # the least change that counts as an improvement
    min_learning_rate: NonNegative = 0.0  # the rate is not lowered beyond this
