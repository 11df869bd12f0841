"""Idefics3 and SmolVLM: square tiles, row by row, and then the whole image at a tile's size. Each is an item."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from accel.media.geometry import Sides
from accel.media.processors.base import LANCZOS, Count, Filter, Plan, Processor
from accel.package.configs import Configs
from accel.package.facts import Record

if TYPE_CHECKING:
    from PIL.Image import Image

_BORDER = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # whatever `size` says


class _Edge(Record, frozen=True):
    longest_edge: Count


class Idefics3(Processor, frozen=True):
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)  # a tile
    resample: Filter = LANCZOS
    do_image_splitting: bool = True
    do_pad: bool = True  # tiles are all of one size, so there is never anything to pad
    image_seq_len: Count = 169

    @classmethod
    def model_settings(cls, configs: Configs) -> dict[str, Any]:
        tile = configs.get("config.json", "vision_config.image_size", Count)
        patch = configs.get("config.json", "vision_config.patch_size", Count)
        factor = configs.get("config.json", "scale_factor", Count)
        if not (tile and patch and factor):
            return {}
        return {"max_image_size": {"longest_edge": tile}, "image_seq_len": (tile // patch) ** 2 // factor**2}

    @property
    def fixed_settings(self) -> tuple[str, ...]:
        return "max_image_size", "image_seq_len"

    def plan(self, sides: Sides) -> Plan:
        tile = self.max_image_size.longest_edge
        resized = _at_longest_edge(sides, self.size.longest_edge) if self.do_resize else sides
        tiled = _in_whole_tiles(resized, tile) if self.do_image_splitting else (tile, tile)
        across, down = tiled[0] // tile, tiled[1] // tile
        tokens = self.image_token * self.image_seq_len
        whole = f"{_BORDER}<global-img>{tokens}{_BORDER}"
        if across * down == 1:
            return Plan(whole, self.image_seq_len, (sides, resized, tiled))
        lines = [
            "".join(f"{_BORDER}<row_{row}_col_{column}>{tokens}" for column in range(1, across + 1))
            for row in range(1, down + 1)
        ]
        return Plan("\n".join([*lines, "", whole]), self.image_seq_len, (sides, resized, tiled), across * down + 1)

    def inputs(self, fitted: Image, index: int) -> dict[str, np.ndarray]:
        tile = self.max_image_size.longest_edge
        row, column = divmod(index, fitted.width // tile)
        left, top = column * tile, row * tile
        if top < fitted.height:
            part = fitted.crop((left, top, left + tile, top + tile))
        else:
            part = fitted.resize((tile, tile), self.resample)
        mask = np.ones((1, 1, tile, tile), bool)
        return {"pixel_values": self.planes(part)[None, None], "pixel_attention_mask": mask}


def _at_longest_edge(sides: Sides, edge: int) -> Sides:
    """The sides in proportion, with the shorter one rounded up to an even number."""
    short = _shorter_side(sides, edge)
    resized = _oriented(sides, edge, max(short + short % 2, 1))
    if max(resized) <= _LONGEST_EDGE:
        return resized
    return _oriented(resized, _LONGEST_EDGE, max(_shorter_side(resized, _LONGEST_EDGE), 1))


def _in_whole_tiles(sides: Sides, tile: int) -> Sides:
    long = math.ceil(max(sides) / tile) * tile
    short = math.ceil(_shorter_side(sides, long) / tile) * tile
    return _oriented(sides, long, max(short, tile))


def _shorter_side(sides: Sides, long: int) -> int:
    """The other side, when the longer becomes `long`. The order of the operations decides how it rounds."""
    width, height = sides
    aspect = width / height
    return int(long / aspect if width >= height else long * aspect)


def _oriented(like: Sides, long: int, short: int) -> Sides:
    return (long, short) if like[0] >= like[1] else (short, long)
