"""What an open sequence holds between calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from accel.engine.pages import first_visible, page_keys
from accel.engine.planned.tree import common_prefix
from accel.engine.sizes import Sizes, ceil_div
from accel.media.item import Item


@dataclass(frozen=True, eq=False)
class History:
    """A sequence's tokens and pages. Whatever is missing from the pools is computed from the tokens again.

    No array is ever changed, so a fork is the same value under another handle.
    """

    tokens: np.ndarray  # int32; -1 - i stands for embeddings[i]
    embeddings: tuple[np.ndarray, ...] = ()
    tables: tuple[np.ndarray, ...] = ()  # for each group, the page of each column below `cached`; -1 behind a window
    cached: int = 0
    logits: np.ndarray | None = None  # after the last token
    from_file: bool = False  # then its pages are offered to no other request...
    floor: int = 0  # ...and they hold the windows of no shorter length than this
    memory: Item | None = None  # what it attends to; that is encoded again if its pages have been taken

    @classmethod
    def empty(cls, memory: Item | None = None) -> History:
        return cls(np.zeros(0, np.int32), memory=memory)

    def uncached(self) -> History:
        return History(self.tokens, self.embeddings, logits=self.logits, memory=self.memory)

    def extended(self, tokens: np.ndarray, embeddings: Sequence[np.ndarray]) -> History:
        """The history with `tokens` appended. Negative ones number `embeddings`, from -1 down."""
        if not len(tokens):
            return self
        tokens = np.concatenate([self.tokens, np.where(tokens < 0, tokens - len(self.embeddings), tokens)])
        return replace(self, tokens=tokens, embeddings=(*self.embeddings, *embeddings), logits=None)

    def cut(self, length: int, sizes: Sizes) -> History:
        """Its first `length` tokens. They are uncached if they need pages that it gave up, or an earlier state."""
        if length == len(self.tokens):
            return self
        tokens = self.tokens[:length]
        embeddings = self.embeddings[: np.count_nonzero(tokens < 0)]
        cached = min(length, self.cached)
        tables = tuple(table[: ceil_div(cached, sizes.page_size)] for table in self.tables)
        pairs = zip(tables, sizes.windows, strict=False)
        visible = [table[first_visible(window, cached - 1) // sizes.page_size :] for table, window in pairs]
        lacks_state = sizes.saved_states and cached < self.cached
        if lacks_state or cached < max(self.floor, 1) or any((table < 0).any() for table in visible):
            return History(tokens, embeddings, memory=self.memory)
        return replace(self, tokens=tokens, embeddings=embeddings, tables=tables, cached=cached, logits=None)

    def shared_length(self, other: History) -> int:
        """How many leading tokens and embeddings the two have in common."""
        length = common_prefix(self.tokens, other.tokens)
        for index, position in enumerate(np.flatnonzero(self.tokens[:length] < 0)):
            if not np.array_equal(self.embeddings[index], other.embeddings[index]):
                return int(position)
        return length

    def keys(self, length: int, page_size: int) -> np.ndarray:
        """The keys of the whole pages below `length` that are known by their token ids alone."""
        if self.embeddings:
            length = min(length, int(np.argmax(self.tokens < 0)))
        media = [] if self.memory is None else [(0, self.memory)]
        return page_keys(self.tokens[: 0 if self.from_file else length], page_size, media=media)


def count_references(histories: Iterable[History], group: int, num_pages: int) -> np.ndarray:
    """(pages,) how many of `histories` hold each page of a group."""
    held = np.concatenate([[-1], *(history.tables[group] for history in histories if history.tables)])
    return np.bincount(held + 1, minlength=num_pages + 1)[1:].astype(np.int32)
