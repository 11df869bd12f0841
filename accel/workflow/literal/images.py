"""The manifest's image preprocessing program, run on the host with Pillow: encoded bytes to tensors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import numpy as np

from accel.errors import PackageError, RequestError, UnsupportedError, naming
from accel.media.geometry import check_aspect, check_multiple, cut_patches, sides_within_area
from accel.media.images import check_pixels, decode_image
from accel.package.facts import Record
from accel.package.manifest import Contract, Manifest, MediaOutput
from accel.workflow.literal.cells import check_type

if TYPE_CHECKING:
    from PIL.Image import Image

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Channels = tuple[float, float, float]

# The transforms form one chain, in this order. Those that only name a fact about the image may stand anywhere.
_STAGES = {"decode": 0, "decode_rgb": 0, "convert_rgb": 0, "resize": 1, "rescale": 2, "normalize": 2}
_STAGES |= {"patchify": 3, "flatten": 4, "pad": 5}
_FACTS = ("original_size", "transformed_size", "validity_mask", "patch_coordinates", "grid_coordinates")
_REQUIRED = {
    "rescale": ("scale",),
    "normalize": ("mean", "std"),
    "patchify": ("patch_size",),
    "pixel_area": ("min_pixels", "max_pixels", "size_multiple"),
    "aspect_ratio_patch_budget": ("patch_size", "max_patches"),
}
_FITS = {"stretch": None, "fixed": None, "fixed_size": None, "pad": min, "longest_edge_pad": min}
_FITS |= {"crop": max, "shortest_edge": max, "shortest_edge_center_crop": max}


class _Size(Record):
    width: _Count
    height: _Count


class _Transform(Record):
    op: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    mode: str = "stretch"
    size: _Count | _Size | None = None
    interpolation: Literal["bicubic", "bilinear", "lanczos", "lanczos3"] = "bicubic"
    min_pixels: _Count = 1
    max_pixels: _Count = 1
    size_multiple: _Count = 1
    max_patches: _Count = 1
    pooling_kernel_size: _Count = 1
    scale: float = 1.0
    mean: _Channels = (0.0, 0.0, 0.0)
    std: _Channels = (1.0, 1.0, 1.0)
    patch_size: _Count = 1
    temporal_patch_size: _Count = 1
    merge_size: _Count = 1
    flatten: bool = True
    channel_order: Literal["channels_first", "channels_last"] = "channels_first"
    temporal_order: Literal["channel_major", "temporal_major"] = "channel_major"
    patch_order: Literal["merge_groups", "raster"] = "merge_groups"
    coordinate_order: Literal["yx", "xy"] = "yx"
    target_length: _Count | None = None
    pad_value: float | None = None


class ImageProcessor:
    def __init__(self, manifest: Manifest) -> None:
        self._place = f"{manifest.source}: preprocessing.image"
        if (program := manifest.preprocessing.image) is None:
            raise PackageError(f"{self._place}: is missing, and the workflow has an image adapter")
        self._outputs = program.outputs
        self._chain: list[_Transform] = []
        for index, fields in enumerate(program.transforms):
            self._add({name: x for name, x in fields.items() if x is not None}, f"{self._place}.transforms[{index}]")
        self._only = {transform.op: transform for transform in self._chain}
        if "patchify" in self._only and not self._only["patchify"].flatten and "flatten" not in self._only:
            raise UnsupportedError(f"{self._place}: patches that are not flattened are not supported")

    def __call__(self, encoded: np.ndarray, name: str) -> dict[str, np.ndarray]:
        """The program's outputs by name, for one image."""
        with naming(name):
            image = decode_image(encoded.tobytes()).convert("RGB")
            contents = {"original_size": np.array([[image.height, image.width]])}
            if resize := self._only.get("resize"):
                image = _resize(image, resize)
        pixels: np.ndarray = np.asarray(image, np.float32)  # (height, width, 3)
        for step in self._chain:
            if step.op == "rescale":
                pixels = pixels * np.float32(step.scale)
            elif step.op == "normalize":
                pixels = (pixels - np.array(step.mean, np.float32)) / np.array(step.std, np.float32)
        contents |= {"transformed_size": np.array([pixels.shape[:2]]), "validity_mask": np.ones(1, bool)}
        if patchify := self._only.get("patchify"):
            contents |= _patches(pixels, patchify, name)
        else:
            contents["pixels"] = pixels[None]
        for output in self._outputs:
            if output.content not in contents and not output.optional:
                raise PackageError(f"{self._place}: no transform makes the {output.content} of '{output.name}'")
        return {x.name: self._finished(x, contents[x.content], name) for x in self._outputs if x.content in contents}

    def _add(self, fields: dict[str, object], place: str) -> None:
        op = str(fields.get("op"))
        if op.startswith("emit_") and op.removeprefix("emit_") in _FACTS:
            return
        if op not in _STAGES:
            raise UnsupportedError(f"{place}: the image transform '{op}' is not supported")
        try:
            step = msgspec.convert(fields, _Transform)
        except msgspec.ValidationError as error:
            raise PackageError(f"{place}: {error}") from None
        if op == "resize" and step.mode not in (*_FITS, "pixel_area", "aspect_ratio_patch_budget"):
            raise UnsupportedError(f"{place}: the resize mode '{step.mode}' is not supported")
        for name in _REQUIRED.get(step.mode, ("size",)) if op == "resize" else _REQUIRED.get(op, ()):
            if name not in fields:
                raise PackageError(f"{place}: {name} is missing")
        if 0 in step.std:
            raise PackageError(f"{place}: std has a zero")
        if self._chain:
            last = self._chain[-1]
            once = _STAGES[op] not in (0, 2)
            if _STAGES[op] < _STAGES[last.op] + once or not set(step.inputs[:1]) <= set(last.outputs):
                raise UnsupportedError(f"{place}: transforms must form one chain, in the order {', '.join(_STAGES)}")
        self._chain.append(step)

    def _finished(self, output: MediaOutput, array: np.ndarray, name: str) -> np.ndarray:
        """`array` padded, laid out and typed as the output is declared."""
        pad, shape = self._only.get("pad"), output.contract.shape if output.contract else None
        if "patchify" not in self._only:
            channels_last = shape is not None and shape[-1:] == (3,) and shape[1:2] != (3,)
            array = array.transpose(0, 3, 1, 2) if output.content == "pixels" and not channels_last else array
        elif pad and pad.target_length and output.content in ("pixels", "patch_coordinates", "validity_mask"):
            if len(array) > pad.target_length:
                raise RequestError(f"{name}: the image has {len(array)} patches, and {pad.target_length} fit")
            usual = {"pixels": pad.pad_value or 0, "patch_coordinates": -1, "validity_mask": 0}[output.content]
            fill = usual if output.pad_value is None else output.pad_value
            padded = np.full((1, pad.target_length, *array.shape[1:]), fill, array.dtype)
            padded[0, : len(array)] = array
            array = padded
        try:
            array = np.ascontiguousarray(array, Contract(output.dtype).numpy_dtype)
        except ValueError as error:
            raise PackageError(f"{self._place}: '{output.name}': {error}") from None
        check_type(array, None, shape, f"{name}: with this image, '{output.name}'")
        return array


def _resize(image: Image, step: _Transform) -> Image:
    from PIL.Image import Resampling

    resample = Resampling[step.interpolation.removesuffix("3").upper()]
    check_aspect(image.size)

    def resized(width: int, height: int) -> Image:
        check_pixels((width, height), "the resized image")
        return image.resize((width, height), resample)

    if step.mode == "pixel_area":
        return resized(*sides_within_area(image.size, step.size_multiple, step.min_pixels, step.max_pixels))
    if step.mode not in _FITS:
        return resized(*_by_patches(image.size, step))
    assert step.size is not None
    width, height = (step.size, step.size) if isinstance(step.size, int) else (step.size.width, step.size.height)
    if (fit := _FITS[step.mode]) is None:
        return resized(width, height)
    check_pixels((width, height), "the resized image")
    scale = fit(width / image.width, height / image.height)
    across, down = (max(1, int(side * scale + 0.5)) for side in image.size)
    left, top = int((across - width) / 2), int((down - height) / 2)  # negative when padding, which a crop makes black
    return resized(across, down).crop((left, top, left + width, top + height))


def _by_patches(sides: tuple[int, int], step: _Transform) -> list[int]:
    """The largest size of this shape, in whole pooling windows, that has at most `max_patches`."""
    unit = step.patch_size * step.pooling_kernel_size
    scale = math.sqrt(step.max_patches * step.patch_size**2 / math.prod(sides))
    counts = [math.floor(side * scale / unit) for side in sides]
    if 0 in counts:  # a thin image is one window across
        counts = [min(side // min(sides), step.max_patches // step.pooling_kernel_size**2) for side in sides]
    return [max(count, 1) * unit for count in counts]


def _patches(pixels: np.ndarray, step: _Transform, name: str) -> dict[str, np.ndarray]:
    size, (height, width) = step.patch_size, pixels.shape[:2]
    with naming(name):
        check_multiple((width, height), size * step.merge_size)
    patches, y, x = cut_patches(pixels, size, step.merge_size if step.patch_order == "merge_groups" else 1)
    frames = np.repeat(patches[:, None], step.temporal_patch_size, axis=1)  # a still image fills every frame
    if step.channel_order == "channels_first":
        frames = np.moveaxis(frames, -1, 1 if step.temporal_order == "channel_major" else 2)
    return {
        "pixels": frames.reshape(len(patches), -1),
        "patch_coordinates": np.stack([y, x] if step.coordinate_order == "yx" else [x, y], axis=1),
        "grid_dimensions": np.array([[1, height // size, width // size]]),
        "validity_mask": np.ones(len(patches), bool),
    }
