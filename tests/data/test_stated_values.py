"""What a picture's file says about its values is applied, as pydicom and GDAL apply it."""

import io
import struct
from pathlib import Path

import numpy as np
import pydicom
import pytest
import rasterio
import tifffile
import yaml
from PIL import Image

import dbx_lib
from dbx_lib.data.decode.image_files import decode_image
from dbx_lib.errors import InputError
from dbx_lib.portable import tiff as tiff_reader
from dbx_lib.portable.scaling import Scaling
from tests.data.test_depth_and_bands import source_of
from tests.deep_pictures import by_gdal, by_opencv, dicom, tiff, write_scenes
from tests.pictures import encode, write
from tests.splits import examples, open_split, open_tiled, pixels_of

SCENE = np.linspace(0, 1, 48 * 64).reshape(48, 64)
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def in_bits(bits, scene=SCENE):
    return np.rint(scene * (2**bits - 1)).astype(np.uint16)


def inputs(source):
    split = open_split(source)
    return [example.pixels()[..., 0] for example in examples(split)], split.decoder.scaling


def scaled(values, scale, offset=0.0):
    def state(file):
        file.scales, file.offsets = [scale], [offset]

    return by_gdal(values, then=state)


DEPTHS = [dicom(in_bits(bits), bits=bits) for bits in (10, 12, 14, 16)]
SCALES = [
    scaled(np.uint16(np.rint(SCENE * 10000)), 1e-4),
    scaled(np.uint16(np.rint(SCENE * 10000)), 1e-4),
    scaled(np.uint16(np.rint(SCENE * 10000 + 1000)), 1e-4, -0.1),
    by_gdal(np.float32(SCENE)),
]


@pytest.mark.parametrize(
    ("files", "pixel_range"),
    [
        *((DEPTHS, given) for given in (None, "auto", [0, 4095], [0, 65535])),
        (DEPTHS[:2], None),
        ([by_gdal(in_bits(12), nbits=12), by_gdal(in_bits(10), nbits=10), tiff(in_bits(16))], None),
        *((SCALES, given) for given in (None, "auto", [0, 10000], [0, 1])),
    ],
    ids=lambda value: str(len(value) if value and isinstance(value[0], bytes) else value),
)
def test_one_scene_gives_one_input_however_it_is_stored(files, pixel_range, tmp_path):
    source = source_of(tmp_path, files) | {"pixel_range": pixel_range}
    keys = {"task": "classification", "model": "resnet18", "image_size": 8, "epochs": 1}
    keys |= {"optimizer": "sgd", "global_batch_size": 2, "train_data": source}
    for own in (source, dbx_lib.pack(keys, tmp_path / "packed")["train_data"]):
        for pixels in inputs(own)[0]:
            np.testing.assert_allclose(pixels, SCENE * 255, atol=0.8)


def test_a_run_converts_its_range_for_a_file_of_another_depth(tmp_path):
    for files in ([DEPTHS[1]] * 2, [encode(in_bits(12))] * 2, [encode(np.uint8(SCENE * 255))] * 2):
        keys = {"pixel_range": [0, 4095]} if files[0][24] != 8 else {}
        _, trained = inputs(source_of(tmp_path, files) | keys)
        for content in DEPTHS:
            found = np.asarray(trained(decode_image(content, "a")).values)[..., 0]
            np.testing.assert_allclose(found, SCENE * 255, atol=0.8)


def test_init_writes_the_range_that_it_guessed(tmp_path):
    source_of(tmp_path, DEPTHS, suffix="dcm")
    written = yaml.safe_load(Path(dbx_lib.init(tmp_path / "data")).read_text())
    assert written["train_data"]["pixel_range"] == [0, 65535]


@pytest.mark.parametrize("modality", ["DX", "MR"])
def test_files_that_only_state_their_room_are_taken_as_stored(modality, tmp_path):
    files = [dicom(in_bits(12), bits=bits, Modality=modality) for bits in (12, 16)]
    for pixels in inputs(source_of(tmp_path, files) | {"pixel_range": [0, 4095]})[0]:
        np.testing.assert_allclose(pixels, SCENE * 255, atol=0.1)


@pytest.mark.parametrize(("kind", "padding"), [("SS", -2000), ("US", 63536)])
def test_padding_is_no_data_and_air_is_black(kind, padding, tmp_path):
    stored = np.int16(SCENE * 2000)
    stored[:, :10] = -2000
    scan = pydicom.dcmread(
        io.BytesIO(dicom(stored, bits=16, RescaleSlope=1, RescaleIntercept=-1024))
    )
    scan.add_new("PixelPaddingValue", kind, padding)
    scan.save_as(buffer := io.BytesIO())
    (pixels, _), _ = inputs(source_of(tmp_path, [buffer.getvalue()] * 2) | {"pixel_range": "auto"})
    assert pixels[0, 10] < 3 and pixels[-1, -1] > 252 and not pixels[:, :10].any()
    assert decode_image(buffer.getvalue(), "a", is_literal=True).valid is None


def test_monochrome1_is_mirrored_after_its_table():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 16])
    table.add_new("LUTData", "US", in_bits(16, np.linspace(0, 1, 4096) ** 2).tolist())
    content = dicom(in_bits(12), "MONOCHROME1", ModalityLUTSequence=[table])
    scan = pydicom.dcmread(io.BytesIO(content))
    expected = 65535 - pydicom.pixels.apply_modality_lut(scan.pixel_array, scan)
    np.testing.assert_array_equal(decode_image(content, "a").array()[..., 0], expected)


@pytest.mark.parametrize(
    ("name", "plain", "tolerance"),
    [
        ("MR_small_jp2klossless", "MR_small", 0),
        ("MR_small_jpeg_ls_lossless", "MR_small", 0),
        ("SC_rgb_jpeg_gdcm", "SC_rgb_rle", 0),
        ("SC_rgb_gdcm_KY", "SC_rgb_rle", 3),
        *((f"SC_rgb_dcmtk_+eb+{n}", "SC_rgb_rle", 6) for n in ("cr", "cy+n1", "cy+s2")),
        ("SC_rgb_jpeg_dcmtk", "SC_rgb_rle", 3),
        ("SC_rgb_jls_lossy_line", "SC_rgb_rle", 3),
    ],
)
def test_compressed_dicom_gives_the_pixels_of_its_plain_twin(name, plain, tolerance):
    found = decode_image((SAMPLES / f"{name}.dcm").read_bytes(), name).array()
    expected = np.atleast_3d(pydicom.dcmread(SAMPLES / f"{plain}.dcm").pixel_array)
    assert np.abs(found.astype(float) - expected).mean() <= tolerance


def sparse(values, no_data):
    with rasterio.MemoryFile() as memory:
        keys = {"tiled": True, "blockxsize": 16, "blockysize": 16, "sparse_ok": True}
        about = {"height": 48, "width": 64, "count": 1, "dtype": "float32", "nodata": no_data}
        with memory.open(driver="GTiff", **about, **keys) as file:
            file.write(values[:32, :32], 1, window=((0, 32), (0, 32)))
        return memory.read()


FLOATS = np.float32(SCENE)
WITH_NAN = np.where(SCENE % 0.1 < 0.03, np.float32("nan"), FLOATS)
HIDING = {
    "a mask after overviews": lambda: by_gdal(
        FLOATS, ~np.isnan(WITH_NAN), then=lambda file: file.build_overviews([2, 4, 8])
    ),
    "LERC": lambda: by_gdal(WITH_NAN, nodata=np.nan, compress="lerc"),
    "LERC, three bands": lambda: by_gdal(
        np.dstack([WITH_NAN] * 3), nodata=np.nan, compress="lerc_deflate", interleave="band"
    ),
    "sparse, the least float": lambda: sparse(FLOATS, float(np.finfo("f4").min)),
    "sparse, in few digits": lambda: sparse(FLOATS, -3.4028e38),
    "sparse, NaN": lambda: sparse(FLOATS, np.nan),
}


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("how", HIDING)
def test_the_pixels_that_gdal_hides_have_no_data(how):
    with rasterio.MemoryFile(content := HIDING[how]()) as memory, memory.open() as file:
        expected = file.dataset_mask() > 0
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(Scaling()(decode_image(content, "a")).valid, expected)


STROKES = np.uint8(SCENE % 0.1 < 0.02) * 255


def drawing(colour, alpha=STROKES):
    return np.dstack([np.full((48, 64, 3), colour, np.uint8), alpha])


@pytest.mark.parametrize(
    "save",
    [
        encode,
        tiff,
        lambda pixels: encode(pixels[..., 2:]),
        lambda pixels: encode(pixels, "WEBP", lossless=True),
        lambda pixels: encode(Image.fromarray(pixels).quantize(2)),
        lambda pixels: by_opencv(np.uint16(pixels[..., ::-1]) * 257),
    ],
)
def test_black_strokes_on_a_clear_ground_are_shown_on_white(save):
    np.testing.assert_array_equal(pixels_of(save(drawing(0)))[..., 0], 255 - STROKES)


def test_white_strokes_are_shown_on_black_and_plain_alpha_changes_nothing():
    np.testing.assert_array_equal(pixels_of(encode(drawing(255)))[..., 0], STROKES)
    assert (pixels_of(encode(drawing(70, STROKES * 0))) == 70).all()
    assert not pixels_of(encode(drawing(0)), is_literal=True).any()


@pytest.mark.parametrize("is_literal", [False, True])
def test_a_saved_model_shows_transparency_as_training_does(is_literal):
    from dbx_lib.inference.exports.graph_decoding import decode

    soft = np.uint8(SCENE * 255)
    for pixels in (drawing(0), drawing(255), drawing([9, 200, 90], soft), drawing(70, soft * 0)):
        for content in map(encode, (pixels, pixels[..., 2:], Image.fromarray(pixels).quantize(9))):
            found = decode(content, Scaling(is_literal=is_literal))[0]
            np.testing.assert_array_equal(found, pixels_of(content, is_literal=is_literal))


def declaring(side, **options):
    """A small TIFF whose header gives it another size."""
    content = bytearray(tiff(np.zeros((16, 16), np.uint8), **options))
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        for tag in map(file.pages[0].tags.get, ("ImageWidth", "ImageLength", "RowsPerStrip")):
            if tag:
                struct.pack_into("<I", content, tag.valueoffset, side)
    return bytes(content)


@pytest.mark.parametrize("options", [{}, {"tile": (16, 16)}, {"compression": "zlib"}])
@pytest.mark.parametrize("side", [10**6, 10**5])
def test_a_small_file_that_declares_a_huge_scene_is_refused(side, options, tmp_path):
    for folder in ("images", "masks"):
        write(tmp_path / folder / "0.tif", declaring(side, metadata=None, **options))
    source = {"type": "mask_folder", "images": tmp_path / "images", "masks": tmp_path / "masks"}
    with pytest.raises(InputError, match="limit"):
        open_tiled(source, 256)


def test_a_scenes_header_is_not_read_again_for_each_tile(tmp_path, monkeypatch):
    source = write_scenes(tmp_path, [(320, 320)], bands=3, tile=(16, 16), photometric="rgb")
    split = open_tiled(source | {"pixel_range": [0, 4095]}, 16)
    opened, real = [], tiff_reader.Tiff.__init__
    monkeypatch.setattr(tiff_reader.Tiff, "__init__", lambda *a: opened.append(real(*a)))
    corners = [split.source.read([position])[0].identity.tile for position in (0, 21, 399)]
    assert corners == [(0, 0), (16, 16), (304, 304)] and len(opened) == 1
