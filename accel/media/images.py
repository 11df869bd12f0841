"""Decodes an image, from a file, bytes, an array or Pillow, to upright 8-bit RGB."""

from __future__ import annotations

import io
import logging
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from accel.errors import AccelError, RequestError, UnsupportedError, naming

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

MAX_PIXELS = 80_000_000
MAX_ENCODED_BYTES = 256 << 20

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_CHANNEL_COUNTS = (1, 3, 4)


def open_image(source: Any) -> Image:
    """A new RGB image, turned as its EXIF data says, with whatever is transparent laid on white.

    `source` is a Pillow image, an array of integers, the bytes of a file, or a `Path`.
    """
    pillow = _pillow()
    if isinstance(source, Path):
        data = read_image_file(source)
        with naming(str(source)):
            return open_image(data)
    if isinstance(source, bytes | bytearray | memoryview):
        image = decode_image(bytes(source))
    elif isinstance(source, pillow.Image):
        image = _loaded(source)
    elif hasattr(source, "__array__"):
        image = _from_array(np.asarray(source))
    else:
        raise RequestError(f"expected a Pillow image, an array, bytes or a pathlib.Path, got {source!r:.60}")
    with _decoding():
        return _upright(_as_rgb(image), _orientation(image))


def decode_image(data: bytes) -> Image:
    """The first frame of an encoded image, in its stored mode. One over the limit is refused from its header."""
    pillow = _pillow()
    if not data:
        raise RequestError("the image is empty")
    with _decoding(), warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
        try:
            image = pillow.open(io.BytesIO(data), formats=_FORMATS)
        except pillow.UnidentifiedImageError:
            raise RequestError(f"these {len(data)} bytes are no PNG, JPEG, WebP, GIF, BMP or TIFF file") from None
        except pillow.DecompressionBombError:
            raise RequestError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
        _loaded(image)
        if image.format != "MPO" and getattr(image, "is_animated", False):  # a camera's MPO holds previews
            log.warning("A %s image has several frames or pages, and only the first is read", image.format)
    return image


def read_image_file(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is not a regular file")
        if (size := path.stat().st_size) > MAX_ENCODED_BYTES:
            raise RequestError(f"{path} has {size:,} bytes, over an image's limit of {MAX_ENCODED_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"{path} cannot be read: {error.strerror}") from None


def check_pixels(size: tuple[int, int], what: str = "the image") -> None:
    width, height = size
    if width < 1 or height < 1:
        raise RequestError(f"{what} is {width} x {height}, and so has no pixels")
    if width * height > MAX_PIXELS:
        raise RequestError(f"{what} is {width} x {height}, over the limit of {MAX_PIXELS:,} pixels")


def _pillow() -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise UnsupportedError("images need Pillow: install accel with its `vision` extra") from None
    return PIL.Image


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except AccelError:
        raise
    except Exception as error:  # Pillow's readers meet damage with errors of every type
        raise RequestError(f"the image cannot be decoded: {str(error) or type(error).__name__}") from None


def _loaded(image: Image) -> Image:
    check_pixels(image.size)
    with _decoding():
        image.load()
    return image


def _from_array(array: np.ndarray) -> Image:
    """Takes (height, width), or 1, 3 or 4 channels as the last axis or else the first."""
    shape = array.shape
    if array.ndim == 3 and shape[-1] not in _CHANNEL_COUNTS:
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[-1] not in _CHANNEL_COUNTS:
        raise RequestError(f"an image's array is (height, width, 1, 3 or 4 channels), and this one is {shape}")
    check_pixels((array.shape[1], array.shape[0]))
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        array = array >> 8
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255:
        raise RequestError(f"an image holds integers from 0 to 255, or uint16; convert these {array.dtype} values")
    pixels = array.astype(np.uint8, copy=False)
    return _pillow().fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _as_rgb(image: Image) -> Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255, which leaves them white
        image = _from_array(_wide_samples(image))
    if image.mode.endswith(("A", "a", "P")) or "transparency" in image.info:
        pillow = _pillow()
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or the orientation would be applied again
    return image


def _wide_samples(image: Image) -> np.ndarray:
    """Grey samples of more than 8 bits. Pillow holds some 16-bit files as 32-bit integers."""
    samples = np.asarray(image)
    if image.mode == "I" and samples.min() >= 0 and 255 < samples.max() <= 65535:
        return samples.astype(np.uint16)
    return samples


def _orientation(image: Image) -> Any:
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except (SyntaxError, struct.error):  # damaged EXIF data, beside pixels that are whole
        return None


def _upright(image: Image, orientation: Any) -> Image:
    """`ImageOps.exif_transpose` also writes the EXIF data anew, which fails on what some cameras store."""
    if orientation not in _TURNS:
        return image
    return image.transpose(_pillow().Transpose[_TURNS[orientation]])
