"""Makes an image's items, which hold as little as they can until the encoder runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from accel.errors import RequestError, naming
from accel.media.geometry import check_aspect
from accel.media.images import check_pixels, open_image, read_image_file
from accel.media.item import Item, digest_of
from accel.media.processors import Plan, Processor

if TYPE_CHECKING:
    from PIL.Image import Image

_Fit = Callable[[], "Image"]

_RECENT_IMAGES = 2
_BYTES_PER_PIXEL = 4  # as Pillow stores RGB


class ImageItemMaker:
    """An image waits in the smallest of its forms: encoded, decoded or resized. Its floats are made item by item.

    An image's items are loaded one after another, so they share one resize through a cache of the last few.
    """

    def __init__(self) -> None:
        self._fitted: Callable[[_Fit], Image] = lru_cache(_RECENT_IMAGES)(lambda fit: fit())

    def items(self, source: Any, processor: Processor) -> tuple[str, list[Item]]:
        """The text that stands for an image in a prompt, and its items. Nothing is read from `source` afterwards."""
        path = source if isinstance(source, Path) else None
        source = source if path is None else read_image_file(path)
        with nullcontext() if path is None else naming(str(path)):
            image = open_image(source)
            plan = _checked_plan(image, processor)
        fit = _deferred_fit(source if isinstance(source, bytes) else None, image, processor, plan)
        digest = digest_of(image.tobytes(), repr((image.size, processor)).encode())

        def load(index: int) -> dict[str, np.ndarray]:
            return processor.inputs(self._fitted(fit), index)

        return plan.text, [
            Item(digest_of(digest, np.array([index])), plan.rows, partial(load, index), plan.grid)
            for index in range(plan.num_items)
        ]


def _checked_plan(image: Image, processor: Processor) -> Plan:
    check_aspect(image.size)
    plan = processor.plan(image.size)
    for sides in plan.stages:
        check_pixels(sides, "the resized image")
    if plan.rows < 1:
        raise RequestError(f"the image is {image.width} x {image.height}, too small for one token")
    return plan


def _deferred_fit(encoded: bytes | None, image: Image, processor: Processor, plan: Plan) -> _Fit:
    decoded_bytes = _BYTES_PER_PIXEL * math.prod(image.size)
    fitted_bytes = _BYTES_PER_PIXEL * math.prod(plan.stages[-1])
    if encoded is not None and len(encoded) < min(decoded_bytes, fitted_bytes):
        return lambda: processor.fit(open_image(encoded), plan)
    if decoded_bytes < fitted_bytes:
        return lambda: processor.fit(image, plan)
    fitted = processor.fit(image, plan)
    return lambda: fitted
