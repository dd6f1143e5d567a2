import numpy as np
import pytest
from PIL import Image

from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.decode.image_files import decode_image
from dbx_lib.data.decode.masks import decode_mask
from dbx_lib.data.record import Identity, Record
from dbx_lib.errors import InputError
from dbx_lib.specs import IGNORED
from dbx_lib.targets.masks import Mask
from tests.pictures import encode, numbered_scene, raw_png
from tests.splits import pixels_of

MASK = np.array([[0, 1, 2], [3, 1, 0]], np.uint8)
COLORS = [(0, 0, 0), (128, 0, 0), (0, 128, 0), (0, 0, 7)]
# How a camera stores an upright scene under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def with_palette(indices):
    image = Image.fromarray(indices)
    image.putpalette([channel for color in COLORS for channel in color])
    return image


def oriented(upright, orientation, format="PNG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(np.ascontiguousarray(STORED[orientation](upright)), format, exif=exif.tobytes())


MASKS = {
    "palette": (encode(with_palette(MASK)), MASK),
    "transparent palette": (encode(with_palette(MASK), transparency=0), MASK),
    "palette bmp": (encode(with_palette(MASK), "BMP"), MASK),
    "grey 1": (raw_png(MASK % 2, 1), MASK % 2),
    "grey 2": (raw_png(MASK, 2), MASK),
    "grey 4": (raw_png(MASK * 5, 4), MASK * 5),
    "grey 8": (raw_png(MASK * 80, 8), MASK * 80),
    "grey 16": (raw_png(MASK.astype(int) * 300, 16), MASK.astype(int) * 300),
    "grey and alpha": (encode(Image.fromarray(MASK).convert("LA")), MASK),
    "rgb grey": (encode(Image.fromarray(MASK).convert("RGB")), MASK),
    "rgba grey": (encode(Image.fromarray(MASK).convert("RGBA")), MASK),
    "int tiff": (encode(MASK.astype(np.int32), "TIFF"), MASK),
    "float tiff": (encode(MASK.astype(np.float32), "TIFF"), MASK),
}


@pytest.mark.parametrize("encoding", MASKS)
def test_a_mask_is_read_as_its_stored_numbers(encoding):
    content, expected = MASKS[encoding]
    classes = Mask(num_classes=1000).code(decode_mask(content, "a.png"), "a.png")
    assert classes.dtype == np.int32 and classes.tolist() == expected.tolist()


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA"])
def test_colours_are_numbered_by_their_place_in_the_list(mode):
    content = encode(with_palette(MASK).convert(mode))
    np.testing.assert_array_equal(decode_mask(content, "a.png", COLORS[::-1]), 3 - MASK)


@pytest.mark.parametrize(
    ("content", "colors", "message"),
    [
        (encode(with_palette(MASK).convert("RGB")), None, "is a colour mask.*colors:"),
        (encode(with_palette(MASK)), COLORS[:3], r"has the colour \[0, 0, 7\]"),
        (encode(MASK.astype(np.float32) / 2, "TIFF"), None, "holds fractions"),
        (raw_png(np.stack([MASK] * 3, -1), 16), None, "has several 16-bit channels"),
    ],
    ids=["no colours", "unlisted colour", "fractions", "rgb 16"],
)
def test_a_mask_that_cannot_be_read_as_numbers_is_refused(content, colors, message):
    with pytest.raises(InputError, match=f"a.png {message}"):
        decode_mask(content, "a.png", colors)


@pytest.mark.parametrize(
    ("settings", "stored", "expected"),
    [
        ({"label_offset": -1}, [1, 2, 3, 255], [0, 1, 2, IGNORED]),
        ({"label_map": {255: 1}}, [0, 255], [0, 1]),
        ({"label_offset": -1, "label_map": {0: 255, 9: 2}}, [0, 1, 9], [IGNORED, 0, 2]),
    ],
)
def test_offset_and_map_turn_stored_values_into_classes(settings, stored, expected):
    coding = Mask(num_classes=3, ignore_label=255, **settings)
    assert coding.classes_of(stored, "a.png") == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode(Image.new("L", (3, 2), 90), "JPEG"), [90, 90, 90]),
        (raw_png(np.full((2, 3), 90 * 257), 16), [90, 90, 90]),
        (raw_png(np.full((2, 3), 1), 2), [85, 85, 85]),
        (encode(Image.new("RGBA", (3, 2), (1, 2, 3, 4))), [1, 2, 3]),
        (encode(Image.new("CMYK", (3, 2), (0, 255, 255, 0)), "JPEG"), [255, 0, 0]),
        (encode(with_palette(MASK * 0 + 1), transparency=b"\0\x80"), [128, 0, 0]),
    ],
    ids=["grey", "grey 16", "grey 2", "rgba", "cmyk", "palette"],
)
def test_any_picture_becomes_8_bit_rgb(content, expected):
    assert pixels_of(content).tolist() == [[expected] * 3] * 2


JPEG = encode(numbered_scene(0, (64, 64))[0], "JPEG")


@pytest.mark.parametrize("decode", [decode_image, decode_mask])
@pytest.mark.parametrize(
    ("content", "problem"),
    [(JPEG[: len(JPEG) // 2], "cannot be decoded"), (b"", "is empty"), (b"<html>", "is not a pic")],
    ids=["cut", "empty", "html"],
)
def test_d17_a_broken_file_is_named(decode, content, problem):
    with pytest.raises(InputError, match=f"a.jpg {problem}"):
        decode(content, "a.jpg")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_d19_photos_are_turned_upright(format):
    upright = np.kron(np.arange(6).reshape(2, 3) * 50, np.ones((16, 16))).astype(np.uint8)
    for orientation in STORED:
        decoded = pixels_of(oriented(upright, orientation, format))
        np.testing.assert_allclose(decoded[8::16, 8::16, 0], upright[8::16, 8::16], atol=8)


def test_d19_each_file_of_a_pair_follows_its_own_orientation():
    pixels, mask = numbered_scene(1, (8, 12))

    def decode(label):
        record = Record(
            image=oriented(pixels, 6), identity=Identity("a.jpg"), label=label, label_name="a.png"
        )
        return Decoder(target=Mask(num_classes=2))(record)

    for label in (encode(mask), oriented(mask, 6)):
        np.testing.assert_equal([decode(label).pixels(), decode(label).labels()], [pixels, mask])
    with pytest.raises(
        InputError, match=r"a\.jpg is 12x8 when upright, but its mask a\.png is 8x12"
    ):
        decode(encode(np.rot90(mask).copy()))


@pytest.mark.parametrize("lifted", [False, True])
def test_a_picture_past_the_limit_is_refused_from_its_header(monkeypatch, lifted):
    if lifted:
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(InputError, match=r"a\.pgm has more than 178,956,970 pixels"):
        decode_image(b"P5 20000 20000 255 ", "a.pgm")


def test_a_file_past_the_limit_is_refused_from_its_size(tmp_path):
    with open(path := str(tmp_path / "film.jpg"), "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match=r"film\.jpg is over 1,024 MiB"):
        Record.unlabelled(path, Identity(path)).fetched()
