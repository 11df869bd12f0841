"""LLaVA, with a CLIP or a SigLIP encoder: one token for each patch of the resized, and perhaps cropped, image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import numpy as np

from accel.media.geometry import Sides
from accel.media.processors.base import CLIP_MEAN, CLIP_STD, Box, Channels, Count, Plan, Processor
from accel.package.configs import Configs
from accel.package.facts import Record

if TYPE_CHECKING:
    from PIL.Image import Image


class _Size(Record, frozen=True):
    shortest_edge: Count | None = None
    height: Count | None = None
    width: Count | None = None

    def __post_init__(self) -> None:
        if not self.shortest_edge and not (self.height and self.width):
            raise ValueError("expected shortest_edge, or height and width")

    def of(self, sides: Sides) -> Sides:
        if self.shortest_edge is None:
            assert self.width and self.height
            return self.width, self.height
        width, height = (int(self.shortest_edge * side / min(sides)) for side in sides)
        return width, height


class LlavaClip(Processor, frozen=True):
    size: Count | _Size = 224  # a number is the shortest edge
    do_center_crop: bool = True
    crop_size: Count | Box = 224
    do_pad: bool = False  # to the largest image of a batch, and ours have one
    image_mean: Channels = CLIP_MEAN
    image_std: Channels = CLIP_STD
    patch_size: Count = 14
    num_additional_image_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**16)] = 0
    vision_feature_select_strategy: Literal["default", "full"] = "full"  # the first drops one token

    @classmethod
    def model_settings(cls, configs: Configs) -> dict[str, Any]:
        encoder = configs.get("config.json", "vision_config.model_type", str)
        return {
            "patch_size": configs.get("config.json", "vision_config.patch_size", int),
            "num_additional_image_tokens": 1 if encoder == "clip_vision_model" else None,  # its class token
            "vision_feature_select_strategy": configs.get("config.json", "vision_feature_select_strategy", str),
        }

    @property
    def fixed_settings(self) -> tuple[str, ...]:
        sizes = ("crop_size",) if self.do_center_crop else ("do_resize", "size")
        return *sizes, "do_center_crop", "patch_size", "num_additional_image_tokens", "vision_feature_select_strategy"

    def plan(self, sides: Sides) -> Plan:
        size = _Size(self.size) if isinstance(self.size, int) else self.size
        resized = size.of(sides) if self.do_resize else sides
        crop = (self.crop_size, self.crop_size) if isinstance(self.crop_size, int) else self.crop_size.sides
        width, height = crop if self.do_center_crop else resized
        rows = (width // self.patch_size) * (height // self.patch_size) + self.num_additional_image_tokens
        if self.vision_feature_select_strategy == "default":
            rows -= 1
        return Plan(self.image_token * rows, rows, (sides, resized, (width, height)))

    def fit(self, image: Image, plan: Plan) -> Image:
        _, resized, (width, height) = plan.stages
        left = (resized[0] - width) // 2  # negative for a small image, which the crop pads with black
        top = (resized[1] - height) // 2
        return image.resize(resized, self.resample).crop((left, top, left + width, top + height))


class LlavaSiglip(LlavaClip, frozen=True):
    size: Count | _Size = _Size(height=224, width=224)
    do_center_crop: bool = False
    image_mean: Channels = 0.5
    image_std: Channels = 0.5


class LlavaSquare(LlavaClip, frozen=True):
    """LLaVA's own processor, in which `do_pad` first centres the image on a square of the mean colour."""

    def plan(self, sides: Sides) -> Plan:
        return super().plan((max(sides), max(sides)) if self.do_pad else sides)

    def fit(self, image: Image, plan: Plan) -> Image:
        import PIL.Image

        width, height = plan.stages[0]
        colour = tuple(int(mean * 255) for mean in np.broadcast_to(self.image_mean, 3))
        canvas = PIL.Image.new("RGB", (width, height), colour)
        canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        return super().fit(canvas, plan)
