"""Turns a record of any source into an example, in two steps: as it is stored, then for a batch."""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from dbx_lib.data.decode import rasters
from dbx_lib.data.decode.example import Example
from dbx_lib.data.decode.grids import describe_shift
from dbx_lib.data.decode.image_files import decode_image, decode_reduced_jpeg, naming
from dbx_lib.data.decode.masks import MaskReader, StoredMask
from dbx_lib.data.record import Record, fetch
from dbx_lib.errors import UnreadableError
from dbx_lib.portable.scaling import Pixels, Scaling
from dbx_lib.portable.stored import GeoTag, StoredPicture
from dbx_lib.specs import Size
from dbx_lib.targets import Target
from dbx_lib.targets.index import StoredLabel
from dbx_lib.targets.masks import Mask

Placed = tuple[Any, tuple[GeoTag, ...]]  # a size, and any coordinates


@dataclass(frozen=True, kw_only=True)
class Stored:
    record: Record  # fetched
    picture: StoredPicture
    label: StoredLabel | np.ndarray  # the stored values
    size: Size
    mask: StoredMask | None = None  # as its file has it


@dataclass(frozen=True, kw_only=True)
class Decoder:
    target: Target
    masks: MaskReader = field(default_factory=MaskReader)
    scaling: Scaling = field(default_factory=Scaling)
    has_range: bool = False  # whether the source gives one, so that raw bytes may be deep

    def __call__(self, record: Record) -> Example:
        stored = self.stored(record)
        image, valid = self.pixels(stored)
        label = self.target.code(stored.label, record.label_name)
        if valid is not None and not self.scaling.is_flattening:
            label = self.target.only_where(label, valid)
        example = Example(image=image, label=label, target=self.target, size=stored.size)
        return example.window(0, 0, record.tile_size) if record.tile_size else example

    def reduced(self, record: Record, needed: Size | None) -> Example:
        """For training: a JPEG with about the detail that is `needed`, and anything else as is."""
        record = record.fetched()
        cell = record.image
        if (
            not (isinstance(cell, bytes) and self.scaling.keeps_photos)
            or cell[:2] != b"\xff\xd8"
            or not rasters.is_image_file(cell)
        ):
            return self(record)
        if (reduced := decode_reduced_jpeg(cell, record.image_name, needed)) is None:
            return self(record)
        image, size = reduced
        label, _ = self.read_label(record, size)
        return Example(
            image=image,
            label=self.target.code(label, record.label_name),
            target=self.target,
            size=(image.shape[0], image.shape[1]),
            is_reduced=True,
        )

    def pixels(self, stored: Stored) -> Pixels:
        with naming(stored.record.image_name):
            return self.scaling(stored.picture)

    def stored(self, record: Record) -> Stored:
        record = record.fetched()
        picture = self.read_picture(record)
        size = picture.shape[0], picture.shape[1]
        if record.tile_size:
            return Stored(record=record, picture=picture, label=cast(Any, record.label), size=size)
        label, mask = self.read_label(record, size, picture.georeference)
        return Stored(record=record, picture=picture, label=label, size=size, mask=mask)

    def read_picture(self, record: Record) -> StoredPicture:
        cell, name = fetch(record.image), record.image_name
        if isinstance(cell, StoredPicture):
            return cell
        values = rasters.picture_array(cell, name, record.shape, has_range=self.has_range)
        if values is not None:
            return StoredPicture(values)
        try:
            return decode_image(cell, name, is_literal=self.scaling.is_literal)
        except UnreadableError as error:
            if rasters.is_image_file(cell) or not rasters.square_shape(len(cell)):
                raise
            advice = rasters.shape_advice(len(cell))
            raise UnreadableError(f"{error} Is it raw pixels? {advice}") from None

    def read_label(
        self, record: Record, size: Size, place: tuple[GeoTag, ...] = ()
    ) -> tuple[StoredLabel | np.ndarray, StoredMask | None]:
        """`size` and `place` are the picture's."""
        cell, name = fetch(record.label), record.label_name
        if isinstance(cell, int | tuple):
            return self.target.placed(cell, size, record.image_name), None
        array = rasters.mask_array(cell, name, size)
        mask = self.masks.read(cell, name) if array is None else StoredMask(array)
        values = self.masks.values(mask, name)
        is_jpeg = array is None and cell.startswith(b"\xff\xd8")
        if is_jpeg and not self.masks.snap and isinstance(self.target, Mask):
            self.target.refuse_blurred(values, name)
        self.check_fit(record, (size, place), (values.shape, mask.georeference))
        return values, mask

    def check_fit(self, record: Record, picture: Placed, mask: Placed) -> None:
        (size, place), (own, own_place) = picture, mask
        if own != size:
            raise UnreadableError(
                f"{record.image_name} is {size[1]}x{size[0]} when upright, but its mask "
                f"{record.label_name} is {own[1]}x{own[0]}. Each file is turned by its own EXIF "
                "orientation; save the mask at the upright picture's size."
            )
        if not self.masks.is_literal and (shift := describe_shift(place, own_place, size)):
            raise UnreadableError(f"{record.label_name} {shift}")
