"""The `accel` backend of lm-evaluation-harness. Importing this module registers it.

Tokenizing, truncating and stopping follow the harness's `hf` backend, so that the two report the same metrics.
"""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import model_registry
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from accel.api.llm import LLM
from accel.api.params import SamplingParams
from accel.api.requests import token_array
from accel.api.scoring import Scorer, Span, common_prefix
from accel.errors import AccelError, RequestError, UnsupportedError
from accel.evaluate.documents import rolling
from accel.options import check_number

log = logging.getLogger(__name__)

NAME = "accel"
SAVE_EVERY = 8192  # requests; the harness's cache gets their results before the next ones start
SAMPLED_TOP_K = 50  # transformers' default


class AccelLM(TemplateLM):
    """`pretrained` is an `LLM`, or what `LLM` takes together with its options.

    The engine forms its own batches on JAX's device, so `batch_size`, `max_batch_size` and `device` have no effect.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | LLM,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        max_gen_toks: int = 256,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LLM) and options:
            raise RequestError(f"{', '.join(options)} cannot be applied to an LLM that already exists")
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_args = {**(chat_template_args or {}), **thinking}
        self._thinks = bool(self._template_args.get("enable_thinking"))
        if self._thinks and think_end_token in (None, ""):
            raise RequestError(
                "enable_thinking needs think_end_token, such as </think>, or the thinking is scored as the answer"
            )
        self._has_dropped_system = False
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self.tokenizer, self._scorer = self.llm.get_tokenizer(), Scorer(self.llm.runtime)
        self.max_length = self.llm.max_model_len if max_length is None else max_length
        check_number("max_length", self.max_length, 1, self.llm.max_model_len, integer=True)
        self.add_bos_token, self.max_gen_toks = add_bos_token, max_gen_toks
        self.think_end_token = self._marker_text(think_end_token)
        self._prefix = self._scorer.start.tolist() if prefix_token_id is None else [prefix_token_id]

    def _marker_text(self, marker: str | int | None) -> str | None:
        """The text of `think_end_token`. As in the `hf` backend, a number or a string of digits is a token's id."""
        if marker is None or (isinstance(marker, str) and not marker.isdecimal()):
            return marker
        token = int(marker) if isinstance(marker, str) else marker
        check_number("think_end_token", token, 0, len(self.tokenizer) - 1, integer=True)
        return self.tokenizer.decode(token)

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        if not self._prefix:
            raise RequestError("the tokenizer has no BOS or EOS token to begin a text with; give prefix_token_id")
        return self._prefix[0]

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of rendered requests, so it changes with whatever changes those."""
        rendering = self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self._template_args
        return f"{NAME}-{hashlib.sha256(repr(rendering).encode()).hexdigest()[:16]}"

    def get_model_info(self) -> dict[str, Any]:
        return self._scorer.provenance()

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        render: Any = partial(
            self.tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_args,
        )
        try:
            return render(chat_history)
        except AccelError as error:
            text = render([message for message in chat_history if message["role"] != "system"])
            if not self._has_dropped_system:
                log.warning("Leaving out the system message: %s", error)
            self._has_dropped_system = True
            return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._encode([string], add_special_tokens)[string].tolist()

    def _encode(self, texts: Iterable[str], special: bool | None = None) -> dict[str, np.ndarray]:
        """Each distinct text once, on all cores. One that already begins with the prefix token gets no other."""
        opening = tuple(map(self.tokenizer.decode, self._prefix)) if special is None else ()
        special = self.add_bos_token is not False if special is None else special
        groups: dict[bool, list[str]] = {False: [], True: []}
        for text in dict.fromkeys(texts):
            groups[special and not text.startswith(opening)].append(text)
        bos, encoded = self.tokenizer.bos_token_id, {}
        for adds, group in groups.items():
            forced = adds and self.add_bos_token and bos is not None
            for text, ids in zip(group, self.tokenizer.encode_batch(group, adds), strict=True):
                whole = [bos, *ids] if forced and ids[:1] != [bos] else ids
                encoded[text] = token_array(whole, self._scorer.vocab_size, "the text")
        return encoded

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self._thinks:
            raise RequestError(
                "enable_thinking is for tasks that generate: a log-likelihood task would score its answers "
                "where the model expects to think"
            )
        results = []
        for start in range(0, len(requests), SAVE_EVERY):
            pairs = [request.args for request in requests[start : start + SAVE_EVERY]]
            results += self._loglikelihood_tokens(self._encode_pairs(pairs), disable_tqdm)
        return results

    def _encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[Any, Any, Any]]:
        """White space at the end of a context belongs to the continuation."""
        ids = self._encode(text for a, b in pairs if a for text in (a.rstrip(), a + b))
        alone, encoded = self._encode((b for a, b in pairs if not a), special=False), []
        for context, continuation in pairs:
            if context:
                before, whole = ids[context.rstrip()], ids[context + continuation]
                if len(whole) <= len(before) and (cut := common_prefix(before, whole)) < len(whole):
                    log.warning("%r merges into its context, whose last token is scored with it", continuation)
                    before = whole[:cut]
                after = whole[len(before) :]
            else:
                before, after = np.empty(0, np.int32), alone[continuation]
                after = after[int(after[:1].tolist() == [self.prefix_token_id]) :]
            encoded.append(((context, continuation), before if len(before) else [self.prefix_token_id], after))
        return encoded

    def _loglikelihood_tokens(self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any) -> list[Any]:
        if cut := sum(len(before) + len(after) > self.max_length + 1 for _, before, after in requests):
            log.warning("%d requests are longer than max_length (%d), and lose their start", cut, self.max_length)
        pairs = [(before[-max(self.max_length + 1 - len(after), 1) :], after) for _, before, after in requests]
        names = [f"request {key!r:.200}" for key, _, _ in requests]
        limit = min(self._scorer.capacity, (self.max_length, f"max_length is {self.max_length}"))
        outputs = self._scorer.outputs(self._scorer.pair_spans(pairs, False, names, limit), not disable_tqdm)
        for name, output in zip(names, outputs, strict=True):
            if output.error:  # a NaN would win or lose a comparison of choices unseen
                raise RequestError(f"{name}: {output.error}")
        results = [(output.loglikelihood, output.is_greedy) for output in outputs]
        for (key, _, _), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [request.args[0] for request in requests]
        ids, spans = self._encode(texts), list[Span]()
        prefix = token_array([self.prefix_token_id], self._scorer.vocab_size, "prefix_token_id")
        for text in texts:
            spans += rolling(np.concatenate([prefix, ids[text]]), self.max_length, self.max_length)
        capacity, reason = self._scorer.capacity
        if any(len(span.tokens) > capacity + 1 for span in spans):
            raise RequestError(f"max_length is {self.max_length}, but {reason}")
        logprobs = self._scorer.score(spans, not disable_tqdm).logprob if spans else np.empty(0)
        parts = np.split(logprobs, np.cumsum([len(ids[text]) for text in texts], dtype=int))[:-1]
        totals = [float(part.sum(dtype=np.float64)) for part in parts]
        for text, total in zip(texts, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        ids, jobs, stops = self._encode(request.args[0] for request in requests), [], []
        for context, settings in (request.args for request in requests):
            params, until = self._sampling_params(settings)
            stops.append(until)
            if (room := self.max_length - (params.max_tokens or 0)) < 1:
                raise RequestError(f"max_gen_toks ({params.max_tokens}) must be below max_length ({self.max_length})")
            jobs.append((ids[context][-room:] if len(ids[context]) else [self.prefix_token_id], params))
        if cut := sum(len(job[0]) < len(ids[request.args[0]]) for job, request in zip(jobs, requests, strict=True)):
            log.warning("%d prompts leave no room for max_gen_toks within max_length, and lose their start", cut)

        texts = [""] * len(requests)
        for result in self.llm.stream(jobs, use_tqdm=not disable_tqdm):
            index = int(result.request_id)
            if result.error:
                raise RequestError(f"request {index}: {result.error}")
            texts[index] = self._answer(result.outputs[0].token_ids, stops[index])
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _answer(self, ids: list[int], until: list[str]) -> str:
        """The text after the thinking, up to the first stop string. Either may end in a special token."""
        if not self.think_end_token:
            return postprocess_generated_text(self.tokenizer.decode(ids, skip_special_tokens=True), until, None)
        special_stops = [stop for stop in until if self.tokenizer.skipped_tokens_in(stop)]
        answer = postprocess_generated_text(self.tokenizer.decode(ids), special_stops, self.think_end_token)
        for _, spelling in self.tokenizer.skipped_tokens_in(answer):
            answer = answer.replace(spelling, "")
        return postprocess_generated_text(answer.lstrip(), until, None)

    def _sampling_params(self, settings: dict[str, Any]) -> tuple[SamplingParams, list[str]]:
        """The task's settings over the model's generation config, and the task's stop strings."""
        given, config = dict(normalize_gen_kwargs(settings, self.max_gen_toks)), self.llm.get_default_sampling_params()
        until = list(filter(None, handle_stop_sequences(given.pop("until"), self.tokenizer.eos_token)))
        if given.pop("num_beams", 1) != 1:
            raise UnsupportedError("num_beams: the harness cannot use beam search, which has no stop strings")
        if not given.pop("do_sample"):
            given = {name: value for name, value in given.items() if name not in ("top_k", "top_p", "min_p")}
        given = {"temperature": 0.0, "top_k": config.top_k or SAMPLED_TOP_K, **given}
        if "min_new_tokens" in given:
            given["min_tokens"] = given.pop("min_new_tokens")
        given["max_tokens"] = given.pop("max_gen_toks")
        # The task's stop strings may turn up in the thinking, so then they are applied afterwards, to the answer.
        stop = [text for text in until if text == self.tokenizer.eos_token] if self.think_end_token else until
        # A stop string may be part of a special token, so those are kept while stops are looked for.
        return replace(config, **given, stop=stop, skip_special_tokens=False), until


if NAME not in model_registry:  # a harness with plugins has it from the entry point
    model_registry.register(NAME)(AccelLM)
