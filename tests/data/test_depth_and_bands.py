"""Every level and every chosen band reaches the model, however the picture was saved."""

import io
import sys
from random import Random

import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dbx_lib
from dbx_lib.config.schema import convert
from dbx_lib.data.augment import Augmentation, augment
from dbx_lib.data.augment.policies import OPERATIONS
from dbx_lib.data.decode.example import Example
from dbx_lib.data.decode.image_files import decode_image
from dbx_lib.data.decode.masks import decode_mask
from dbx_lib.errors import InputError, UnreadableError
from dbx_lib.portable import tiff as tiff_reader
from dbx_lib.portable.scaling import Scaling
from dbx_lib.targets.masks import Mask
from tests import formats
from tests.data.test_decoding import STORED
from tests.deep_pictures import by_gdal, by_opencv, dicom, npy, tiff
from tests.pictures import encode, raw_png, smooth_photo, write
from tests.release.batches import AUGMENTATIONS
from tests.splits import pixels_of

LEVELS = np.arange(4096, dtype=np.uint16).reshape(64, 64)
GREY, COLOUR = LEVELS[:40, :52], np.stack([LEVELS, LEVELS.T, 4095 - LEVELS], -1)[:40, :52]
MANY = np.random.RandomState(0).randint(4096, size=(40, 52, 13)).astype(np.uint16)
PHOTO = smooth_photo((40, 52), 0)
PLANES = {"photometric": "minisblack", "planarconfig": "separate"}


def planes(values):
    return np.moveaxis(values, -1, 0)


def page_by_page(pages):
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        for page in pages:
            writer.write(page)
    return buffer.getvalue()


def rescaled_in_a_group(values):
    group, rescale = pydicom.Dataset(), pydicom.Dataset()
    rescale.RescaleSlope, rescale.RescaleIntercept = 1, -1024
    group.PixelValueTransformationSequence = [rescale]
    return dicom(np.uint16(values + 1024), SharedFunctionalGroupsSequence=[group])


JPEG_2000 = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
WRITERS = {
    "Pillow PNG": (GREY, encode),
    "Pillow TIFF": (GREY, lambda v: encode(v, "TIFF", compression="tiff_lzw")),
    "Pillow float": (GREY / np.float32(7), lambda v: encode(v, "TIFF")),
    "Pillow int32": (GREY.astype(np.int32) - 9, lambda v: encode(v, "TIFF")),
    "OpenCV grey": (GREY, by_opencv),
    "OpenCV PNG": (COLOUR, by_opencv),
    "OpenCV TIFF": (COLOUR, lambda v: by_opencv(v, ".tif")),
    "OpenCV PPM": (COLOUR, lambda v: by_opencv(v, ".ppm")),
    "big-endian": (COLOUR, lambda v: tiff(v, byteorder=">")),
    "big-endian float": (GREY / 3, lambda v: tiff(v, byteorder=">", compression="zlib")),
    "BigTIFF, tiled": (MANY, lambda v: tiff(planes(v), bigtiff=True, tile=(16, 32), **PLANES)),
    "planes": (MANY, lambda v: tiff(planes(v), **PLANES)),
    "pages": (MANY, lambda v: tiff(planes(v))),
    "a page for each row": (MANY, tiff),
    "one page at a time": (MANY[..., :5], lambda v: page_by_page(planes(v))),
    "two bands": (MANY[..., :2], tiff),
    "ImageJ": (MANY, lambda v: tiff(planes(v), imagej=True)),
    "white is zero": (GREY, lambda v: tiff(65535 - v, photometric="miniswhite")),
    "signed": (GREY.astype(np.int16) - 999, lambda v: tiff(v, compression="zstd")),
    "DICOM": (GREY, dicom),
    "DICOM, inverted": (GREY, lambda v: dicom(4095 - v, "MONOCHROME1")),
    "DICOM, run lengths": (GREY, lambda v: dicom(v, compression=pydicom.uid.RLELossless)),
    "DICOM, enhanced": (GREY - 1024.0, rescaled_in_a_group),
    "DICOM, colour": (PHOTO, lambda v: dicom(v, "RGB", 8)),
    "DICOM, rescaled": (
        GREY / 2 - 1024,
        lambda v: dicom(GREY, RescaleSlope=0.5, RescaleIntercept=-1024),
    ),
    "DICOM, signed and inverted": (
        GREY.astype(np.int16) - 2048,
        lambda v: dicom(-1 - v, "MONOCHROME1"),
    ),
}
BY_GDAL = {
    "strips": (MANY, {}),
    "12 bits, packed": (COLOUR, {"nbits": 12}),
    "planes": (MANY, {"interleave": "band", "compress": "deflate", "predictor": 2}),
    "tiles": (MANY / np.float32(9), {"tiled": True, "blockxsize": 16, "blockysize": 16}),
    "floats": (COLOUR / np.float32(9), {"compress": "lzw", "predictor": 3}),
    "infrared as alpha": (MANY[..., :4].astype(np.uint8), {}),
    "cloud-optimised": (MANY, {"driver": "COG", "blocksize": 16}),
    "JPEG 2000": (COLOUR, JPEG_2000),
    "JPEG 2000, 12 bits": (COLOUR[..., :1], JPEG_2000 | {"nbits": 12}),
    "JPEG 2000, signed": (MANY[..., :2].astype(np.int16) - 99, JPEG_2000),
}


@pytest.mark.short
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_gives_the_values_that_were_saved(writer):
    values, save = WRITERS[writer]
    np.testing.assert_array_equal(decode_image(save(values), "a").array(), np.atleast_3d(values))


@pytest.mark.parametrize("layout", BY_GDAL)
def test_a_geotiff_gives_the_values_that_gdal_saved(layout):
    values, options = BY_GDAL[layout]
    picture = decode_image(by_gdal(values, **options), "a")
    np.testing.assert_array_equal(picture.array(), values)
    assert picture.lost is None


@pytest.mark.short
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw", "packbits"])
def test_an_8_bit_tiff_keeps_the_pixels_that_pillow_gives(mode, compression):
    image = Image.fromarray(PHOTO).convert(mode)
    found = pixels_of(encode(image, "TIFF", compression=compression))
    assert found.dtype == np.uint8
    np.testing.assert_array_equal(found, image.convert("RGB"))


@pytest.mark.parametrize("orientation", STORED)
def test_deep_pictures_are_turned_upright(orientation):
    stored = np.ascontiguousarray(STORED[orientation](COLOUR))
    content = tiff(stored, extratags=[(274, "H", 1, orientation)])
    np.testing.assert_array_equal(decode_image(content, "a").array(), COLOUR)


@given(
    st.sampled_from([{}, {"tile": (16, 32)}, {"rowsperstrip": 7}]),
    st.sampled_from([None, "lzw"]),
    st.booleans(),
    st.lists(st.integers(0, 40), min_size=2, max_size=2, unique=True).map(sorted),
    st.lists(st.integers(0, 52), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_a_window_is_that_part_of_the_whole(layout, compression, is_planar, rows, columns):
    arrangement = PLANES if is_planar else PLANES | {"planarconfig": "contig"}
    values = planes(MANY) if is_planar else MANY
    file = tiff_reader.Tiff(
        io.BytesIO(tiff(values, compression=compression, **layout, **arrangement))
    )
    assert file.reads_windows
    found = file.read((range(*rows), range(*columns))).array()
    np.testing.assert_array_equal(found, MANY[slice(*rows), slice(*columns)])


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i8", "f4", "f8"])
def test_a_tiff_mask_of_any_type_gives_its_numbers(dtype):
    np.testing.assert_array_equal(decode_mask(tiff((GREY % 5).astype(dtype)), "a"), GREY % 5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (dicom(np.stack([GREY] * 5)), "is a DICOM file of 5 frames"),
        (dicom(GREY)[:-500], "cannot be decoded"),
        (tiff(MANY, compression="zlib", **PLANES)[:-3000], "cannot be decoded"),
        (b"II*\0" + bytes(20), "cannot be decoded"),
        (tiff(np.zeros((1025, 2, 2), "u1"), **PLANES), "has 1,025 bands"),
        (tiff(GREY * 1j), "holds complex"),
    ],
    ids=["frames", "cut DICOM", "cut TIFF", "no TIFF", "bands", "complex"],
)
def test_what_cannot_be_read_is_refused_by_name(content, message):
    with pytest.raises(UnreadableError, match=f"scan {message}"):
        decode_image(content, "scan")


def test_masks_of_few_bits_or_two_bands_are_not_misread():
    classes = np.uint8(GREY % 3)
    np.testing.assert_array_equal(decode_mask(by_gdal(classes, nbits=2), "a"), classes)
    one_hot = np.uint8(np.dstack([classes == 0, classes > 0]))
    np.testing.assert_array_equal(decode_mask(by_gdal(one_hot), "a"), classes > 0)
    with pytest.raises(InputError, match="a has 2 bands"):
        decode_mask(by_gdal(one_hot * 255), "a")


def test_no_data_is_found_in_a_palette_but_not_in_infrared():
    indices, white = np.uint8(GREY % 2 * 255), np.full((3, 256), 65535, np.uint16)
    content = tiff(indices, colormap=white, extratags=[(42113, "s", 0, "255")])
    np.testing.assert_array_equal(Scaling()(decode_image(content, "a")).valid, indices == 0)
    water = decode_image(by_gdal(np.dstack([PHOTO, np.zeros_like(indices)])), "a")
    assert Scaling(bands=(1, 2, 3), stored_bands=4)(water).valid is None


def test_an_older_run_goes_on_reading_as_it_did():
    assert (pixels_of(tiff(planes(MANY)), is_flattening=True) == MANY[..., :1] >> 8).all()
    assert (
        pixels_of(npy(np.uint8(MANY[..., :4])), is_flattening=True) == np.uint8(MANY[..., :3])
    ).all()


def test_without_the_readers_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(tiff_reader, "has_reader", lambda: False)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    for content, extra in ((tiff(planes(MANY), **PLANES), "tiff"), (DICOM, "dicom")):
        with pytest.raises(InputError, match=rf"dbx-lib\[{extra}\]"):
            decode_image(content, "a")
    np.testing.assert_array_equal(decode_image(tiff(GREY), "a").array()[..., 0], GREY)
    assert "dbx-lib[tiff]" in decode_image(tiff(COLOUR), "a").lost


DICOM = dicom(GREY)


def source_of(root, contents, kind="image_folder", suffix="tif"):
    if kind == "image_folder":
        for number, content in enumerate(contents):
            write(root / "data" / "ab"[number * 2 // len(contents)] / f"{number}.{suffix}", content)
        return {"type": kind, "path": str(root / "data")}
    rows = [{"image": content, "label": n % 2} for n, content in enumerate(contents)]
    formats.write_records(root / "data", rows)
    return {"type": kind, "path": str(root / "data")}


def loaded(source, size=(40, 52), **keys):
    dataset = dbx_lib.data.load(source, image_size=size, global_batch_size=2, **keys)
    return np.concatenate([images for images, _ in dataset.as_numpy_iterator()])


def checked(source, **keys):
    plain = {"task": "classification", "model": "resnet18", "image_size": [40, 52], "epochs": 1}
    return dbx_lib.check(
        plain | {"optimizer": "sgd", "global_batch_size": 2, "train_data": source} | keys
    )


@pytest.mark.usefixtures("in_process")
class TestThroughTheLoader:
    @pytest.mark.parametrize("kind", ["image_folder", "tfrecord"])
    @pytest.mark.parametrize("save", [encode, tiff, lambda v: dicom(v, bits=16), npy])
    def test_12_bits_need_a_range_and_then_keep_every_level(self, tmp_path, save, kind):
        source = source_of(tmp_path, [save(LEVELS)] * 2, kind, "npy" if save is npy else "x")
        with pytest.raises(InputError, match=r"pixel_range: \[0, 4095\]"):
            loaded(source, 64)
        source["pixel_range"] = [0, 4095]
        for keys in ({}, {"training": True, "loader": {"cache": "memory"}}):
            pixels = loaded(source, 64, **keys)[0]
            np.testing.assert_allclose(pixels, np.dstack([LEVELS] * 3) / 4095 * 255, atol=1e-4)

    @pytest.mark.parametrize(
        "save",
        [
            lambda p: tiff(p / np.float32(255), photometric="rgb"),
            lambda p: tiff(p.astype(np.int32), photometric="rgb"),
            lambda p: tiff(p / 255, photometric="rgb"),
            lambda p: raw_png(p.astype(int) * 257, 16),
        ],
    )
    def test_a_usual_range_gives_the_8_bit_picture(self, tmp_path, save):
        np.testing.assert_allclose(
            loaded(source_of(tmp_path, [save(PHOTO)] * 2))[0], PHOTO, atol=1e-3
        )
        np.testing.assert_array_equal(pixels_of(save(PHOTO)), PHOTO)  # for a run on 8 bits

    @pytest.mark.parametrize(
        ("count", "save"),
        [
            (4, tiff),
            (13, lambda v: tiff(planes(v), **PLANES)),
            (2, npy),
            (6, lambda v: npy(planes(v))),
        ],
    )
    def test_other_bands_than_rgb_need_the_key(self, tmp_path, count, save):
        values = MANY[..., :count]
        source = source_of(tmp_path, [save(values)] * 2, "tfrecord") | {"pixel_range": [0, 4095]}
        with pytest.raises(InputError, match=f"has {count} bands.*`bands`"):
            loaded(source)
        assert "`bands`" in checked(source).errors[0]
        for bands, expected in (("all", values), ([2, 1], values[..., [1, 0]])):
            np.testing.assert_allclose(
                loaded(source, bands=bands)[0], expected / 4095 * 255, atol=1e-4
            )
        with pytest.raises(InputError, match=f"has {count} band.*asks for 14"):
            loaded(source, bands=[14])

    def test_only_a_dropped_band_that_holds_something_is_mentioned(self, tmp_path):
        opaque = np.dstack([PHOTO, np.full((40, 52), 255, np.uint8)])
        faint = np.uint8(np.where(np.indices((40, 52))[0] < 5, 90, 255))
        for save in (encode, tiff):
            assert not checked(source_of(tmp_path, [save(opaque)] * 2)).warnings
        report = checked(source_of(tmp_path, [tiff(np.dstack([PHOTO, faint]))] * 2))
        (warning,) = report.warnings
        assert report.ok and "bands: all" in warning and "2 example(s)" in warning

    def test_each_band_may_have_its_range(self, tmp_path):
        source = source_of(tmp_path, [tiff(MANY)] * 2)
        expected = np.dstack([MANY[..., 4] / 5000, MANY[..., 0] / 2000]).clip(0, 1) * 255
        for ranges in ([[0, 5000], [0, 2000]], [[0, 2000], *[[0, 5000]] * 12]):
            found = loaded(source | {"pixel_range": ranges}, bands=[5, 1])
            np.testing.assert_allclose(found[0], expected, atol=1e-4)
        report = checked(source | {"pixel_range": ranges}, bands=[5, 1], augment=["color_jitter"])
        assert "of the values of band 1" in report.warnings[0]
        assert "saturation and hue" in report.warnings[1]
        with pytest.raises(InputError, match="has 3 pairs, but the model gets 2"):
            loaded(source | {"pixel_range": [[0, 1]] * 3}, bands=[5, 1])

    def test_auto_is_measured_on_the_training_data_alone(self, tmp_path):
        values = np.where(LEVELS < 2000, np.float32("nan"), LEVELS)
        source = source_of(tmp_path / "train", [tiff(values)] * 4) | {"pixel_range": "auto"}
        train = dbx_lib.data.load(source, image_size=64, global_batch_size=2, bands="all")
        (images, _), *_ = train.as_numpy_iterator()
        expected = np.nan_to_num((values - 2000) / 2095 * 255)
        np.testing.assert_allclose(images[0, ..., 0], expected, atol=2)
        pale = source_of(tmp_path / "pale", [tiff(LEVELS // 8 + 3000)] * 2)
        for own in (pale, pale | {"pixel_range": "auto"}):
            found = loaded(own, 64, bands="all", classes_from=train)
            assert 115 < found.min() < found.max() < 190

    def test_an_outlier_does_not_change_the_range_of_another_split(self, tmp_path):
        radar = np.float32(LEVELS / 8000)
        radar[0, 0] = 120
        source = source_of(tmp_path, [tiff(radar)] * 2)
        train = dbx_lib.data.load(
            source | {"pixel_range": "auto"}, image_size=64, global_batch_size=2
        )
        np.testing.assert_array_equal(loaded(source, 64, classes_from=train), next(iter(train))[0])

    def test_an_array_whose_bands_could_be_at_either_end_needs_its_shape(self):
        source = {"type": "arrays", "images": np.ones((2, 40, 52, 60), "u1"), "labels": [0, 1]}
        with pytest.raises(InputError, match="could be first or last"):
            loaded(source, bands="all")
        assert loaded(source | {"shape": [40, 52, 60]}, bands="all").shape == (2, 40, 52, 60)

    def test_check_tells_of_flat_pictures_and_further_pages(self, tmp_path):
        source = source_of(tmp_path / "flat", [encode(GREY)] * 2) | {"pixel_range": [0, 65535]}
        assert "nearly flat" in checked(source).warnings[0]
        pages = source_of(tmp_path / "pages", [tiff(np.stack([PHOTO] * 2))] * 2)
        assert "only the first is used" in checked(pages).warnings[0]

    @pytest.mark.parametrize("resize", [None, (20, 26)])
    def test_packing_keeps_depth_bands_and_the_measured_range(self, tmp_path, resize):
        source = {"type": "arrays", "images": np.stack([MANY, MANY // 2]), "labels": [0, 1]}
        source["pixel_range"] = "auto"
        keys = {"task": "classification", "model": "resnet18", "image_size": 8, "epochs": 1}
        keys |= {"optimizer": "sgd", "global_batch_size": 2, "bands": [13, 2]}
        packed = dbx_lib.pack(keys | {"train_data": source}, tmp_path / "packed", resize=resize)
        before, after = (
            sorted(loaded(own, resize or (40, 52), bands=[13, 2]), key=np.sum)
            for own in (source, packed["train_data"])
        )
        np.testing.assert_allclose(after, before, atol=0.3 if resize else 0)
        swapped = loaded(packed["train_data"], resize or (40, 52), bands=[2, 13])
        np.testing.assert_array_equal(sorted(swapped[..., ::-1], key=np.sum), after)


@pytest.mark.parametrize("wrong", [[5, 1], [1], [[0, 1], 5], [0, 1, 2], [], "all"])
def test_a_malformed_range_is_refused(wrong):
    with pytest.raises(InputError, match="pixel_range"):
        dbx_lib.data.ImageFolder(path="a", pixel_range=wrong)


def augmented(pixels, step, key):
    example = Example(
        image=pixels, label=np.int32(PHOTO[..., 0] > 99), target=Mask(), size=(40, 52)
    )
    if step in OPERATIONS:
        return OPERATIONS[step](example, 0.7, Random(key))
    keys = {"name": step} | {"color_jitter": {"hue": 0.2}}.get(step, {})
    return augment(example, [convert(keys, Augmentation, "")], (32, 40), key)


STEPS = [*(name for name in AUGMENTATIONS if "_augment" not in name), *OPERATIONS]


@pytest.mark.short
@pytest.mark.parametrize("step", STEPS)
def test_floats_are_augmented_as_8_bits_are_but_not_rounded(step):
    for key in "abcd":
        exact, rounded = augmented(PHOTO.astype(np.float32), step, key), augmented(PHOTO, step, key)
        np.testing.assert_array_equal(exact.labels(), rounded.labels())
        assert np.abs(exact.pixels() - rounded.pixels()).mean() < 3
        for bands in (1, 2, 13):
            pixels = augmented(MANY[..., :bands] / np.float32(17), step, key).pixels()
            assert (pixels.dtype, pixels.shape[2]) == (np.float32, bands)
            assert 0 <= pixels.min() <= pixels.max() <= 255.001
            assert step == "posterize" or len(np.unique(pixels)) > 256
