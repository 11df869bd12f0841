"""Finds where prompts part from each other. Those are the only places at which a recurrent state is worth saving."""

from __future__ import annotations

from collections import OrderedDict
from itertools import pairwise

import numpy as np

MAX_SAVES = 4  # of one request
KEPT_KEYS = 1 << 17


class Branching:
    """Counts the prompts, waiting or recent, that have had each page."""

    def __init__(self) -> None:
        self._counts: OrderedDict[bytes, int] = OrderedDict()  # the least recently seen first

    def count(self, keys: np.ndarray) -> None:
        for key in map(bytes, keys[::-1]):  # so that a prompt's first pages are the last to be forgotten
            self._counts[key] = self._counts.pop(key, 0) + 1
        while len(self._counts) > KEPT_KEYS:
            self._counts.popitem(last=False)

    def points(self, keys: np.ndarray) -> list[int]:
        """The numbers of pages after which other prompts leave one that has been counted; padded with 0."""
        counts = [*(self._counts.get(key, 1) for key in map(bytes, keys)), 1]
        gains = {
            pages: pages * (here - after) for pages, (here, after) in enumerate(pairwise(counts), 1) if here > after
        }
        best = sorted(gains, key=gains.__getitem__, reverse=True)
        return [*best, *[0] * MAX_SAVES][:MAX_SAVES]
