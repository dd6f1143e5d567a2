"""Turns a record of any source into an example, in two steps: as it is stored, then as classes."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from dbx_lib.data.decode import rasters
from dbx_lib.data.decode.example import Example
from dbx_lib.data.decode.image_files import (
    Colors,
    decode_image,
    decode_mask,
    decode_reduced_jpeg,
    mask_values,
)
from dbx_lib.data.labels.coding import LabelCoding, count_values, list_values
from dbx_lib.data.labels.index import StoredLabel
from dbx_lib.data.record import Record
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.specs import PixelRange, Size

_MOST_JPEG_VALUES = 24  # more than a mask has classes, and fewer than one blurred edge gives


@dataclass(frozen=True, kw_only=True)
class Stored:
    record: Record  # fetched
    picture: Image.Image | np.ndarray  # upright RGB, or an array that is still to be scaled
    label: StoredLabel | np.ndarray  # the stored values
    size: Size


@dataclass(frozen=True, kw_only=True)
class Decoder:
    coding: LabelCoding
    colors: Colors | None = None
    snap: bool = False
    pixel_range: PixelRange | None = None

    def __call__(self, record: Record) -> Example:
        stored = self.stored(record)
        label = self.coding.code(stored.label, record.label_name)
        return Example(image=self.picture(stored), label=label, size=stored.size)

    def reduced(self, record: Record, needed: Size | None) -> Example:
        """For training: a JPEG with about the detail that is `needed`, and anything else as is."""
        record = record.fetched()
        cell = record.image
        if (
            not isinstance(cell, bytes)
            or cell[:2] != b"\xff\xd8"
            or not rasters.is_image_file(cell)
        ):
            return self(record)
        if (reduced := decode_reduced_jpeg(cell, record.image_name, needed)) is None:
            return self(record)
        image, size = reduced
        label = self._read_label(record, size)
        return Example(
            image=image,
            label=self.coding.code(label, record.label_name),
            size=(image.shape[0], image.shape[1]),
            is_reduced=True,
        )

    def picture(self, stored: Stored) -> Image.Image:
        if isinstance(stored.picture, Image.Image):
            return stored.picture
        return rasters.to_picture(stored.picture, stored.record.image_name, self.pixel_range)

    def stored(self, record: Record) -> Stored:
        record = record.fetched()
        picture = self._read_picture(record)
        if isinstance(picture, np.ndarray):
            size = picture.shape[0], picture.shape[1]
        else:
            size = picture.height, picture.width
        label = self._read_label(record, size)
        return Stored(record=record, picture=picture, label=label, size=size)

    def _read_picture(self, record: Record) -> Image.Image | np.ndarray:
        cell, name = record.image, record.image_name
        assert isinstance(cell, bytes | np.ndarray)
        values = rasters.picture_array(
            cell, name, record.shape, may_be_float=bool(self.pixel_range)
        )
        if values is not None:
            return values
        assert isinstance(cell, bytes)
        try:
            return decode_image(cell, name)
        except UnreadableError as error:
            if rasters.is_image_file(cell) or not rasters.square_shape(len(cell)):
                raise
            advice = rasters.shape_advice(len(cell))
            raise UnreadableError(f"{error} Is it raw pixels? {advice}") from None

    def _read_label(self, record: Record, size: Size) -> StoredLabel | np.ndarray:
        cell, name = record.label, record.label_name
        if isinstance(cell, int | tuple):
            return cell
        assert isinstance(cell, bytes | np.ndarray)
        levels = sorted(self.coding.label_map) if self.snap else None
        if (values := rasters.mask_array(cell, name, size)) is not None:
            mask = mask_values(values, name, self.colors, levels)
        else:
            assert isinstance(cell, bytes)
            mask = decode_mask(cell, name, self.colors, levels)
            if cell.startswith(b"\xff\xd8") and not self.snap:
                self._refuse_blurred(mask, name)
        if mask.shape != size:
            raise UnreadableError(
                f"{record.image_name} is {size[1]}x{size[0]} when upright, but its mask {name} is "
                f"{mask.shape[1]}x{mask.shape[0]}. Each file is turned by its own EXIF "
                "orientation; save the mask at the upright picture's size."
            )
        return mask

    def _refuse_blurred(self, mask: np.ndarray, name: str) -> None:
        values = count_values(mask)[0].tolist()
        unlisted = set(values) - self.coding.label_map.keys()
        if len(unlisted) > _MOST_JPEG_VALUES or None in map(self.coding.class_of, values):
            raise InputError(
                f"{name} is a JPEG, whose compression left it the values {list_values(values)}. "
                "Save the masks as PNG, or give the source snap: true and the true values, such as "
                "label_map: {0: 0, 255: 1}."
            )
