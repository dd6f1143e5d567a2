"""Pictures and masks that are stored as arrays or raw bytes, not as image files."""

import io
import math
import re
import zipfile
import zlib

import numpy as np

from dbx_lib.data.decode.image_files import naming
from dbx_lib.data.decode.masks import is_one_hot
from dbx_lib.data.formats import npz
from dbx_lib.data.record import MAX_RECORD_BYTES, Shape, too_large
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.portable.dicom import is_dicom
from dbx_lib.portable.stored import check_size, has_bands_first

_MOST_GUESSED_BANDS = 32
# Long enough that raw pixels do not match by chance.
_IMAGE_FILE = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff[\xc0-\xfe]\x00|\xff\xd8\xff\xe1..Exif|GIF8[79]a|RIFF....WEBP"
    rb"|II\*\x00|MM\x00\*|II\+\x00\x08\x00|MM\x00\+\x00\x08"
    rb"|BM.{8}..\x00\x00[\x0c\x28\x6c\x7c]\x00\x00\x00",
    re.DOTALL,
)
_MAY_BE_IMAGE_FILE = re.compile(rb"\xff\xd8\xff|P[1-6]\s|....(jP  |ftyp)", re.DOTALL)


def is_image_file(content: bytes) -> bool:
    return bool(_IMAGE_FILE.match(content)) or is_dicom(content)


def _unwrap(cell: bytes | np.ndarray, name: str) -> bytes | np.ndarray:
    """The array in `.npy` or `.npz` bytes, which is what Petastorm's array codecs write."""
    if isinstance(cell, np.ndarray):
        return np.asarray(cell)
    if not cell.startswith((npz.MAGIC, b"PK\x03\x04")):
        return cell
    try:
        if cell.startswith(npz.MAGIC):
            return npz.read_array(io.BytesIO(cell), limit=MAX_RECORD_BYTES)
        with zipfile.ZipFile(io.BytesIO(cell)) as archive:
            (member,) = archive.namelist()
            with archive.open(member) as file:
                return npz.read_array(file, limit=MAX_RECORD_BYTES)
    except OverflowError:
        raise UnreadableError(too_large(name)) from None
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableError(
            f"{name} is not a picture or one array of numbers ({error}). Replace or remove it."
        ) from None


def picture_array(
    cell: bytes | np.ndarray, name: str, shape: Shape | None, *, has_range: bool
) -> np.ndarray | None:
    """The stored values as (height, width, channels); None if `cell` is an image file."""
    values = _unwrap(cell, name)
    if isinstance(values, bytes):
        if shape is None or is_image_file(values):
            return None
        types = ["u1", "<u2", "<f4"] if has_range else ["u1"]
        sizes = {np.dtype(dtype).itemsize * math.prod(shape): dtype for dtype in types}
        if len(values) not in sizes:
            if _MAY_BE_IMAGE_FILE.match(values):
                return None
            raise UnreadableError(
                f"{name} has {len(values)} bytes, but raw pixels of shape {list(shape)} take "
                f"{math.prod(shape)}. Correct 'shape'; for uint16 or float32, also give "
                "'pixel_range'."
            )
        values = np.frombuffer(values, sizes[len(values)])
    if values.ndim == 1:
        values = _unflatten(values, name, shape)
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim != 3 or not values.size:
        raise UnreadableError(
            f"{name} has the shape {list(values.shape)}, which is not a picture's. Store "
            "[height, width] or [height, width, bands]."
        )
    first, middle, last = values.shape
    is_told = shape == values.shape and first not in (1, 3, 4) and middle != last
    if len({*values.shape}) == 3 and min(first, last) > _MOST_GUESSED_BANDS and not is_told:
        raise InputError(
            f"{name} has the shape {list(values.shape)}, whose bands could be first or last. Store "
            "them last and give the source that `shape`, or save it as a TIFF."
        )
    if has_bands_first(values.shape) and not is_told:
        values = np.moveaxis(values, 0, -1)
    with naming(name):
        check_size(*values.shape)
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
    if values.shape[:2] == size and values.shape[2:] > (1,) and is_one_hot(values):
        return values.argmax(axis=-1)
    if values.shape[2:] not in ((), (1,), (3,), (4,)) or values.ndim < 2 or not values.size:
        raise UnreadableError(
            f"{name} has the shape {list(values.shape)}, but its picture needs a mask of "
            f"{list(size)}. Store one class number for each pixel."
        )
    return values
