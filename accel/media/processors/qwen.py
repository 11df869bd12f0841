"""Qwen-VL: an image keeps its shape within bounds on its area, and each square of patches is one token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from accel.media.geometry import Sides, check_multiple, cut_patches, sides_within_area
from accel.media.processors.base import CLIP_MEAN, CLIP_STD, Channels, Count, Plan, Processor
from accel.package.configs import Configs

if TYPE_CHECKING:
    from PIL.Image import Image

# `size` is another way to give the bounds. Its "edges" are areas.
_BOUNDS = {
    "shortest_edge": "min_pixels",
    "longest_edge": "max_pixels",
    "min_pixels": "min_pixels",
    "max_pixels": "max_pixels",
}


class QwenVl(Processor, frozen=True):
    image_token: str = "<|image_pad|>"
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD
    min_pixels: Count = 56 * 56
    max_pixels: Count = 28 * 28 * 1280
    patch_size: Count = 14
    temporal_patch_size: Count = 2
    merge_size: Count = 2

    @classmethod
    def model_settings(cls, configs: Configs) -> dict[str, Any]:
        return {
            "patch_size": configs.get("config.json", "vision_config.patch_size", int),
            "temporal_patch_size": configs.get("config.json", "vision_config.temporal_patch_size", int),
            "merge_size": configs.get("config.json", "vision_config.spatial_merge_size", int),
        }

    @classmethod
    def respelled(cls, settings: dict[str, Any]) -> dict[str, Any]:
        size = settings.get("size", {})
        if not isinstance(size, dict) or not size.keys() <= _BOUNDS.keys():
            raise ValueError(
                f"size holds the least and most pixels as shortest_edge and longest_edge, not {size!r:.60}"
            )
        others = {name: value for name, value in settings.items() if name != "size"}
        return {_BOUNDS[name]: value for name, value in size.items()} | others

    @property
    def fixed_settings(self) -> tuple[str, ...]:
        return "patch_size", "temporal_patch_size", "merge_size"

    def plan(self, sides: Sides) -> Plan:
        unit = self.patch_size * self.merge_size
        resized = sides_within_area(sides, unit, self.min_pixels, self.max_pixels) if self.do_resize else sides
        check_multiple(resized, unit)
        across, down = resized[0] // unit, resized[1] // unit
        return Plan(self.image_token * (across * down), across * down, (sides, resized), grid=(down, across))

    def inputs(self, fitted: Image, index: int) -> dict[str, np.ndarray]:
        patches, _, _ = cut_patches(self.floats(fitted), self.patch_size, self.merge_size)
        planes = patches.transpose(0, 3, 1, 2)
        frames = np.repeat(planes[:, :, None], self.temporal_patch_size, axis=2)  # a still image fills every frame
        grid = [1, fitted.height // self.patch_size, fitted.width // self.patch_size]
        return {"pixel_values": frames.reshape(len(frames), -1), "image_grid_thw": np.array([grid], np.int64)}
