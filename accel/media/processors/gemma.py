"""Gemma 3: the image is stretched to one size, and takes a fixed number of tokens."""

from __future__ import annotations

from typing import Any

from accel.errors import UnsupportedError
from accel.media.geometry import Sides
from accel.media.processors.base import BILINEAR, Box, Count, Filter, Plan, Processor
from accel.package.configs import Configs


class Gemma3(Processor, frozen=True):
    image_token: str = "<image_soft_token>"
    size: Count | Box = 224
    resample: Filter = BILINEAR
    image_seq_length: Count = 256
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int | None = None
    pan_and_scan_max_num_crops: int | None = None
    pan_and_scan_min_ratio_to_activate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.do_pan_and_scan:
            raise UnsupportedError("do_pan_and_scan is not supported")

    @classmethod
    def model_settings(cls, configs: Configs) -> dict[str, Any]:
        return {
            "size": configs.get("config.json", "vision_config.image_size", int),
            "image_seq_length": configs.get("config.json", "mm_tokens_per_image", int),
        }

    @property
    def placeholder(self) -> str:
        return "<start_of_image>"

    @property
    def fixed_settings(self) -> tuple[str, ...]:
        return "do_resize", "size", "image_seq_length"

    def plan(self, sides: Sides) -> Plan:
        size = (self.size, self.size) if isinstance(self.size, int) else self.size.sides
        text = f"\n\n{self.placeholder}{self.image_token * self.image_seq_length}<end_of_image>\n\n"
        return Plan(text, self.image_seq_length, (sides, size if self.do_resize else sides))
