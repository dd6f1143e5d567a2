"""The formats that examples can come in: a file each, and an entry in `AnySource`."""

from dbx_lib.data.sources.image_folder import ImageFolder
from dbx_lib.data.sources.mask_folder import MaskFolder

AnySource = ImageFolder | MaskFolder
