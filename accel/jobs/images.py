"""The images of a row: those in its messages, and those in its media columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.api.pictures import split_images
from accel.errors import RequestError
from accel.media.sources import read_media
from accel.text.messages import is_image_place, take_image_parts, text_part

IMAGE_FIELDS = ("image", "images")  # the media columns of a vision model's rows, unless flags name others


@dataclass(frozen=True)
class Vision:
    """What reading a row needs to know of a model that takes images."""

    folder: Path | None  # of the files that rows may name
    has_chat_template: bool  # without one, a row's prompt must hold the placeholders


def read_images(columns: list[tuple[str, Any]], vision: Vision) -> list[bytes | Path]:
    """The image of each (column, path or data URL). None is decoded, and no file is read, until its row is due."""
    return [read_media(source, vision.folder, name) for name, source in columns]


def place_images(
    messages: list[Any], given: Sequence[bytes | Path], vision: Vision | None
) -> tuple[list[Any], Sequence[bytes | Path]]:
    """The messages with a bare part where each image stands, and the images in that order.

    Images that are `given` apart fill the messages' bare parts, or else open the first message of the user.
    """
    if vision is None:
        _refuse_images(messages)
        return messages, ()
    if not given:
        return split_images(messages, vision.folder)
    messages, parts = take_image_parts(messages)
    for place, part in parts:
        if not is_image_place(part):
            raise RequestError(f"the row has images both in a field of their own and in {place}; give them in one way")
    if parts:
        return messages, given
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        raise RequestError("the row has images, and no message of the user to put them in")
    content = messages[first].get("content") or []
    text = content if isinstance(content, list) else [text_part(content) if isinstance(content, str) else content]
    opened = {**messages[first], "content": [*({"type": "image"} for _ in given), *text]}
    return [*messages[:first], opened, *messages[first + 1 :]], given


def _refuse_images(messages: list[Any]) -> None:
    _, parts = take_image_parts(messages)
    if parts:
        raise RequestError(f"{parts[0][0]} is an image, and the model takes only text")
