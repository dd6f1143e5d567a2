"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019).

An example's partner has the same slot in the step before. A slot never changes rank within a run
of steps, so the pairs are the same on any number of workers, and nothing is sent or read twice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

import numpy as np

from dbx_lib.config.schema import Positive, Probability, Settings
from dbx_lib.specs import Batch
from dbx_lib.targets import Target

Mixed = Batch[np.ndarray]  # here, of one example


@dataclass(frozen=True, kw_only=True)
class Mixup(Settings):
    name: Literal["mixup"] = "mixup"  # blends two pictures, and their losses
    alpha: Positive = 0.2  # of the Beta distribution that the share is drawn from
    probability: Probability = 1.0  # the share of examples that are mixed

    def mix(self, own: Mixed, other: Mixed, target: Target, random: Random) -> Mixed:
        share = random.betavariate(self.alpha, self.alpha)
        share = max(share, 1 - share)  # so that each example of an epoch leads once
        pixels, rest = own.images.astype(np.float32), other.images.astype(np.float32)
        pixels *= np.float32(share)
        rest *= np.float32(1 - share)
        pixels += rest
        if own.images.dtype == np.uint8:
            pixels = np.rint(pixels, out=pixels).astype(np.uint8)
        return Batch(pixels, own.labels, other.labels, np.array(share, np.float32))


@dataclass(frozen=True, kw_only=True)
class CutMix(Settings):
    name: Literal["cutmix"] = "cutmix"  # pastes in a box of another picture, and of its mask
    alpha: Positive = 1.0  # of the Beta distribution that the box's area is drawn from
    probability: Probability = 1.0  # the share of examples that are mixed

    def mix(self, own: Mixed, other: Mixed, target: Target, random: Random) -> Mixed:
        half = math.sqrt(1 - random.betavariate(self.alpha, self.alpha)) / 2
        centres = [(side, random.random()) for side in own.images.shape[:2]]
        box = tuple(slice(max(0, round(s * (c - half))), round(s * (c + half))) for s, c in centres)
        (pixels := own.images.copy())[box] = other.images[box]
        size = pixels.shape[0], pixels.shape[1]
        if (labels := target.pasted(own.labels, other.labels, box, size)) is not None:
            return unmixed(Batch(pixels, labels))
        share = 1 - pixels[box].size / pixels.size
        return Batch(pixels, own.labels, other.labels, np.array(share, np.float32))


Mixing = Mixup | CutMix


def unmixed(own: Mixed) -> Mixed:
    return Batch(own.images, own.labels, own.labels, np.ones((), np.float32))


def mix(own: Mixed, other: Mixed, target: Target, mixings: Sequence[Mixing], key: str) -> Mixed:
    """With both kinds listed, each example gets one of them."""
    random = Random(key)
    mixing = mixings[int(random.random() * len(mixings))]
    is_due = random.random() < mixing.probability
    return mixing.mix(own, other, target, random) if is_due else unmixed(own)
