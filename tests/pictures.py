"""Writes tiny data sets whose pictures tell which example they are."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def encode(pixels, format="PNG", **options):
    """The file of a Pillow image or an array."""
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def raw_png(values, depth):
    """A grey or RGB PNG of any bit depth, most of which Pillow cannot write."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width = values.shape[:2]
    bits = (values.astype(np.int64)[..., None] >> np.arange(depth)[::-1]) & 1
    rows = np.packbits(bits.reshape(height, -1), axis=1)
    header = struct.pack(">2I5B", width, height, depth, 2 if values.ndim == 3 else 0, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    )


def write(path, content):
    """Write bytes, or an array as a PNG, making the folders on the way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else encode(content))
    return path


def numbered_scene(number, size=(16, 16), classes=(0, 1), *, unseen=False):
    """Pixels and mask. Red is the number (below 256), green the second class, blue noise.

    An `unseen` scene has other noise, so that it is no copy of a training picture.
    """
    random = np.random.RandomState(number)
    top, left = (random.randint(side // 2) for side in size)
    inside = np.zeros(size, bool)
    inside[top : top + size[0] // 2, left : left + size[1] // 2] = True
    noise = random.randint(256, size=size) ^ unseen
    pixels = np.stack([np.full(size, number), inside * 255, noise], -1)
    return pixels.astype(np.uint8), np.where(inside, classes[1], classes[0]).astype(np.uint8)


def numbers_of(batch):
    """Which numbered scenes a batch of pixels shows, whatever black padding they have."""
    return batch[..., 0].max(axis=(1, 2)).tolist()


def write_mask_folder(root, count, size=(16, 16), classes=(0, 1), *, unseen=False):
    """Numbered scenes as a `mask_folder`; returns the source's keys."""
    for number in range(count):
        pixels, mask = numbered_scene(number, size, classes, unseen=unseen)
        write(root / "images" / f"{number:03}.png", pixels)
        write(root / "masks" / f"{number:03}.png", mask)
    return {"type": "mask_folder", "images": str(root / "images"), "masks": str(root / "masks")}


def write_image_folder(root, count, size=(16, 16), classes=("cat", "dog"), *, unseen=False):
    """Numbered scenes, class by class, as an `image_folder`; returns the source's keys."""
    for number in range(count):
        name = classes[number * len(classes) // count]
        write(root / name / f"{number:03}.png", numbered_scene(number, size, unseen=unseen)[0])
    return {"type": "image_folder", "path": str(root)}


def smooth_photo(size, seed):
    coarse = np.random.RandomState(seed).randint(256, size=(3, 4, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC))


def write_photos(root, count, *, masks):
    """JPEGs of 61 x 83 pixels, in two classes. Returns the source's keys."""
    for number in range(count):
        pixels, folder = smooth_photo((61, 83), number), "images" if masks else "ab"[number % 2]
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / folder / f"{number:03}.jpg")
        if masks:
            mask = np.uint8([0, 0, 1, 255])[pixels[..., 0] // 64]
            write(root / "masks" / f"{number:03}.png", mask)
    if masks:
        return {"type": "mask_folder", "images": f"{root}/images", "masks": f"{root}/masks"}
    return {"type": "image_folder", "path": str(root)}
