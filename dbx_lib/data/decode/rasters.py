"""Pictures and masks that are stored as arrays or raw bytes, not as image files."""

import io
import math
import re
import zipfile
import zlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

from dbx_lib.data.decode.image_files import check_pixel_count
from dbx_lib.data.formats import npy
from dbx_lib.data.record import MAX_RECORD_BYTES, Shape, too_large
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.specs import PixelRange

Extent = tuple[float, float, str]  # an array's least and greatest value, and its kind of number

_USUAL_RANGES: dict[str, list[PixelRange]] = {
    "f": [(0, 1), (-0.5, 0.5), (-1, 1), (0, 255)],
    "i": [(0, 255)],
    "u": [(0, 255), (0, 65535)],
}
_SLACK = 0.02  # of the range: resampling overshoots a little
# Long enough that raw pixels do not match by chance.
_IMAGE_FILE = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff[\xc0-\xfe]\x00|\xff\xd8\xff\xe1..Exif|GIF8[79]a|RIFF....WEBP"
    rb"|II\*\x00|MM\x00\*|BM.{8}..\x00\x00[\x0c\x28\x6c\x7c]\x00\x00\x00",
    re.DOTALL,
)
_MAY_BE_IMAGE_FILE = re.compile(rb"\xff\xd8\xff|P[1-6]\s|....(jP  |ftyp)", re.DOTALL)


def is_image_file(content: bytes) -> bool:
    return bool(_IMAGE_FILE.match(content))


def _unwrap(cell: bytes | np.ndarray, name: str) -> bytes | np.ndarray:
    """The array in `.npy` or `.npz` bytes, which is what Petastorm's array codecs write."""
    if isinstance(cell, np.ndarray) or not cell.startswith((npy.MAGIC, b"PK\x03\x04")):
        return cell
    try:
        if cell.startswith(npy.MAGIC):
            return npy.read_array(io.BytesIO(cell), limit=MAX_RECORD_BYTES)
        with zipfile.ZipFile(io.BytesIO(cell)) as archive:
            (member,) = archive.namelist()
            with archive.open(member) as file:
                return npy.read_array(file, limit=MAX_RECORD_BYTES)
    except OverflowError:
        raise UnreadableError(too_large(name)) from None
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableError(
            f"{name} is not a picture or one array of numbers ({error}). Replace or remove it."
        ) from None


def picture_array(
    cell: bytes | np.ndarray, name: str, shape: Shape | None, *, may_be_float: bool
) -> np.ndarray | None:
    """The stored values as (height, width, channels); None if `cell` is for Pillow to decode."""
    values = _unwrap(cell, name)
    if isinstance(values, bytes):
        if shape is None or is_image_file(values):
            return None
        sizes = {math.prod(shape): np.uint8} | (
            {4 * math.prod(shape): np.float32} if may_be_float else {}
        )
        if len(values) not in sizes:
            if _MAY_BE_IMAGE_FILE.match(values):
                return None
            raise UnreadableError(
                f"{name} has {len(values)} bytes, but raw pixels of shape {list(shape)} take "
                f"{math.prod(shape)}. Correct 'shape'; for float32 pixels, also give 'pixel_range'."
            )
        values = np.frombuffer(values, sizes[len(values)])
    if values.ndim == 1:
        values = _unflatten(values, name, shape)
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim == 3 and values.shape[-1] > 4 and values.shape[0] in (1, 3, 4):
        values = np.moveaxis(values, 0, -1)
    if values.ndim != 3 or values.shape[-1] > 4 or not values.size:
        raise UnreadableError(
            f"{name} has the shape {list(values.shape)}, which is not a picture's. Store "
            "[height, width] or [height, width, channels], with up to 4 channels."
        )
    check_pixel_count(values.shape[0], values.shape[1], name)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableError(f"{name} has pixels that are null or NaN. Replace or remove it.")
    if values.dtype == bool:
        return values * np.uint8(255)
    return values


def _unflatten(values: np.ndarray, name: str, shape: Shape | None) -> np.ndarray:
    if shape is None:
        raise InputError(f"{name} is a flat list of numbers. {shape_advice(values.size)}")
    if values.size != math.prod(shape):
        raise UnreadableError(
            f"{name} has {values.size} values, but the shape {list(shape)} takes "
            f"{math.prod(shape)}. Correct 'shape'."
        )
    return values.reshape(shape)


def square_shape(count: int) -> list[int] | None:
    shapes = ([math.isqrt(count // depth)] * 2 + [depth] for depth in (3, 1))
    return next((shape for shape in shapes if math.prod(shape) == count > 0), None)


def shape_advice(count: int) -> str:
    example = square_shape(count) or "[height, width, channels]"
    return f"Give the source the pictures' shape, such as shape: {example}."


def extent_of(values: np.ndarray) -> Extent:
    return float(values.min()), float(values.max()), values.dtype.kind


def _holds(pixel_range: PixelRange, least: float, greatest: float) -> bool:
    black, white = pixel_range
    slack = _SLACK * (white - black)
    return black - slack <= least and greatest <= white + slack


def infer_pixel_range(extents: Iterable[Extent], trained: PixelRange | None) -> PixelRange:
    """One range for a whole source: chosen picture by picture, it would brighten the dark ones.

    The training data's comes first, since a few pale pictures also fit a narrower one.
    """
    lows, highs, kinds = zip(*extents, strict=True)
    least, greatest = min(lows), max(highs)
    usual = _USUAL_RANGES[min(kinds)]
    is_own = not any(trained in ranges for ranges in _USUAL_RANGES.values())
    if trained and (is_own or trained in usual) and (trained[1] > 1) == (greatest > 1.1):
        usual = [trained, *usual]
    for pixel_range in usual:
        # Standardised pixels lie just inside 0 to 255, and would come out black.
        if _holds(pixel_range, least, greatest) and (least >= 0 or greatest > 16 or greatest < 1.1):
            return pixel_range
    raise InputError(
        f"The pixels run from {least:g} to {greatest:g}, which is no usual range. Give the source "
        f"the values of black and white, such as pixel_range: [{least:g}, {greatest:g}]."
    )


def to_picture(values: np.ndarray, name: str, pixel_range: PixelRange | None) -> Image.Image:
    """8-bit RGB. Alpha is dropped."""
    values = values[..., :3] if values.shape[-1] >= 3 else values[..., 0]
    if pixel_range is not None or values.dtype != np.uint8:
        black, white = pixel_range = pixel_range or (0, 255)
        least, greatest, _ = extent_of(values)
        if not _holds(pixel_range, least, greatest):
            raise InputError(
                f"{name} has pixels from {least:g} to {greatest:g}, outside {black:g} to "
                f"{white:g}. Give the source the values of black and white as 'pixel_range'."
            )
        scaled = (values.astype(np.float32) - black) * (255 / (white - black))
        values = np.rint(scaled).clip(0, 255).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(values)).convert("RGB")


def _is_one_hot(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all() and (values.sum(axis=-1) == 1).all())


def mask_array(cell: bytes | np.ndarray, name: str, size: tuple[int, int]) -> np.ndarray | None:
    """The stored values; None if `cell` is for Pillow. A flat mask has its picture's `size`."""
    values, pixels = _unwrap(cell, name), math.prod(size)
    if isinstance(values, bytes):
        dtypes = {pixels * np.dtype(dtype).itemsize: dtype for dtype in ("u1", "<u2", "<i4", "<i8")}
        dtype = (dtypes | {3 * pixels: "u1"}).get(len(values))
        if dtype is None or is_image_file(values):
            return None
        values = np.frombuffer(values, dtype)
    if values.ndim == 1 and values.size in (pixels, 3 * pixels):
        values = values.reshape(*size, -1)
    if values.shape == (1, *size):
        values = values[0]
    if values.shape[:2] == size and values.shape[2:] > (1,) and _is_one_hot(values):
        return values.argmax(axis=-1)
    if values.shape[2:] not in ((), (1,), (3,), (4,)) or values.ndim < 2 or not values.size:
        raise UnreadableError(
            f"{name} has the shape {list(values.shape)}, but its picture needs a mask of "
            f"{list(size)}. Store one class number for each pixel."
        )
    return values
