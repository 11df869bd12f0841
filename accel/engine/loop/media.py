"""Where a request's encodings lie: as words that the host writes, and as the inputs of a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel.engine.sizes import MemorySizes
from accel.media.item import Item


class Placed(NamedTuple):
    """One item of a request. The request's words are one of these for each item, and then a block table."""

    start: Any  # its first token in the prompt
    rows: Any
    column: Any  # its first in the table
    width: Any  # of its grid; 0 for none
    shift: Any  # what the positions of its tokens are ahead of their indices...
    shift_after: Any  # ...and those of the text after it


def media_words(sizes: MemorySizes | None) -> int:
    return sizes.items * len(Placed._fields) + sizes.columns if sizes else 0


def placed_words(sizes: MemorySizes, media: Sequence[tuple[int, Item]], pages: Sequence[Sequence[int]]) -> np.ndarray:
    """The words of a request whose items have these `pages`. An image takes the positions of its grid's longer side."""
    words = np.zeros(media_words(sizes), np.int32)
    placed, table = _split(words, sizes)
    column = shift = 0
    for index, ((start, item), own) in enumerate(zip(media, pages, strict=True)):
        after = shift + (max(item.grid) - item.rows if item.grid else 0)
        placed[index] = Placed(start, item.rows, column, item.grid[1] if item.grid else 0, shift, after)
        table[column : column + len(own)] = own
        column, shift = column + len(own), after
    return words


def _split(words: Any, sizes: MemorySizes) -> tuple[Any, Any]:
    placed, table = words[..., : -sizes.columns], words[..., -sizes.columns :]
    return placed.reshape(*words.shape[:-1], sizes.items, -1), table


def cross_memory(words: jax.Array, sizes: MemorySizes) -> tuple[jax.Array, jax.Array]:
    """`Batch.memory`, from the words of every slot."""
    placed, table = _split(words, sizes)
    return table, Placed(*placed[:, 0].T).rows


def image_inputs(
    words: jax.Array, counts: jax.Array, sizes: MemorySizes, page_size: int, slot: jax.Array, index: jax.Array
) -> dict[str, jax.Array]:
    """`Batch.inputs` for the token at `index` of `slot`, in each row. A slot has `counts` items."""
    placed, table = _split(words, sizes)
    begun = (jnp.arange(sizes.items) < counts[slot, None]) & (placed[slot, :, 0] <= index[:, None])
    last = begun.sum(1, dtype=jnp.int32) - 1
    item = Placed(*jnp.where(last >= 0, placed[slot, last].T, 0))
    row = index - item.start
    inside = row < item.rows
    page = jnp.where(inside, table[slot, item.column + row // page_size], -1)

    y, x = jnp.divmod(row, jnp.maximum(item.width, 1))
    on_grid = item.start + item.shift + jnp.stack([jnp.zeros_like(row), y, x])
    axes = jnp.where(inside & (item.width > 0), on_grid, index + item.shift_after)
    return {"features": jnp.stack([page, row % page_size], 1), "axes": axes.T}
