"""Perplexity over documents of any length, through a sliding window."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from accel.api.scoring import Scorer, Span
from accel.errors import RequestError, naming
from accel.options import check_number

if TYPE_CHECKING:
    from accel.api.llm import LLM

DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class Perplexity:
    """Totals over all documents. Words and bytes, and the figures made from them, are None if one was given as ids."""

    perplexity: float  # for each token
    word_perplexity: float | None
    bits_per_byte: float | None
    loglikelihood: float
    tokens: int
    words: int | None  # separated by white space
    bytes: int | None  # in UTF-8
    window: int
    stride: int
    document_loglikelihoods: list[float]


class Windows(NamedTuple):
    spans: list[Span]
    counts: list[int]  # scored tokens of each document
    window: int
    stride: int


def perplexity(
    llm: LLM, documents: Any, *, window: int | None = None, stride: int | None = None, use_tqdm: bool = True
) -> Perplexity:
    """Scores each token of each document (text or ids) once. The model sees `window` tokens, which move by `stride`."""
    scorer, documents = Scorer(llm.runtime), as_documents(documents)
    return measure(scorer, documents, cut_windows([scorer], documents, window, stride), use_tqdm)


def measure(scorer: Scorer, documents: Sequence[Any], windows: Windows, use_tqdm: bool) -> Perplexity:
    logprobs = scorer.score(windows.spans, use_tqdm).logprob.astype(np.float64)
    total, words, size = float(logprobs.sum()), None, None
    if all(isinstance(document, str) for document in documents):
        words, size = sum(len(text.split()) for text in documents), sum(len(text.encode()) for text in documents)
    return Perplexity(
        perplexity=per_item(total, len(logprobs)),
        word_perplexity=per_item(total, words) if words else None,
        bits_per_byte=-total / size / math.log(2) if size else None,
        loglikelihood=total,
        tokens=len(logprobs),
        words=words,
        bytes=size,
        window=windows.window,
        stride=windows.stride,
        document_loglikelihoods=[float(part.sum()) for part in np.split(logprobs, np.cumsum(windows.counts)[:-1])],
    )


def per_item(loglikelihood: float, count: int) -> float:
    try:
        return math.exp(-loglikelihood / count)
    except OverflowError:  # a script without spaces has very long "words"
        return math.inf


def as_documents(documents: Any) -> list[Any]:
    if isinstance(documents, str | bytes) or not isinstance(documents, Iterable):
        return [documents]
    documents = list(documents)
    return [documents] if documents and isinstance(documents[0], Integral) else documents


def cut_windows(
    scorers: Sequence[Scorer],
    documents: Sequence[Any],
    window: int | None,
    stride: int | None,
    names: Sequence[str] | None = None,
) -> Windows:
    """Windows that suit all of `scorers`, in the first one's tokens. `names` are what errors call the documents."""
    scorer, (capacity, reason) = scorers[0], min(scorer.capacity for scorer in scorers)
    window = min(max(capacity, 1), DEFAULT_WINDOW) if window is None else window
    stride = window if stride is None else stride
    check_number("window", window, 1, integer=True)
    check_number("stride", stride, 1, window, integer=True)
    if window > capacity:
        raise RequestError(f"window is {window}, but {reason}")
    encode, spans, counts = scorer.encoder(documents), list[Span](), []
    for index, document in enumerate(documents):
        with naming(names[index] if names else f"document {index}"):
            tokens = encode(document, "the document")
        if not np.array_equal(tokens[:1], scorer.start):
            tokens = np.concatenate([scorer.start, tokens])
        spans += rolling(tokens, window, stride)
        counts.append(max(len(tokens) - 1, 0))
    if not spans:
        raise RequestError("the documents have no token to score")
    return Windows(spans, counts, window, stride)


def rolling(tokens: np.ndarray, window: int, stride: int) -> Iterator[Span]:
    """Spans that score each token but the first once. The last window reaches back, so that it too is full."""
    first = 1
    while first < len(tokens):
        end = min(first + (window if first == 1 else stride), len(tokens))
        start = max(end - window - 1, 0)
        yield Span(tokens[start:end], first - start)
        first = end
