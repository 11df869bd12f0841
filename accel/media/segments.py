"""Splits the tokens of one window of speech at its timestamps, and says where the next window begins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple


@dataclass(slots=True)
class Segment:
    """A stretch of speech, with the fields of OpenAI's `verbose_json`. The last four are those of its window."""

    id: int
    seek: int  # the frame at which its window begins
    start: float  # in seconds
    end: float
    text: str
    tokens: list[int]  # its timestamps included
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Span(NamedTuple):
    """Its times are timestamp indices, and so count from the start of the window."""

    start: int
    end: int | None  # None if no timestamp closes it
    tokens: list[int]


def split_window(tokens: Sequence[int], first_timestamp: int) -> tuple[list[Span], int | None]:
    """The spans of a window's tokens, and the timestamp from which to listen again; None if the window is done.

    Spans part between adjacent timestamps. If the last of several is not closed, the window's end or the limit on
    tokens has cut it short, and the next window begins where the one before it closed.
    """
    times = [token - first_timestamp for token in tokens]  # negative for text
    cuts = [index for index in range(1, len(times)) if times[index - 1] >= 0 and times[index] >= 0]
    spans = []
    for begin, end in pairwise([0, *cuts, len(times)]):
        is_closed = end - begin > 1 and times[end - 1] >= 0
        start = max(times[begin], 0) if cuts else 0
        spans.append(Span(start, times[end - 1] if is_closed else None, list(tokens[begin:end])))
    is_unfinished = bool(cuts) and spans[-1].end is None
    return spans, (spans[-2].end or None) if is_unfinished else None
