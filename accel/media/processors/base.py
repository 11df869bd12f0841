"""What all image processors share. Settings have the names, defaults and arithmetic of transformers' Pillow ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np

from accel.media.geometry import Sides
from accel.package.configs import Configs
from accel.package.facts import Record

if TYPE_CHECKING:
    from PIL.Image import Image

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Filter = Annotated[int, msgspec.Meta(ge=0, le=5)]  # Pillow's numbers
Channels = float | tuple[float, float, float]

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Box(Record, frozen=True):
    height: Count
    width: Count

    @property
    def sides(self) -> Sides:
        return self.width, self.height


@dataclass(frozen=True)
class Plan:
    """What becomes of an image, known from its size alone."""

    text: str  # takes the place of its placeholder
    rows: int  # image tokens for each item
    stages: tuple[Sides, ...]  # its size at the start, and after each step of `Processor.fit`
    num_items: int = 1
    grid: tuple[int, int] | None = None  # as `Item.grid`


class Processor(Record, frozen=True):
    """A family's settings, and its steps: `plan` from an image's size, `fit` in 8 bits, then `inputs` in floats."""

    image_token: str = "<image>"  # the one that an image's features replace
    do_convert_rgb: bool = True  # an encoder takes nothing else, so this is always done
    do_resize: bool = True
    resample: Filter = BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5

    def __post_init__(self) -> None:
        if not np.isfinite(np.hstack([self.rescale_factor, self.image_mean, self.image_std])).all():
            raise ValueError("rescale_factor, image_mean and image_std must be finite")
        if not np.all(self.image_std):
            raise ValueError("image_std has a zero")

    @classmethod
    def model_settings(cls, configs: Configs) -> dict[str, Any]:
        """Settings that follow from the model's own config, for where the processor's files leave them out."""
        return {}

    @classmethod
    def respelled(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings under the names of the fields, where transformers has several. May raise `ValueError`."""
        return settings

    @property
    def placeholder(self) -> str:
        """What stands for a whole image in a prompt."""
        return self.image_token

    @property
    def fixed_settings(self) -> tuple[str, ...]:
        """The settings that the encoder was built for, which a request cannot change."""
        raise NotImplementedError

    def plan(self, sides: Sides) -> Plan:
        raise NotImplementedError

    def fit(self, image: Image, plan: Plan) -> Image:
        """The image at the last size of its plan."""
        for sides in plan.stages[1:]:
            image = image.resize(sides, self.resample)
        return image

    def inputs(self, fitted: Image, index: int) -> dict[str, np.ndarray]:
        """The encoder's inputs for one of the image's items."""
        return {"pixel_values": self.planes(fitted)[None]}

    def floats(self, image: Image) -> np.ndarray:
        """The rescaled and normalised pixels, as (height, width, 3)."""
        pixels = np.asarray(image)
        pixels = (pixels * self.rescale_factor if self.do_rescale else pixels).astype(np.float32)
        if self.do_normalize:
            pixels -= np.array(self.image_mean, np.float32)
            pixels /= np.array(self.image_std, np.float32)
        return pixels

    def planes(self, image: Image) -> np.ndarray:
        """The same, as (3, height, width)."""
        return np.ascontiguousarray(self.floats(image).transpose(2, 0, 1))
