"""Masks as whole numbers, with what their files say: palette, no-data, transparency and place."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from dbx_lib.data.decode.image_files import naming
from dbx_lib.errors import InputError
from dbx_lib.portable import reading, tiff
from dbx_lib.portable.stored import GeoTag, StoredPicture, differs_from
from dbx_lib.targets.index import NO_DATA

# Pillow stretches these grey depths to 0-255 for display; a mask's numbers must not change.
_GREY_STRETCH = {"L;2": 85, "L;4": 17}
_GREYS = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 3, axis=1)

Colour = tuple[int, ...]
Colors = Sequence[Colour]
Palette = Mapping[int, Colour]  # by index
Levels = Sequence[int] | None  # to snap a mask's values to; with colours, to those instead


@dataclass(frozen=True, eq=False)
class StoredMask:
    values: np.ndarray  # with or without bands
    no_data: float | None = None
    valid: np.ndarray | None = None
    georeference: tuple[GeoTag, ...] = ()
    colours: np.ndarray | None = None  # how each value looks, in a file of one band
    is_indexed: bool = False  # whether those are a palette's, and not greys

    @classmethod
    def of_tiff(cls, picture: StoredPicture, palette: np.ndarray | None) -> "StoredMask":
        values, valid = picture.array(), picture.valid
        # GDAL calls any fourth band alpha, even that of a one-hot mask.
        if (
            picture.has_alpha
            and picture.georeference
            and (values.shape[2] == 2 or values.max() > 1)
        ):
            valid = values[..., -1] > 0
        if picture.has_alpha and values.shape[2] == 2:
            values = values[..., :1]
        greys = _GREYS if values.dtype == np.uint8 else None
        colours = None if values.shape[2] > 1 else greys if palette is None else palette
        is_indexed = colours is not None and palette is not None
        return cls(values, picture.no_data, valid, picture.georeference, colours, is_indexed)


def read_mask(
    content: bytes, name: str, *, in_colour: bool, is_literal: bool = False
) -> StoredMask:
    """Palette indices, grey levels or colours. `in_colour` applies any palette."""
    with naming(name), reading.decoding():
        if file := reading.open_tiff(content, as_mask=not in_colour):
            return StoredMask.of_tiff(file.read(indices=not in_colour), file.palette)
        layout = reading.layout_of(image := reading.open_image(content))
        no_data = getattr(image, "tag_v2", {}).get(tiff.NO_DATA_TAG)
        image = reading.upright(image)
        if image.mode in ("LA", "RGBA") and not is_literal:
            image = _with_shape_shown(image)
        values = np.asarray(image.convert("RGB") if in_colour else image)
        mask = StoredMask(values, None if no_data is None else float(no_data))
    if in_colour:
        return mask
    if values.ndim == 3 and ";16" in layout:
        # Pillow keeps only the high byte, which would make every class 0.
        raise InputError(f"{name} has several 16-bit channels. Save it as a grey picture.")
    values = values[..., 0] if image.mode in ("LA", "PA") else values
    if image.mode in ("P", "PA"):
        palette = np.reshape(np.array(image.getpalette() or [], np.uint8), (-1, 3))
        return replace(mask, values=values, colours=palette, is_indexed=True)
    step = next((n for key, n in _GREY_STRETCH.items() if layout.lstrip("('").startswith(key)), 1)
    greys = _GREYS[:: 255 if image.mode == "1" else step] if image.mode in ("1", "L") else None
    return replace(mask, values=values // step if step > 1 else values, colours=greys)


def _with_shape_shown(image: Image.Image) -> Image.Image:
    """A mask of one colour may have its shape in its transparency. Then the rest is black."""
    pixels = np.array(image)
    colours, alpha = pixels[..., :-1], pixels[..., -1]
    if alpha.min() == alpha.max() > 0 or (colours != colours[0, 0]).any():
        return image
    is_drawn = alpha > alpha.max() // 2
    colours[:] = np.where(is_drawn[..., None], colours[0, 0] if colours.any() else 255, 0)
    return Image.fromarray(pixels)


@dataclass(frozen=True, kw_only=True)
class MaskReader:
    """Applies a source's keys to its masks."""

    colors: Colors | None = None
    snap: bool = False
    listed: Collection[int] = ()  # `label_map` has these, so they mean a label whatever a file says
    palette: Palette = field(default_factory=dict)  # of the training masks
    is_literal: bool = False

    def read(self, content: bytes, name: str) -> StoredMask:
        return read_mask(content, name, in_colour=bool(self.colors), is_literal=self.is_literal)

    def values(self, mask: StoredMask, name: str) -> np.ndarray:
        """(height, width), with `NO_DATA` where the file hides a pixel."""
        levels = sorted(self.listed) if self.snap else None
        if self.is_literal:
            return mask_values(mask.values, name, self.colors, levels)
        if (valid := self._valid(mask)) is None or valid.all():
            values = mask_values(mask.values, name, self.colors, levels)
        else:
            values = np.full(valid.shape, NO_DATA, np.int32)
            if valid.any():
                values[valid] = mask_values(mask.values[valid][None], name, self.colors, levels)[0]
        if mask.is_indexed and mask.colours is not None:
            self._check_palette(values, mask.colours.tolist(), name)
        return values

    def _valid(self, mask: StoredMask) -> np.ndarray | None:
        blank = mask.no_data
        if blank is None or ((blank,) * 3 in self.colors if self.colors else blank in self.listed):
            return mask.valid
        has_data = np.atleast_3d(differs_from(mask.values, blank)).any(axis=-1)
        return has_data if mask.valid is None else has_data & mask.valid

    def _check_palette(self, values: np.ndarray, own: list[list[int]], name: str) -> None:
        for index, colour in self.palette.items():
            is_odd = index < len(own) and tuple(own[index]) != colour and index not in self.listed
            if is_odd and (values == index).any():
                raise unlike_palettes(
                    f"{name} shows the label {index} as {own[index]}, and other masks as "
                    f"{list(colour)}",
                    [*self.palette.values(), tuple(own[index])],
                )


def unlike_palettes(finding: str, colours: Colors) -> InputError:
    listed = [list(colour) for colour in sorted({*colours})]
    return InputError(
        f"{finding}. If the colours mean the classes, give each source those, such as colors: "
        f"{listed[:32]}. If the stored numbers do, list them all in label_map."
    )


def decode_mask(content: bytes, name: str, colors: Colors | None = None) -> np.ndarray:
    reader = MaskReader(colors=colors)
    return reader.values(reader.read(content, name), name)


def mask_values(
    values: np.ndarray, name: str, colors: Colors | None, levels: Levels = None
) -> np.ndarray:
    """Whole numbers, (height, width), from an array that may have channels."""
    if levels is not None:
        bands = np.atleast_3d(values) * np.float32(255 if values.dtype == bool else 1)
        bands = bands[..., :3] if bands.shape[-1] >= 3 else bands[..., :1]
        places = _nearest(bands, np.array(colors) if colors else np.array(levels)[:, None])
        return places if colors else np.array(levels)[places]
    if values.ndim == 3:
        if values.shape[-1] > 1 and not colors and is_one_hot(values):
            return values.argmax(axis=-1)
        if values.shape[-1] not in (1, 3, 4):
            raise InputError(
                f"{name} has {values.shape[-1]} bands. Store one class for each pixel."
            )
        bands = values[..., :3] if values.shape[-1] >= 3 else values[..., :1]
        if colors and bands.shape[-1] == 1:
            bands = np.repeat(bands * (255 if bands.dtype == bool else 1), 3, axis=-1)
        if colors and bands.shape[-1] == 3:
            return _look_up_colors(bands, colors, name)
        if (bands[..., 1:] != bands[..., :1]).any():
            raise InputError(
                f"{name} is a colour mask. List the classes' colours in order in the source, "
                "such as colors: [[0, 0, 0], [128, 0, 0]]."
            )
        values = bands[..., 0]
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == np.round(values))).all():
            raise InputError(f"{name} holds fractions or NaN. Save masks as whole class numbers.")
        values = values.astype(np.int32)
    return np.where(values, 1, 0).astype(np.uint8) if values.dtype == bool else values


def is_one_hot(values: np.ndarray) -> bool:
    if values.max() > 1:  # the quick answer for colours
        return False
    return bool(((values == 0) | (values == 1)).all() and (values.sum(axis=-1) == 1).all())


def _nearest(bands: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """One choice at a time, so that memory does not grow with their number."""
    least, places = (
        np.full(bands.shape[:2], np.inf, np.float32),
        np.zeros(bands.shape[:2], np.int32),
    )
    for place, choice in enumerate(choices.astype(np.float32)):
        distances = np.square(bands - choice).sum(axis=-1)
        places[distances < least] = place
        least = np.minimum(least, distances)
    return places


def _look_up_colors(pixels: np.ndarray, colors: Colors, name: str) -> np.ndarray:
    weights = np.array([1 << 16, 1 << 8, 1])
    packed, known = pixels @ weights, np.array(colors) @ weights
    order = np.argsort(known)
    places = order[np.searchsorted(known[order], packed).clip(max=len(known) - 1)]
    if (unknown := known[places] != packed).any():
        raise InputError(
            f"{name} has the colour {pixels[unknown][0].tolist()}, which 'colors' does not list. "
            "Add it. For masks that were smoothed or saved as JPEG, give the source snap: true."
        )
    return places
