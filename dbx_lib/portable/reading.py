"""The one way that a file's bytes become an upright picture, with its depth and all its bands."""

import contextlib
import io
import re
import struct
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image, UnidentifiedImageError

from . import dicom, tiff
from .stored import (
    EXIF_ORIENTATION,
    TURNS,
    PictureError,
    SettingError,
    StoredPicture,
    Units,
    check_size,
    too_many_pixels,
    turned,
)

_TRANSPOSES = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270")
_PILLOW_TURNS = dict(zip(TURNS, (*_TRANSPOSES, "TRANSVERSE", "ROTATE_90"), strict=True))
_BITS_TAG, _SAMPLES_TAG = 258, 277
_CODESTREAM = b"\xff\x4f\xff\x51"
_JPEG_2000 = (b"\0\0\0\x0cjP  ", _CODESTREAM)
_NEEDS_EXTRA = "Install dbx-lib[tiff]."


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Decoders let through whatever a damaged header makes their code raise."""
    try:
        yield
    except (PictureError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except UnidentifiedImageError:
        raise PictureError("is not a picture. Replace or remove it.") from None
    except Exception as error:
        raise PictureError(f"cannot be decoded ({error}). Replace or remove it.") from error


def open_tiff(content: bytes, *, as_mask: bool = False) -> tiff.Tiff | None:
    """None for what Pillow is to read."""
    if not (content.startswith(tiff.MAGIC) and tiff.has_reader()):
        return None
    found = tiff.Tiff(io.BytesIO(content))
    return None if found.is_for_pillow(as_mask=as_mask) else found


def open_image(content: bytes) -> Image.Image:
    if not content:
        raise PictureError("is empty. Replace or remove it.")
    try:
        image = Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        if content.startswith(tiff.MAGIC) and not tiff.has_reader():
            raise SettingError(f"is a TIFF that Pillow cannot read. {_NEEDS_EXTRA}") from None
        raise
    check_size(image.height, image.width)
    return image


def layout_of(image: Image.Image) -> str:
    """How the file holds its pixels, such as `RGB;16B`. Pillow forgets it once they are loaded."""
    tiles = getattr(image, "tile", None)
    return str(tiles[0][3]) if tiles else ""


def upright(image: Image.Image) -> Image.Image:
    image.load()
    if image.format == "TIFF":  # Pillow has just turned it, and its older versions keep the tag
        return image
    # Not `exif_transpose`: it rewrites the metadata, and fails on some that cameras write.
    turn = _PILLOW_TURNS.get(image.getexif().get(EXIF_ORIENTATION, 1))
    return image if turn is None else image.transpose(Image.Transpose[turn])


def read_picture(content: bytes, *, is_literal: bool = False) -> StoredPicture:
    """`is_literal` is for the runs that `Scaling.is_literal` describes."""
    with decoding():
        if dicom.is_dicom(content):
            return dicom.read_dicom(content, is_literal=is_literal)
        if found := open_tiff(content):
            picture = without_bits(found.read())
            is_drawing = not is_literal and _is_drawing(picture)
            return replace(picture, is_photo=True, has_alpha=False) if is_drawing else picture
        if content.startswith(_JPEG_2000) and (deep := _deep_jpeg_2000(content)):
            return deep
        image = open_image(content)
        lost = _describe_loss(image)
        values = _deep_colours(image, content)
        if values is None:
            values = _values_of(image)
        is_tiff = image.format == "TIFF"
        has_alpha = is_tiff and "A" in image.getbands()
        return StoredPicture(values, is_photo=not is_tiff, has_alpha=has_alpha, lost=lost)


def _is_drawing(picture: StoredPicture) -> bool:
    """A TIFF's alpha marks gaps, which become black. That would hide black strokes."""
    if not picture.has_alpha or picture.georeference or picture.shape[2] not in (2, 4):
        return False
    if picture.dtype != np.uint8 or (is_shown := picture.array()[..., -1] > 0).all():
        return False
    return bool(4 * np.sum(picture.array()[is_shown, :-1].max(axis=-1) < 32) > is_shown.sum())


def without_bits(picture: StoredPicture) -> StoredPicture:
    """True is white."""
    is_bits = picture.dtype == bool
    return replace(picture, values=picture.array() * np.uint8(255)) if is_bits else picture


def _describe_loss(image: Image.Image) -> str | None:
    tags = getattr(image, "tag_v2", {})
    bands = len("".join(image.getbands()).replace("X", ""))
    is_deep = bands > 1 and np.max(tags.get(_BITS_TAG, 8)) > 8
    is_placed = any(code in tags for code in (*tiff.GEO_TAGS, tiff.NO_DATA_TAG))
    if is_deep or is_placed or tags.get(_SAMPLES_TAG, 1) > bands:
        fix = "Save it as 8 or 16 bits of grey or RGB." if tiff.has_reader() else _NEEDS_EXTRA
        return f"is a TIFF whose depth, bands or coordinates are dropped. {fix}"
    # A phone's JPEG holds previews as further frames.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        return "has several frames or pages, and only the first is used."
    return None


def _deep_jpeg_2000(content: bytes) -> StoredPicture | None:
    """Pillow shifts or cuts all values but those of 8 bits."""
    header = content.index(_CODESTREAM)
    width, height, *_, bands, last_bit = struct.unpack_from(">8IHB", content, header + 8)
    if last_bit < 8 and bands <= 4:
        return None
    if not tiff.has_reader():
        if (last_bit, bands) == (15, 1):
            return None
        raise SettingError(f"is a JPEG 2000 with more depth or bands than a photo. {_NEEDS_EXTRA}")
    import imagecodecs

    check_size(height, width, bands, 2)
    units = Units.of_depth(last_bit + 1) if 8 <= last_bit < 15 else None  # over 127 is signed
    return StoredPicture(np.atleast_3d(imagecodecs.jpeg2k_decode(content)), units=units)


def _deep_colours(image: Image.Image, content: bytes) -> np.ndarray | None:
    """Pillow cuts several bands of 16 bits down to 8, and OpenCV keeps them."""
    layout = layout_of(image)
    stated = re.search(r"\d{3,}", layout) if image.format == "PPM" else None  # the greatest value
    white = int(stated[0]) if stated else 65535 if image.format == "PNG" and ";16" in layout else 0
    if white < 256 or len(image.getbands()) == 1:
        return None
    import cv2

    values: np.ndarray | None = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise PictureError("cannot be decoded. Replace or remove it.")
    values = values[..., [2, 1, 0, 3][: values.shape[2]]]
    if white < 65535:  # as Pillow stretches the grey ones
        values = np.rint(values * (65535 / white)).astype(np.uint16)
    return turned(values, image.getexif().get(EXIF_ORIENTATION, 1))


def _values_of(image: Image.Image) -> np.ndarray | Image.Image:
    is_tiff, image = image.format == "TIFF", upright(image)
    if image.mode.startswith(("I", "F")):
        # Older Pillows widen the 16 bits of a PNG to 32.
        dtype = "f4" if image.mode == "F" else "i4" if image.mode == "I" and is_tiff else "u2"
        return np.asarray(image).astype(dtype)[..., None]
    if image.mode in ("L", "LA", "RGB", "RGBA"):
        return image
    has_alpha = image.mode == "PA" or (image.mode == "P" and "transparency" in image.info)
    return image.convert("L" if image.mode == "1" else "RGBA" if has_alpha else "RGB")
