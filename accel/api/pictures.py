"""Prompts with images: takes the images out of a conversation, and expands each one's placeholder into its tokens."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from accel.errors import PackageError, RequestError, naming
from accel.media.image_items import ImageItemMaker
from accel.media.item import Item
from accel.media.processors import Processor, find_processor, with_overrides
from accel.media.sources import read_media
from accel.options import check_number, refuse_options
from accel.package import Package
from accel.text import Tokenizer
from accel.text.messages import IMAGE_FIELDS, take_image_parts

log = logging.getLogger(__name__)

DEFAULT_IMAGE_LIMIT = 999  # for one prompt, as in vLLM


def image_prompter(
    package: Package,
    tokenizer: Tokenizer,
    limit_mm_per_prompt: Mapping[str, Any] | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    folder: Path | None = None,
) -> ImagePrompter:
    """`mm_processor_kwargs` hold for every prompt. An image that is given as a string may name a file in `folder`."""
    processor = with_overrides(find_processor(package.configs, tokenizer), mm_processor_kwargs)
    for token in (processor.placeholder, processor.image_token):
        if tokenizer.encode(token * 2, add_special_tokens=False).count(tokenizer.convert_tokens_to_ids(token)) != 2:
            raise PackageError(f"{package.root}: the tokenizer has no token {token}, which stands for an image")
    return ImagePrompter(processor, tokenizer, _image_limit(limit_mm_per_prompt), folder)


class ImagePrompter:
    def __init__(self, processor: Processor, tokenizer: Tokenizer, limit: int, folder: Path | None) -> None:
        self.processor = processor
        self.image_token_id: int = tokenizer.convert_tokens_to_ids(processor.image_token)
        self._placeholder_id: int = tokenizer.convert_tokens_to_ids(processor.placeholder)
        self._tokenizer = tokenizer
        self._limit = limit
        self._folder = folder
        self._maker = ImageItemMaker()

    def prompt(
        self,
        prompt: Any,
        images: Any,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        add_special_tokens: bool = True,
    ) -> tuple[np.ndarray, list[tuple[int, Item]]]:
        """The expanded prompt's ids, and the start of each run of image tokens with the item that fills it.

        `prompt` is text or ids, with one placeholder for each image or already expanded. `images` is one or a list.
        """
        processor = with_overrides(self.processor, mm_processor_kwargs)
        sources = _listed(images)
        if len(sources) > self._limit:
            raise RequestError(f"the prompt has {len(sources)} images, and limit_mm_per_prompt allows {self._limit}")
        ids = self._tokenizer.encode(prompt, add_special_tokens) if isinstance(prompt, str) else _checked_ids(prompt)
        placeholders = ids.count(self._placeholder_id)
        image_tokens = ids.count(self.image_token_id)
        is_expanded = image_tokens > (len(sources) if self.image_token_id == self._placeholder_id else 0)
        if placeholders != len(sources) and not (is_expanded and sources):
            raise RequestError(self._mismatch(placeholders, len(sources)))

        texts: list[str] = []
        items: list[Item] = []
        for index, source in enumerate(sources):
            if isinstance(source, str):
                source = read_media(source, self._folder, f"image {index}")
            with naming(f"image {index}"):
                text, own_items = self._maker.items(source, processor)
            texts.append(text)
            items += own_items
        if isinstance(prompt, str) and sources and not is_expanded:
            ids = self._tokenizer.encode(self._expanded_text(prompt, texts), add_special_tokens)
        elif sources and not is_expanded:
            ids = self._expanded_ids(ids, texts)

        array = np.array(ids, np.int32)
        starts = _run_starts(np.flatnonzero(array == self.image_token_id), items)
        if starts is None:
            runs = f"{sum(item.rows for item in items)} {processor.image_token} in {len(items)} runs"
            raise RequestError(f"{self._mismatch(placeholders, len(sources))}, or their whole expansion with {runs}")
        return array, list(zip(starts, items, strict=True))

    def _expanded_text(self, prompt: str, texts: list[str]) -> str:
        pieces = prompt.split(self.processor.placeholder)
        if len(pieces) != len(texts) + 1:
            raise RequestError(self._mismatch(len(pieces) - 1, len(texts)))
        return "".join(piece + text for piece, text in zip(pieces, [*texts, ""], strict=True))

    def _expanded_ids(self, ids: list[int], texts: list[str]) -> list[int]:
        """Ids that are the tokenizer's own for some text expand as that text does, where newlines may join."""
        tokenizer = self._tokenizer
        spelled = tokenizer.decode(ids)
        if tokenizer.encode(spelled, add_special_tokens=False) == ids:
            return tokenizer.encode(self._expanded_text(spelled, texts), add_special_tokens=False)
        expansions = iter(tokenizer.encode_batch(texts, add_special_tokens=False))
        return [new for old in ids for new in (next(expansions) if old == self._placeholder_id else [old])]

    def _mismatch(self, placeholders: int, images: int) -> str:
        counts = f"{placeholders} of the placeholder {self.processor.placeholder} for {_count(images)}"
        return f"the prompt has {counts}; write one for each image"


def split_images(conversation: Any, folder: Path | None) -> tuple[Any, list[Any]]:
    """The conversation with a bare `{"type": "image"}` for each image part, and the images in their order.

    A conversation with no image comes back as it is.
    """
    conversation, parts = take_image_parts(conversation)
    return conversation, [_image_in(part, folder, place) for place, part in parts]


def _image_in(part: Mapping[str, Any], folder: Path | None, place: str) -> Any:
    with naming(place):
        refuse_options("an image part", map(str, part.keys() - {*IMAGE_FIELDS, "type", "detail", "uuid"}))
    names = [name for name in IMAGE_FIELDS if name in part]
    if len(names) != 1:
        raise RequestError(f"{place}: an image part needs one of {', '.join(IMAGE_FIELDS)}, and has {len(names)}")
    source, detail = part[names[0]], part.get("detail")
    if isinstance(source, Mapping):  # OpenAI's {"url", "detail"}, or a data set's {"bytes", "path"}
        detail = source.get("detail") or detail
        source = source.get("url") or source.get("bytes") or source.get("path")
    if detail not in (None, "auto"):
        _warn_of_detail()
    if names == ["base64"] and isinstance(source, str) and not source.startswith("data:"):
        source = f"data:;base64,{source}"
    if source is None or isinstance(source, str | Path):
        return read_media(source, folder, place)
    return source


@cache
def _warn_of_detail() -> None:
    log.warning("An image's `detail` has no effect; its size is set with mm_processor_kwargs")


def _image_limit(limits: Any) -> int:
    limits = {} if limits is None else limits
    if not isinstance(limits, Mapping):
        raise RequestError(f"limit_mm_per_prompt must be a dict such as {{'image': 2}}, not {limits!r:.60}")
    refuse_options("limit_mm_per_prompt", map(str, limits.keys() - {"image", "video", "audio"}))
    limit = limits.get("image", DEFAULT_IMAGE_LIMIT)
    check_number("limit_mm_per_prompt['image']", limit, 0, integer=True)
    return int(limit)


def _listed(images: Any) -> Sequence[Any]:
    if images is None:
        return []
    is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4
    return list(images) if is_batch else [images]


def _checked_ids(prompt: Any) -> list[int]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    is_list = isinstance(ids, list | tuple)
    if not is_list or not all(isinstance(token, int | np.integer) and 0 <= token < 2**31 for token in ids):
        raise RequestError(f"the prompt must be text or a list of token ids, not {prompt!r:.60}")
    return [int(token) for token in ids]


def _run_starts(positions: np.ndarray, items: list[Item]) -> list[int] | None:
    """Where each item begins among the image tokens at `positions`; None unless each gets one unbroken run."""
    rows = np.array([item.rows for item in items], np.int64)
    if rows.sum() != len(positions):
        return None
    ends = np.cumsum(rows)
    starts = positions[ends - rows]
    return starts.tolist() if (positions[ends - 1] - starts == rows - 1).all() else None


def _count(images: int) -> str:
    return "1 image" if images == 1 else f"{images} images"
