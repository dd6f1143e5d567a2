"""How the learning rate moves. `done` is the share of the run after warm-up, `epoch` the time."""

import math
from dataclasses import dataclass
from typing import Literal

from dbx_lib.config.schema import NonNegative, Positive, Settings, Share
from dbx_lib.errors import InputError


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
