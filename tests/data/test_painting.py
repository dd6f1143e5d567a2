"""8-bit RGB gets exactly Pillow's levels, on which stored runs resume."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from dbx_lib.data.augment import colour

pytestmark = pytest.mark.short
FACTORS = [0, 0.1, 0.28, 0.5, 0.6123, 1, 1.18, 1.3999, 1.72, 1.9, 2]


def enhancing(kind):
    return lambda picture, factor: kind(picture).enhance(factor)


CHANGES = {
    "brightness": (enhancing(ImageEnhance.Brightness), FACTORS),
    "contrast": (enhancing(ImageEnhance.Contrast), FACTORS),
    "saturation": (enhancing(ImageEnhance.Color), FACTORS),
    "sharpness": (enhancing(ImageEnhance.Sharpness), FACTORS),
    "posterize": (ImageOps.posterize, [1, 2, 3, 4]),
    "solarize": (ImageOps.solarize, [0, 25, 230, 256]),
    "autocontrast": (ImageOps.autocontrast, [None]),
    "equalize": (ImageOps.equalize, [None]),
}


def pictures():
    random = np.random.default_rng(0)
    noise = random.integers(0, 256, (300, 301, 3), np.uint8)
    noise.flags.writeable = False  # as in the cache
    yield from (noise, noise[5:70, 9:40], noise[:1, :1], noise[:2, :7], noise[:9, :1])
    yield np.full((20, 20, 3), 77, np.uint8)
    for _ in range(30):
        least = random.integers(0, 200)
        yield random.integers(least, random.integers(least + 1, 257), (31, 40, 3), np.uint8)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_gives_pillows_levels(name):
    reference, values = CHANGES[name]
    for pixels in pictures():
        for value in values:
            arguments = () if value is None else (value,)
            found = getattr(colour, name)(pixels, *arguments)
            assert found.dtype == np.uint8
            np.testing.assert_array_equal(found, reference(Image.fromarray(pixels), *arguments))


def test_every_colour_has_pillows_grey():
    colours = np.indices((256,) * 3, np.uint8).reshape(3, 16, 256, 4096).transpose(1, 2, 3, 0)
    for part in map(np.ascontiguousarray, colours):
        grey = np.asarray(Image.fromarray(part).convert("L"))
        assert np.array_equal(colour.saturation(part, 0)[..., 0], grey)
