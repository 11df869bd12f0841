"""Cuts the tokens of a text or a pair to a length, as transformers does, and keeps the special tokens around them.

The tokenizers library can too, but before 1.0 it also builds every pair of the cut-off pieces, which takes gigabytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from accel.errors import RequestError
from accel.text.tokenizer import Tokenizer

STRATEGIES = ("longest_first", "only_first", "only_second")


class Truncation(NamedTuple):
    strategy: str  # which text of a pair loses tokens
    side: str  # the end that is cut off


@dataclass(frozen=True)
class Truncator:
    tokenizer: Tokenizer

    def kept(
        self, text: str | tuple[str, str], length: int, limit: int, truncation: Truncation, has_special_tokens: bool
    ) -> list[int]:
        """The places of the `limit` tokens that remain, among the `length` that `text` was encoded to."""
        is_pair = not isinstance(text, str)
        gaps = self._gaps[is_pair] if has_special_tokens else [0] * (2 + is_pair)
        total, budget = length - sum(gaps), limit - sum(gaps)
        if budget < 0:
            raise RequestError(f"the text cannot be cut to {limit} tokens: it has {sum(gaps)} special ones")
        first = len(self.tokenizer.encode(text[0], add_special_tokens=False)) if is_pair else total
        counts = first, total - first
        shares = _shares(*counts, budget, truncation.strategy)
        if shares is None:
            raise RequestError(f"the text cannot be cut to {limit} tokens by {truncation.strategy}")

        places, start = list(range(gaps[0])), gaps[0]
        for count, share, gap in zip(counts, shares, gaps[1:], strict=False):
            skipped = count - share if truncation.side == "left" else 0
            places += range(start + skipped, start + skipped + share)
            places += range(start + count, start + count + gap)
            start += count + gap
        return places

    @cached_property
    def _gaps(self) -> list[list[int]]:
        """How many special tokens stand before, between and after the texts: for one, and for a pair."""
        word = self.tokenizer.encode("a", add_special_tokens=False)
        (single, _), (pair, _) = self.tokenizer.encode_inputs(["a", ("a", "a")])
        before, first = single.index(word[0]), pair.index(word[0])
        second = pair.index(word[0], first + len(word))
        return [
            [before, len(single) - before - len(word)],
            [first, second - first - len(word), len(pair) - second - len(word)],
        ]


def _shares(first: int, second: int, budget: int, strategy: str) -> tuple[int, int] | None:
    """How many tokens each text keeps; None if the one that may be cut would be left with none."""
    if strategy == "only_first":
        return (budget - second, second) if budget > second else None
    if strategy == "only_second":
        return (first, budget - first) if budget > first else None
    shorter = min(first, second, budget // 2)
    return (shorter, budget - shorter) if first <= second else (budget - shorter, shorter)
