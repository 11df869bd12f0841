"""The rules for the pages of a cache group: windows, keys, eviction and fit.

The device loop applies them to JAX arrays, and the host planner to NumPy arrays.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from accel.engine.sizes import Sizes, ceil_div
from accel.errors import RequestError
from accel.media.item import Item
from accel.model import Array

KEY_WORDS = 4  # a page of a prompt is known by 128 bits of a hash chained over all pages up to it
DEPTHS, AGES = 1 << 13, 1 << 17  # the two parts of an eviction rank, which must fit 31 bits


class Pages(NamedTuple):
    """The records of a cache group's pages, or of the rows for saved states, which both drivers keep."""

    key: Array  # (pages, KEY_WORDS) of the prompt whose finished page this is...
    depth: Array  # (pages,) ...and its column; -1 if it cannot be shared
    used: Array  # (pages,) the clock when a request was last seen to hold it
    pinned: Array  # (pages,) references from outside the loop, such as open sequences

    @classmethod
    def empty(cls, count: int) -> Pages:
        return cls(
            key=np.zeros((count, KEY_WORDS), np.int32),
            depth=np.full(count, -1, np.int32),
            used=np.zeros(count, np.int32),
            pinned=np.zeros(count, np.int32),
        )


def first_visible(window: int | None, position: Any) -> Any:
    """The first position that the token at `position` attends to."""
    if window is None:
        return position * 0
    start = position + 1 - window
    return max(start, 0) if isinstance(start, int) else start.clip(0)


def page_keys(
    tokens: np.ndarray, page_size: int, salt: bytes = b"", media: Sequence[tuple[int, Item]] = ()
) -> np.ndarray:
    """A key for each whole page. Each hash covers the key before it, so equal keys mean equal prefixes.

    An item of `media` joins the chain, with its place, at the page of the token at which it starts.
    """
    marks = defaultdict[int, bytes](bytes)
    for start, item in media:
        marks[start // page_size] += item.digest + start.to_bytes(4)
    key = salt.ljust(4 * KEY_WORDS, b"\0")
    keys = []
    for column, page in enumerate(tokens[: len(tokens) // page_size * page_size].reshape(-1, page_size)):
        key = hashlib.blake2b(key + page.tobytes() + marks.get(column, b""), digest_size=4 * KEY_WORDS).digest()
        keys.append(key)
    return np.frombuffer(b"".join(keys), np.int32).reshape(-1, KEY_WORDS)


def resumable_columns(sizes: Sizes, found: Sequence[Array], column: Array) -> Array:
    """Whether a request can go on after each `column`, with the pages (or -1) that each group has `found` up to it.

    The columns are those of one request after another, each from 0. A sliding group needs only the pages that the next
    token can see.
    """
    running_max = np.maximum.accumulate if isinstance(column, np.ndarray) else lax.cummax
    entry = column.__array_namespace__().arange(len(column))
    usable = column >= 0
    for pages, window in zip(found, sizes.windows, strict=True):
        since_missing = entry + 1 - running_max((entry + 1) * (pages < 0))
        usable &= since_missing > column - first_visible(window, (column + 1) * sizes.page_size) // sizes.page_size
    return usable


def eviction_rank(pages: Pages, clock: Any) -> Array:
    """(pages,) the highest is taken first: pages without a key, then the oldest, and of a prompt its last page."""
    age = (clock - pages.used).clip(max=AGES - 2)
    age = age.__array_namespace__().where(pages.depth < 0, AGES - 1, age)
    return age * DEPTHS + pages.depth.clip(0, DEPTHS - 1)


def pages_needed(sizes: Sizes, window: int | None, tokens: int) -> int:
    """The most pages that a request of `tokens` holds in a group at one time."""
    whole = ceil_div(tokens, sizes.page_size)
    return whole if window is None else min(whole, ceil_div(window + sizes.max_chunk, sizes.page_size) + 2)


class Shortage(NamedTuple):
    """A pool that is too small for a request, even if no other request runs."""

    tokens: int  # the longest request that fits
    needed: int
    pages: int
    pinned: int

    @property
    def held(self) -> str:
        return f", of which open sequences hold {self.pinned}" if self.pinned else ""


def find_shortage(sizes: Sizes, pinned: Sequence[int], tokens: int) -> Shortage | None:
    """The tightest of the pools that cannot hold a request of `tokens`, if there is one."""
    shortages = []
    for window, pages, held in zip(sizes.windows, sizes.pages, pinned, strict=False):
        needed = pages_needed(sizes, window, tokens)
        if needed > pages - held:
            shortages.append(Shortage((pages - held) * sizes.page_size, needed, pages, held))
    return min(shortages, default=None)


def check_fit(sizes: Sizes, pinned: Sequence[int], prompt_len: int, limit: int) -> None:
    """Refuses a request that would feed the model `limit` tokens, if a pool is too small for that."""
    if shortage := find_shortage(sizes, pinned, limit):
        raise RequestError(
            f"{prompt_len} prompt tokens and the output after them need {shortage.needed} pages of {sizes.page_size} "
            f"tokens, but the pool has {shortage.pages}{shortage.held}; raise num_pages or lower max_tokens"
        )


def check_memory_fit(sizes: Sizes, items: Sequence[Item]) -> None:
    """Refuses items whose encodings the memory pool could not hold all at once."""
    assert sizes.memory is not None
    if len(items) > sizes.memory.items and not sizes.memory.is_attended:
        raise RequestError(f"the prompt's images make {len(items)} tiles, and the most is {sizes.memory.items}")
    needed = sum({item.digest: ceil_div(item.rows, sizes.page_size) for item in items}.values())
    if needed > sizes.memory.pages:
        raise RequestError(
            f"the encoder's results need {needed} pages of {sizes.page_size} rows, but their pool has "
            f"{sizes.memory.pages}; raise num_memory_pages"
        )
