"""How far one model's predictions are from another's, such as a quantised export's from its source's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from accel.api.scoring import Scorer, Span
from accel.evaluate.documents import as_documents, cut_windows, per_item

if TYPE_CHECKING:
    from accel.api.llm import LLM


@dataclass(frozen=True)
class Comparison:
    """Over the scored tokens. The divergence is KL(reference || model) over the whole vocabulary, in nats."""

    kl_divergence: float  # the mean
    kl_divergence_p99: float
    kl_divergence_max: float
    top1_agreement: float  # the share of positions where both models find the same token likeliest
    perplexity: float
    reference_perplexity: float
    perplexity_change: float  # relative: 0.02 is 2% above the reference
    tokens: int
    window: int | None  # None where pairs were scored
    stride: int | None


def compare(
    llm: LLM,
    reference: LLM,
    documents: Any,
    *,
    window: int | None = None,
    stride: int | None = None,
    use_tqdm: bool = True,
) -> Comparison:
    """Runs two models of one vocabulary over the same windows as `perplexity`."""
    own, other = Scorer(llm.runtime), Scorer(reference.runtime)
    own.check_comparable(other)
    windows = cut_windows([own, other], as_documents(documents), window, stride)
    return compare_spans(own, other, windows.spans, use_tqdm, windows.window, windows.stride)


def compare_spans(
    own: Scorer, other: Scorer, spans: Sequence[Span], use_tqdm: bool, window: int | None, stride: int | None
) -> Comparison:
    found = own.compare(other, spans, use_tqdm)
    tokens = len(found.logprob)
    mine, theirs = (per_item(x.sum(dtype=np.float64), tokens) for x in (found.logprob, found.other_logprob))
    return Comparison(
        kl_divergence=float(found.divergence.mean(dtype=np.float64)),
        kl_divergence_p99=float(np.quantile(found.divergence, 0.99)),
        kl_divergence_max=float(found.divergence.max()),
        top1_agreement=float(np.mean(found.argmax == found.other_argmax)),
        perplexity=mine,
        reference_perplexity=theirs,
        perplexity_change=mine / theirs - 1,
        tokens=tokens,
        window=window,
        stride=stride,
    )
