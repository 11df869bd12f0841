"""Turns what a served workflow would give its encoder into the items of one row's request."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from accel.api.requests import token_array
from accel.engine import Engine
from accel.engine.pages import check_memory_fit
from accel.errors import RequestError
from accel.media.item import Item
from accel.workflow.served import EncoderCall, NotServable

Values = Mapping[str, np.ndarray]


def row_media(engine: Engine, call: EncoderCall, values: Values, prompt: np.ndarray) -> list[tuple[int, Item]]:
    """`Request.media`, from the row's inputs and what preprocessing has made of them. May raise `NotServable`."""
    if missing := [value for value in call.values.values() if value not in values]:
        raise RequestError(f"'{missing[0]}' is read, and has no value")
    inputs = {name: values[value] for name, value in call.values.items()}
    if call.encoder.kind == "image":
        media = _images(call, inputs, prompt)
    else:
        for name in (name for name, array in inputs.items() if array.shape[:1] != (1,)):
            raise RequestError(f"'{call.values[name]}' has the shape {list(inputs[name].shape)}, which is not one row")
        is_text = call.encoder.kind == "text"
        media = [(0, _source(engine, call, inputs) if is_text else Item.of(engine.sizes.memory_rows, **inputs))]
    check_memory_fit(engine.sizes, [item for _, item in media])
    return media


def _source(engine: Engine, call: EncoderCall, inputs: Values) -> Item:
    """A text without the padding that its mask marks."""
    mask = inputs.get("attention_mask", np.ones_like(inputs["input_ids"]))
    length = int(np.count_nonzero(mask))
    if mask.shape != inputs["input_ids"].shape or not (mask[0, :length] == 1).all():
        raise NotServable(f"'{call.values['attention_mask']}' is not ones and then zeros, one for each token")
    most = engine.memory.encoder.max_len or engine.model.max_len
    if not 0 < length <= most:
        raise RequestError(f"'{call.values['input_ids']}' has {length} tokens, and the encoder takes from 1 to {most}")
    unpadded = {name: array[:, :length] for name, array in inputs.items() if name != "attention_mask"}
    token_array(unpadded["input_ids"][0], engine.model.vocab_size, f"'{call.values['input_ids']}'")
    return Item.of(length, **unpadded)


def _images(call: EncoderCall, inputs: Values, prompt: np.ndarray) -> list[tuple[int, Item]]:
    """The prompt's image tokens are dealt to the images in order, in proportion to their sizes."""
    places = np.flatnonzero(prompt == call.image_token)
    if not len(places):
        return []
    images = _each_image(inputs)
    sizes = np.array([image["pixel_values"].size for image in images], np.int64)
    counts, rest = np.divmod(sizes * len(places), max(sizes.sum(), 1))
    runs = np.split(places, np.cumsum(counts)[:-1])
    if not images or rest.any() or not all(len(run) and run[-1] - run[0] == len(run) - 1 for run in runs):
        raise NotServable(
            f"the prompt has {len(places)} image tokens ({call.image_token}), which are not one unbroken run for "
            f"each of the {len(images)} images in '{call.values['pixel_values']}'"
        )
    return [(int(run[0]), Item.of(len(run), **image)) for run, image in zip(runs, images, strict=True)]


def _each_image(inputs: Values) -> list[dict[str, np.ndarray]]:
    """Images lie along the first axis: as one entry each, or as the patches that a grid's row counts."""
    pixels = inputs["pixel_values"]
    grids = [array for array in inputs.values() if array.dtype.kind in "iu" and array.shape[1:] == (3,)]
    if pixels.ndim == 2 and len(grids) == 1 and grids[0].prod(axis=1).sum() == len(pixels):
        parts = np.split(pixels, np.cumsum(grids[0].prod(axis=1))[:-1])
    elif pixels.ndim > 2:
        parts = [image[None] for image in pixels]
    else:
        return [dict(inputs)]
    others = {name: array for name, array in inputs.items() if name != "pixel_values"}
    if any(array.shape[:1] != (len(parts),) for array in others.values()):
        return [dict(inputs)]
    return [
        {"pixel_values": part} | {name: array[index, None] for name, array in others.items()}
        for index, part in enumerate(parts)
    ]
