"""One DICOM picture through pydicom, in the units of its modality, with higher values brighter."""

import importlib.util
import io
from typing import TYPE_CHECKING

import numpy as np

from .stored import PictureError, SettingError, StoredPicture, check_size

if TYPE_CHECKING:
    from pydicom import Dataset


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def read_dicom(content: bytes) -> StoredPicture:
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
    decoder = pixels.get_decoder(syntax := scan.file_meta.TransferSyntaxUID)
    if not decoder.is_available:
        raise SettingError(
            f"is compressed as {syntax.name}. Install one of pydicom's decoders for that: "
            f"{'; '.join(decoder.missing_dependencies)}."
        )
    values = scan.pixel_array
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return StoredPicture(pixels.apply_color_lut(values, scan))
    if scan.PhotometricInterpretation == "MONOCHROME1":  # mirrored within the stored range
        ends = -1 if scan.PixelRepresentation else (1 << scan.BitsStored) - 1
        values = values.dtype.type(ends) - values
    rescaled = pixels.apply_modality_lut(values, _rescale_of(scan))
    if not np.array_equal(rescaled, values):
        values = rescaled.astype(np.float32)
    return StoredPicture(np.atleast_3d(values))


def _rescale_of(scan: "Dataset") -> "Dataset":
    """The enhanced kinds of DICOM keep it in a group."""
    for key in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in scan.get(key, ()):
            for found in group.get("PixelValueTransformationSequence", ()):
                return found
    return scan
