"""Writes pictures of any depth and bands, as the usual programs save them."""

import io

import cv2
import numpy as np
import pydicom
import tifffile

from tests.pictures import write

TRANSFORM = (10.0, 0.0, 500_000.0, 0.0, -10.0, 4_600_000.0)


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def by_opencv(values, suffix=".png"):
    return cv2.imencode(suffix, values[..., ::-1] if values.ndim == 3 else values)[1].tobytes()


def by_gdal(values, valid=None, driver="GTiff", transform=TRANSFORM, then=None, **options):
    """Placed in UTM zone 33; `then` gets the open file. Only the stack dbr15 has rasterio."""
    import rasterio

    planes = np.moveaxis(np.atleast_3d(values), -1, 0)
    about = dict(zip(("count", "height", "width"), planes.shape, strict=True), dtype=values.dtype)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(*transform)}
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.MemoryFile() as memory:
        with memory.open(driver=driver, **about, **place, **options) as file:
            file.write(planes)
            if then:
                then(file)
            if valid is not None:
                file.write_mask(valid)
        return memory.read()


def dicom(values, kind="MONOCHROME2", bits=12, compression=None, **elements):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, kind, bits)
    scan.update(elements)
    if compression:
        scan.compress(compression)
    scan.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def land(seed, size, bands=5):
    """12-bit values and a mask. Only the last band shows the second class."""
    random = np.random.RandomState(seed)
    coarse = random.rand(size[0] // 12 + 2, size[1] // 12 + 2).astype(np.float32)
    mask = (cv2.resize(coarse, size[::-1]) > 0.5).astype(np.uint8)
    values = random.randint(1, 1000, (*size, bands))
    values[..., -1] += 3000 * mask.astype(int)
    return values.astype(np.uint16), mask


def write_scenes(root, sizes, save=tiff, suffix="tif", bands=5, **options):
    """Returns the source's keys."""
    for number, size in enumerate(sizes):
        values, mask = land(number, size, bands)
        write(root / "images" / f"{number}.{suffix}", save(values, **options))
        write(root / "masks" / f"{number}.png", mask)
    return {"type": "mask_folder", "images": f"{root}/images", "masks": f"{root}/masks"}
