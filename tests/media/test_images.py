import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from accel.errors import RequestError, UnsupportedError
from accel.media import images
from accel.media.images import open_image
from tests.media.vision_files import encoded, picture

RGB = np.asarray(picture(7, 5))
GREY = RGB[..., 0]
ALPHA = np.asarray(picture(7, 5, seed=1))[..., 0]


def pixels(source):
    image = open_image(source)
    assert image.mode == "RGB"
    return np.asarray(image)


def three(grey):
    return np.dstack([grey] * 3)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP", "GIF"])
def test_a_lossless_file_gives_its_pixels(tmp_path, format):
    path = tmp_path / "named-wrongly.jpg"
    path.write_bytes(encoded(Image.fromarray(RGB), format, lossless=True))
    with Image.open(path) as opened:
        for source in (path, path.read_bytes(), bytearray(path.read_bytes()), opened):
            np.testing.assert_array_equal(pixels(source), RGB)


@pytest.mark.parametrize(("mode", "options"), [("RGB", {}), ("RGB", {"progressive": True}), ("CMYK", {})])
def test_a_jpeg_gives_its_colour(mode, options):
    data = encoded(Image.new("RGB", (16, 16), (200, 30, 90)).convert(mode), "JPEG", quality=100, **options)
    np.testing.assert_allclose(pixels(data), np.broadcast_to([200, 30, 90], (16, 16, 3)), atol=2)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_once(format, orientation):
    tagged = Image.fromarray(RGB)
    tagged.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(tagged))
    data = encoded(Image.fromarray(RGB), format, exif=tagged.getexif(), lossless=True)
    for source in (tagged, data, open_image(data)):
        np.testing.assert_array_equal(pixels(source), expected)


def test_a_photo_taken_sideways_stands_up_and_one_with_damaged_exif_is_read():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert open_image(encoded(picture(16, 8), "JPEG", exif=exif)).size == (8, 16)
    for format in ("JPEG", "PNG"):
        assert open_image(encoded(picture(16, 8), format, exif=b"Exif\0\0not a header")).size == (16, 8)


def test_what_is_transparent_is_white():
    share = ALPHA[..., None] / 255
    for colours, stored in ((RGB, RGB), (three(GREY), GREY)):
        image = Image.fromarray(np.dstack([stored, ALPHA]))
        np.testing.assert_allclose(pixels(encoded(image)), colours * share + 255 * (1 - share), atol=0.51)

    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([9, 8, 7, 1, 2, 3])
    for format in ("PNG", "GIF"):
        assert pixels(encoded(palette, format, transparency=0)).tolist() == [[[255, 255, 255], [1, 2, 3]]]
    keyed = encoded(palette.convert("RGB"), transparency=(1, 2, 3))
    assert pixels(keyed).tolist() == [[[9, 8, 7], [255, 255, 255]]]


def test_grey_of_any_depth():
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    for source in (encoded(Image.fromarray(GREY)), encoded(deep), encoded(deep, "TIFF"), deep.convert("I")):
        np.testing.assert_array_equal(pixels(source), three(GREY))
    np.testing.assert_array_equal(pixels(encoded(Image.fromarray(GREY > 99))), three((GREY > 99) * 255))


def test_arrays():
    for array in (RGB, RGB.transpose(2, 0, 1), RGB.astype(np.int64), np.dstack([RGB, np.full_like(GREY, 255)])):
        np.testing.assert_array_equal(pixels(array), RGB)
    for array in (GREY, GREY[..., None], GREY[None], GREY.astype(np.uint16) * 257):
        np.testing.assert_array_equal(pixels(array), three(GREY))


def test_only_the_first_frame_is_read_with_a_warning(caplog):
    data = encoded(Image.fromarray(RGB), "TIFF", save_all=True, append_images=[picture(7, 5, seed=2)])
    np.testing.assert_array_equal(pixels(data), RGB)
    assert "only the first is read" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "22 bytes are no PNG, JPEG"),
        (encoded(picture(8, 8), "EPS"), "are no PNG, JPEG"),
        (encoded(picture(40, 40))[:2000], "cannot be decoded: .*truncated"),
        (encoded(picture(40, 40), "JPEG")[:900], "cannot be decoded: .*truncated"),
        (encoded(picture(40, 40), "WEBP")[:200], "cannot be decoded"),
        ("a.png", "expected a Pillow image"),
        (RGB / 255, "integers from 0 to 255.*float64"),
        (RGB.astype(int) + 200, "integers from 0 to 255"),
        (np.zeros((5, 7, 2), np.uint8), r"this one is \(5, 7, 2\)"),
        (np.zeros((0, 7, 3), np.uint8), "has no pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_refused(source, message):
    with pytest.raises(RequestError, match=message):
        open_image(source)


def test_bad_files_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_ENCODED_BYTES", 10)
    (tmp_path / "empty.png").touch()
    (tmp_path / "long.png").write_bytes(bytes(11))
    for name, message in [("empty.png", "is empty"), ("long.png", "limit"), ("no.png", "No such"), ("", "regular")]:
        with pytest.raises(RequestError, match=f"^{tmp_path / name}.*{message}"):
            open_image(tmp_path / name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    """The file has no such pixels, so an attempt to decode them would be another error."""
    data = encoded(picture(2, 2))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(RequestError, match="over the limit of 80,000,000 pixels"):
        open_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_without_pillow_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(UnsupportedError, match="`vision` extra"):
        open_image(b"a")
