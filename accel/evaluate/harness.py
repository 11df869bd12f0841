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
from accel.api.params import SamplingParams, check_number
from accel.api.requests import token_array
from accel.api.scoring import Scorer, Span, common_prefix
from accel.errors import AccelError, RequestError, UnsupportedError
from accel.evaluate.documents import rolling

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
        think_end_token: str | None = None,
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
        if not isinstance(think_end_token, str | None):
            raise UnsupportedError(f"think_end_token is the token's text here, not {think_end_token!r}")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self.tokenizer, self._scorer = self.llm.get_tokenizer(), Scorer(self.llm)
        self.max_length = self.llm.max_model_len if max_length is None else max_length
        check_number("max_length", self.max_length, 1, self.llm.max_model_len, integer=True)
        self.add_bos_token, self.max_gen_toks, self.think_end_token = add_bos_token, max_gen_toks, think_end_token
        self._prefix = self._scorer.start.tolist() if prefix_token_id is None else [prefix_token_id]
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_args = {**(chat_template_args or {}), **thinking}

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
            log.warning("Leaving out the system message: %s", error)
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
        ids, jobs = self._encode(request.args[0] for request in requests), []
        for context, settings in (request.args for request in requests):
            params = self._sampling_params(settings)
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
            text = self.tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
            texts[index] = postprocess_generated_text(text, jobs[index][1].stop, self.think_end_token)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _sampling_params(self, settings: dict[str, Any]) -> SamplingParams:
        """The task's settings over the model's generation config."""
        given, config = dict(normalize_gen_kwargs(settings, self.max_gen_toks)), self.llm.get_default_sampling_params()
        stop = handle_stop_sequences(given.pop("until"), self.tokenizer.eos_token)
        if given.pop("num_beams", 1) != 1:
            raise UnsupportedError("num_beams: there is no beam search")
        if not given.pop("do_sample"):
            given = {name: value for name, value in given.items() if name not in ("top_k", "top_p", "min_p")}
        given = {"temperature": 0.0, "top_k": config.top_k or SAMPLED_TOP_K, **given}
        if "min_new_tokens" in given:
            given["min_tokens"] = given.pop("min_new_tokens")
        given["max_tokens"] = given.pop("max_gen_toks")
        # A stop string may be a special token, so those are kept while stops are looked for.
        return replace(config, **given, stop=list(filter(None, stop)), skip_special_tokens=False)


if NAME not in model_registry:  # a harness with plugins has it from the entry point
    model_registry.register(NAME)(AccelLM)
