"""Image files as pictures, with errors that name the file."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import simplejpeg

from dbx_lib.errors import InputError, StoreError, UnreadableError
from dbx_lib.portable import reading
from dbx_lib.portable.stored import (
    EXIF_ORIENTATION,
    MAX_PIXELS,
    PictureError,
    SettingError,
    StoredPicture,
    check_size,
    turned,
)
from dbx_lib.specs import Size


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Turns what the readers raise into our errors, about the file `name`."""
    try:
        yield
    except SettingError as error:
        raise InputError(f"{name} {error}") from None
    except PictureError as error:
        if isinstance(
            error.__cause__, InputError | StoreError
        ):  # the store's fault, not the file's
            raise error.__cause__ from None
        raise UnreadableError(f"{name} {error}") from None


def check_pixel_count(height: int, width: int, name: str) -> None:
    with naming(name):
        check_size(height, width)


def decode_reduced_jpeg(
    content: bytes, name: str, needed: tuple[int, int] | None
) -> tuple[np.ndarray, tuple[int, int]] | None:
    """At the scale (1, 1/2, 1/4 or 1/8) that is nearest to `needed`; and the full, upright size.

    None for a file that is unusual or flawed in any way: `decode_image` has the last word on it.
    """
    try:  # not Pillow, whose header parsing and copy into an array add a fifth
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        if colours in ("CMYK", "YCCK") or height * width > MAX_PIXELS:
            return None
        orientation = _orientation(content, name)
        size = (width, height) if orientation in (5, 6, 7, 8) else (height, width)
        spare = min(size[0] / needed[0], size[1] / needed[1]) * math.sqrt(2) if needed else 1
        scale = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
        tall, wide = -(-height // scale), -(-width // scale)
        pixels = simplejpeg.decode_jpeg(content, min_height=tall, min_width=wide)
    except (ValueError, KeyError):
        return None
    if pixels.shape[:2] != (tall, wide):
        return None
    # A last pixel that is mostly padding would stretch the picture against its mask.
    pixels = pixels[: int(height / scale + 0.5), : int(width / scale + 0.5)]
    return turned(pixels, orientation), size


def _orientation(jpeg: bytes, name: str) -> int:
    """Pillow is asked only where a segment before the pixels may hold one."""
    place = 2
    while jpeg[place : place + 1] == b"\xff" and (kind := jpeg[place + 1 : place + 2]) != b"\xe1":
        if kind == b"\xda":
            return 1
        if kind == b"\xff":  # padding
            break
        place += 2 + int.from_bytes(jpeg[place + 2 : place + 4])
    with naming(name), reading.decoding():
        return reading.open_image(jpeg).getexif().get(EXIF_ORIENTATION, 1)


def decode_image(content: bytes, name: str, *, is_literal: bool = False) -> StoredPicture:
    with naming(name):
        return reading.read_picture(content, is_literal=is_literal)


def photo_size(content: bytes, name: str) -> Size:
    """Of a JPEG or PNG when it is upright, mostly from its header."""
    with naming(name), reading.decoding():
        image = reading.open_image(content)
        may_be_turned = image.format != "PNG" or b"eXIf" in content or b"rientation" in content
        is_turned = may_be_turned and image.getexif().get(EXIF_ORIENTATION) in (5, 6, 7, 8)
    return image.size if is_turned else (image.height, image.width)
