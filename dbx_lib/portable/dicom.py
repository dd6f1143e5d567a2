"""One DICOM picture through pydicom, in the units of its modality, with higher values brighter."""

import contextlib
import functools
import importlib.util
import io
from typing import TYPE_CHECKING, Any

import numpy as np

from .stored import PictureError, SettingError, StoredPicture, Units, check_size

if TYPE_CHECKING:
    from pydicom import Dataset

# These measure an amount, which more bits only make room for. Other values are shares of white.
_MEASURING = ("CT", "MR", "PT", "NM", "RTDOSE")
# By transfer syntax, the codec of imagecodecs. pydicom's own choices would replace a runtime's
# Pillow or NumPy.
_CODECS = {
    f"1.2.840.10008.1.2.4.{number}": codec
    for codec, numbers in {
        "jpeg8": (50, 51, 57, 70),
        "jpegls": (80, 81),
        "jpeg2k": (90, 91, 201, 202, 203),
    }.items()
    for number in numbers
}
DECODER_DEPENDENCIES = dict.fromkeys(_CODECS, ("imagecodecs",))  # pydicom asks a plugin for this


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def read_dicom(content: bytes, *, is_literal: bool = False) -> StoredPicture:
    """`is_literal` is for the runs that `Scaling.is_literal` describes."""
    if not importlib.util.find_spec("pydicom"):
        raise SettingError("is a DICOM file, which needs pydicom. Install dbx-lib[dicom].")
    import pydicom
    from pydicom import pixels

    scan = pydicom.dcmread(io.BytesIO(content))
    if "Rows" not in scan:
        raise PictureError("is a DICOM file without a picture. Move or remove it.")
    if (frames := int(scan.get("NumberOfFrames") or 1)) > 1:
        raise PictureError(f"is a DICOM file of {frames} frames. Save each as a file of its own.")
    check_size(scan.Rows, scan.Columns, scan.SamplesPerPixel, 4)
    stored, rescale = _decode(scan), _rescale_of(scan)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return StoredPicture(pixels.apply_color_lut(stored, scan))
    table = next(iter(rescale.get("ModalityLUTSequence", ())), None)
    bits, values = int(table.LUTDescriptor[2] if table else scan.get("BitsStored", 0)), stored
    is_inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    # A table need not be straight, so it comes first. Around a rescale the order does not matter.
    mirrors_last = is_inverted and table is not None and not is_literal
    if is_inverted and not mirrors_last:
        ends = -1 if scan.PixelRepresentation else (1 << scan.BitsStored) - 1
        values = values.dtype.type(ends) - values
    rescaled = pixels.apply_modality_lut(values, rescale)
    if mirrors_last:
        rescaled = (1 << bits) - 1.0 - rescaled
    is_rescaled = not np.array_equal(rescaled, values)
    is_share = bool(table) or not (is_rescaled or stored.dtype.kind != "u")
    is_share &= bits > 8 and scan.get("Modality") not in _MEASURING
    return StoredPicture(
        np.atleast_3d(rescaled.astype(np.float32) if is_rescaled else values),
        valid=None if is_literal else _without_padding(stored, scan),
        units=Units.of_depth(bits) if is_share else None,
    )


def _rescale_of(scan: "Dataset") -> "Dataset":
    """The enhanced kinds of DICOM keep it in a group."""
    for key in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in scan.get(key, ()):
            for found in group.get("PixelValueTransformationSequence", ()):
                return found
    return scan


def _without_padding(stored: np.ndarray, scan: "Dataset") -> np.ndarray | None:
    given = (scan.get(key) for key in ("PixelPaddingValue", "PixelPaddingRangeLimit"))
    # Through the pixels' type, since some writers store -2000 as the unsigned 63536.
    ends = np.array([end for end in given if isinstance(end, int)], np.int64).astype(stored.dtype)
    if not ends.size or stored.ndim != 2:
        return None
    return (stored < ends.min()) | (stored > ends.max())


def _decode(scan: "Dataset") -> np.ndarray:
    if not (decoder := _decoder_for(syntax := scan.file_meta.TransferSyntaxUID)).is_available:
        raise SettingError(
            f"is compressed as {syntax.name}. Install dbx-lib[dicom], or one of pydicom's decoders "
            f"for that: {'; '.join(decoder.missing_dependencies)}."
        )
    return scan.pixel_array


@functools.cache
def _decoder_for(syntax: str) -> Any:
    from pydicom import pixels

    decoder = pixels.get_decoder(syntax)
    if syntax in _CODECS:
        with contextlib.suppress(ValueError):  # another thread was quicker
            decoder.add_plugin(__name__, (__name__, decode_frame.__name__))
    return decoder


def is_available(syntax: str) -> bool:
    """This and `decode_frame` make the module a plugin of pydicom."""
    return syntax in _CODECS and bool(importlib.util.find_spec("imagecodecs"))


def decode_frame(content: bytes, runner: Any) -> bytes:
    import imagecodecs

    codec, options = _CODECS[runner.transfer_syntax], {}
    if codec == "jpeg8" and runner.samples_per_pixel == 3:  # pydicom converts the colours itself
        options = {"colorspace": "YCbCr", "outcolorspace": "YCbCr"}
    values = getattr(imagecodecs, f"{codec}_decode")(content, **options)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
        runner.set_option("photometric_interpretation", "RGB")
    return bytes(values.tobytes())
