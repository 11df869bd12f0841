"""`LLM.score`, and what the evaluation tools need of an `LLM`. All is checked here: the device checks nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.progress import Progress as Bar

from accel.api.outputs import warn_of_errors
from accel.api.requests import token_array
from accel.api.runtime import Runtime
from accel.engine.pages import find_shortage
from accel.engine.planned.heads import Compared, Scored
from accel.engine.planned.scoring import Progress, compare_spans, score_spans
from accel.engine.planned.tree import Span, common_prefix
from accel.engine.step import not_finite_message
from accel.errors import RequestError, naming
from accel.package.identity import model_fingerprint


@dataclass(slots=True)
class ScoreOutput:
    loglikelihood: float  # in nats
    is_greedy: bool  # whether every token is the model's likeliest
    token_ids: list[int]  # of the continuation
    token_logprobs: list[float]
    error: str | None = None  # why the log-likelihood is NaN


class Scorer:
    """Turns text into checked spans, and scores them."""

    def __init__(self, runtime: Runtime, purpose: str = "scoring") -> None:
        runtime.need_decoder_only(purpose)
        self._runtime, self._engine, self._tokenizer = runtime, runtime.engine, runtime.maker.tokenizer
        self.vocab_size = self._engine.model.vocab_size

    @property
    def capacity(self) -> tuple[int, str]:
        """The most tokens that one sequence can feed the model, and why."""
        with self._engine.turn:
            self._engine.claim_memory()
        sizes, model = self._engine.sizes, self._engine.model
        shortage = find_shortage(sizes, self._engine.pinned, model.max_len)
        if shortage is None:
            return model.max_len, f"max_model_len is {model.max_len}: {model.max_len_reason}"
        pool = f"{shortage.pages} pages of {sizes.page_size} tokens{shortage.held}"
        return shortage.tokens, f"the pool has {pool}; num_pages raises that"

    @cached_property
    def start(self) -> np.ndarray:
        """What stands before a text that has no context: BOS, else EOS, else nothing."""
        ids = () if self._tokenizer is None else (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        return np.array([id_ for id_ in ids if id_ is not None and id_ < self.vocab_size][:1], np.int32)

    @cached_property
    def _lead(self) -> np.ndarray:
        """What the tokenizer puts before every text. What it puts after one has no place in a context."""
        plain, whole = (self._runtime.maker.need_tokenizer("text").encode("a", special) for special in (False, True))
        return np.array(whole[: whole.index(plain[0])] if plain else (), np.int32)

    def encoder(self, items: Iterable[Any]) -> Any:
        """A function from text or ids to checked ids, with no special tokens. Encodes `items` once, on all cores."""
        maker = self._runtime.maker
        texts = list({item for item in items if isinstance(item, str) and item})
        encoded = {"": np.empty(0, np.int32)}
        if texts:
            tokenizer = maker.need_tokenizer("text")
            with suppress(RequestError):  # raised again below, where its item is known
                encoded.update(zip(texts, map(np.array, tokenizer.encode_batch(texts, False)), strict=True))

        def encode(item: Any, what: str) -> np.ndarray:
            if isinstance(item, str):
                item = encoded[item] if item in encoded else maker.need_tokenizer("text").encode(item, False)
            return token_array(item, self.vocab_size, what)

        return encode

    def pair_spans(
        self,
        pairs: Any,
        truncate: bool = False,
        names: Sequence[str] | None = None,
        limit: tuple[int, str] | None = None,
    ) -> list[Span]:
        """A span for each pair. `names` are what errors call the pairs, and `limit` stands in for `capacity`."""
        if isinstance(pairs, str | bytes) or not isinstance(pairs, Iterable):
            raise RequestError(f"score takes a list of (context, continuation) pairs, not {pairs!r:.60}")
        pairs = list(pairs)
        for index, pair in enumerate(pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise RequestError(f"pair {index}: expected (context, continuation), not {pair!r:.60}")
        # Two texts are encoded as one, as the model has seen them: alone, the second would count as a text's start.
        sides = [(a, a + b) if isinstance(a, str) and isinstance(b, str) else (a, b) for a, b in pairs]
        encode = self.encoder(side for pair in sides for side in pair)
        capacity, reason = limit or self.capacity
        spans = []
        for index, (context, continuation) in enumerate(pairs):
            with naming(names[index] if names else f"pair {index}"):
                before = encode(context, "the context")
                after = encode(sides[index][1], "the continuation")
                if isinstance(context, str) and isinstance(continuation, str):
                    cut = common_prefix(before, after)  # a token that straddles the two is scored
                    before, after = after[:cut], after[cut:]
                if isinstance(context, str) and context:
                    before = self.with_lead(before)
                spans.append(self._span(before if len(before) else self.start, after, capacity, reason, truncate))
        return spans

    def with_lead(self, ids: np.ndarray) -> np.ndarray:
        """The ids of a text, after the special tokens that begin every text, unless it has them."""
        return ids if common_prefix(ids, self._lead) == len(self._lead) else np.concatenate([self._lead, ids])

    def _span(self, context: np.ndarray, continuation: np.ndarray, capacity: int, reason: str, truncate: bool) -> Span:
        if not len(continuation):
            raise RequestError("the continuation is empty")
        if not len(context):
            raise RequestError("the context is empty, and the model has no BOS or EOS token to stand in for it")
        if len(continuation) > capacity:
            raise RequestError(f"the continuation has {len(continuation)} tokens, but {reason}")
        tokens = np.concatenate([context, continuation])
        if len(tokens) > capacity + 1 and not truncate:
            raise RequestError(
                f"context and continuation have {len(tokens)} tokens, but {reason}; truncate cuts the context's start"
            )
        tokens = tokens[-capacity - 1 :]  # the last token is scored without being fed
        return Span(tokens, len(tokens) - len(continuation))

    def score(self, spans: Sequence[Span], use_tqdm: bool) -> Scored:
        """Scores for a total over `spans`. One NaN would spoil that, so it raises."""
        scored = self._score(spans, use_tqdm)
        self._refuse_nan(scored.logprob)
        return scored

    def _score(self, spans: Sequence[Span], use_tqdm: bool) -> Scored:
        with counting_bar("Scoring", use_tqdm) as progress:
            return score_spans(self._runtime.runner, spans, progress)

    def _refuse_nan(self, logprobs: np.ndarray) -> None:
        if (is_nan := np.isnan(logprobs)).any():
            place = f"scored token {is_nan.argmax():,} of {len(is_nan):,}"
            raise RequestError(f"{self._runtime.package.root}, {place}: {not_finite_message(self._engine.model)}")

    def outputs(self, spans: Sequence[Span], use_tqdm: bool) -> list[ScoreOutput]:
        if not spans:
            return []
        scored = self._score(spans, use_tqdm)
        outputs = []
        end = 0
        for tokens, first in spans:
            ids = tokens[first:]
            own = slice(end, end + len(ids))
            end = own.stop
            total = float(scored.logprob[own].sum(dtype=np.float64))
            error = not_finite_message(self._engine.model) if np.isnan(total) else None
            is_greedy = not error and bool((scored.argmax[own] == ids).all())
            outputs.append(ScoreOutput(total, is_greedy, ids.tolist(), scored.logprob[own].tolist(), error))
        warn_of_errors("pair", [output.error for output in outputs])
        return outputs

    def check_comparable(self, other: Scorer) -> None:
        if self._engine is other._engine:
            raise RequestError("a model is compared with another LLM, not with itself")
        if self.vocab_size != other.vocab_size:
            raise RequestError(f"the models' vocabularies differ: {self.vocab_size} and {other.vocab_size} tokens")
        if self._tokenizer is not None and other._tokenizer is not None:
            own, theirs = self._tokenizer.get_vocab(), other._tokenizer.get_vocab()
            if differing := own.items() ^ theirs.items():
                token = min(differing, key=lambda item: item[::-1])[0]
                raise RequestError(
                    f"the models' vocabularies differ: {token!r} has the ids {own.get(token)} and {theirs.get(token)}"
                )

    def compare(self, other: Scorer, spans: Sequence[Span], use_tqdm: bool) -> Compared:
        with counting_bar("Scoring", use_tqdm) as progress:
            compared = compare_spans(self._runtime.runner, other._runtime.runner, spans, progress)
        self._refuse_nan(compared.logprob)
        other._refuse_nan(compared.other_logprob)
        return compared

    def provenance(self) -> dict[str, Any]:
        """What a score depends on."""
        model = self._engine.model
        return {
            "model_sha": model_fingerprint(self._runtime.package),
            "model_dtype": model.dtype.name,
            "model_backend": model.backend,
            "model_path": model.path,
            "model_device": jax.local_devices()[0].device_kind,
            "model_deterministic": self._runtime.options.deterministic,
        }


@contextmanager
def counting_bar(title: str, shown: bool) -> Iterator[Progress]:
    """Gives a function to call with the work done and its total. Shown on a terminal only."""
    console = Console(stderr=True)
    with Bar(
        console=console, transient=True, redirect_stdout=False, disable=not (shown and console.is_terminal)
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
