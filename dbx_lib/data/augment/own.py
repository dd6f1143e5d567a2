"""An augmentation of the user's own."""

from dataclasses import dataclass, replace
from random import Random
from typing import Self

import numpy as np

from dbx_lib.config.functions import FunctionSetting, find_function
from dbx_lib.config.schema import Settings
from dbx_lib.data.decode.example import Example
from dbx_lib.errors import InputError
from dbx_lib.specs import Size

_CONTRACT = "Write function(pixels, mask, random), and return (pixels, mask)."


@dataclass(frozen=True, kw_only=True)
class OwnFunction(Settings):
    function: FunctionSetting  # `file.py:function`, which takes pixels, a mask and a generator

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        return cls(function=value) if callable(value) else None

    def loaded(self) -> Self:
        return replace(self, function=find_function(self.function, "augment's function"))

    def apply(self, example: Example, image_size: Size, random: Random) -> Example:
        assert callable(self.function)
        before = example.target.lent(example.labels(), example.size)
        generator = np.random.default_rng(random.getrandbits(64))
        name = getattr(self.function, "__name__", "The augmentation")
        try:
            result = self.function((given := example.pixels()).copy(), before, generator)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # raised inside it
                raise
            raise InputError(f"{error}. {_CONTRACT}") from None
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"{name} returned a {type(result).__name__}. {_CONTRACT}")
        pixels, mask = map(np.asarray, result)
        if pixels.ndim != 3 or pixels.shape[2] != given.shape[2] or not pixels.size:
            raise InputError(
                f"{name} returned the shape {pixels.shape}, not (height, width, {given.shape[2]})."
            )
        if pixels.dtype != given.dtype or given.dtype != np.uint8:
            if not np.isfinite(pixels).all() or 0 < pixels.max() <= 1 < given.max() / 50:
                raise InputError(f"{name} returned NaN or rescaled pixels. Keep them 0 to 255.")
            pixels = np.rint(pixels) if given.dtype == np.uint8 else pixels
            pixels = pixels.clip(0, 255).astype(given.dtype)
        size = pixels.shape[0], pixels.shape[1]
        label = example.target.taken_back(example.label, mask, size, name)
        return Example(image=pixels.copy(), label=label, target=example.target, size=size)
