"""Checks prompts and sampling settings, and turns them into the engine's requests. The device checks nothing."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from accel.api.params import SamplingParams
from accel.api.replies import Replies, need_tokenizer
from accel.engine import Engine, Request
from accel.engine.loop.state import ANY_LANGUAGE
from accel.engine.pages import check_fit, find_shortage
from accel.engine.sizes import MAX_LOGIT_BIAS, MAX_LOGPROBS
from accel.errors import RequestError, UnsupportedError
from accel.media.item import Item
from accel.options import refuse_options
from accel.package.adapters import Adapter
from accel.text import Tokenizer
from accel.workflow.served import MAX_STOP_IDS

GREEDY = {"temperature": 0.0, "top_k": 1, "top_p": 1.0, "min_p": 0.0}
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


class Prompt(NamedTuple):
    ids: np.ndarray  # the decoder's
    media: tuple[tuple[int, Item], ...] = ()  # as `Request` has them
    source_ids: np.ndarray | None = None  # of an encoder that reads text


def text_or_ids(prompt: Any) -> Any:
    """A prompt is text, token ids, or vLLM's dict of either."""
    if not isinstance(prompt, Mapping):
        return prompt
    refuse_options("a prompt", prompt.keys() - {"prompt", "prompt_token_ids"})
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


def token_array(ids: Any, vocab_size: int, what: str = "the prompt") -> np.ndarray:
    try:
        array = np.asarray(ids)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise RequestError(f"{what} must be text or a list of token ids, not {ids!r:.60}")
    if (outside := np.flatnonzero((array < 0) | (array >= vocab_size))).size:
        index = outside[0]
        raise RequestError(
            f"token id {array[index]} at index {index} of {what} is outside the vocabulary of {vocab_size}"
        )
    return array.astype(np.int32)


@dataclass(frozen=True)
class RequestMaker:
    engine: Engine
    tokenizer: Tokenizer | None
    eos_ids: tuple[int, ...]
    shares_prefixes: bool

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        return need_tokenizer(self.tokenizer, purpose)

    @cached_property
    def replies(self) -> Replies:
        return Replies(self.tokenizer, self.engine.model.vocab_size, self.eos_ids, self.engine.options.reasoning_parser)

    def prompt_ids(self, prompt: Any) -> np.ndarray:
        if isinstance(prompt, str) and not prompt:  # even where the tokenizer would add a BOS
            raise RequestError("the prompt is empty")
        ids = self.need_tokenizer("text").encode(prompt) if isinstance(prompt, str) else prompt
        model = self.engine.model
        array = token_array(ids, model.vocab_size)
        if not len(array):
            raise RequestError("the prompt is empty")
        if len(array) >= model.max_len:
            raise RequestError(
                f"the prompt has {len(array)} tokens, but max_model_len is {model.max_len} for prompt and output "
                f"together ({model.max_len_reason})"
            )
        return array

    def max_tokens(self, prompt_len: int, params: SamplingParams) -> int:
        """The most tokens to generate: within the context limit and, if no length was asked for, within the pool."""
        engine = self.engine
        tokens = params.max_tokens
        if tokens is None:
            shortage = find_shortage(engine.sizes, engine.pinned, engine.model.max_len)
            tokens = engine.model.max_len if shortage is None else max(shortage.tokens + 1 - prompt_len, 1)
        tokens = min(tokens, engine.model.max_len - prompt_len)
        check_fit(engine.sizes, engine.pinned, prompt_len, prompt_len + tokens - 1)
        return tokens

    def kept_tokens(self, params: SamplingParams) -> int | None:
        """How many of a prompt's last tokens `truncate_prompt_tokens` keeps."""
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        model = self.engine.model
        if model.cross_attends:
            return self.engine.memory.encoder.max_len or model.max_len
        output = params.max_tokens or 1
        return model.max_len - (output if output < model.max_len else 1)

    def stop_ids(self, params: SamplingParams) -> list[int]:
        return list(dict.fromkeys([*(() if params.ignore_eos else self.eos_ids), *(params.stop_token_ids or ())]))

    def check_params(self, params: Any) -> None:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be SamplingParams, not {type(params).__name__}")
        params.__post_init__()
        vocab, program = self.engine.model.vocab_size, self.engine.program
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            if outside := [token for token in getattr(params, name) or () if token >= vocab]:
                raise RequestError(f"token id {outside[0]} in {name} is outside the vocabulary of {vocab}")
        eos = program.defaults.get(program.roles.get("eos_token_ids", ""))
        for what, count, most in (
            ("stop tokens", len(self.stop_ids(params)), MAX_STOP_IDS if eos is None else eos.shape[-1]),
            ("logit_bias entries", len(params.logit_bias or ()), MAX_LOGIT_BIAS),
            ("logprobs", params.logprobs or 0, min(MAX_LOGPROBS, vocab)),
        ):
            if count > most:
                raise RequestError(f"{count} {what} were asked for, and the most is {most}")
        if params.stop:
            self.need_tokenizer("stop strings")
        self.replies.check(params)

        unmet = [name for name in ("stop_token_ids", "ignore_eos") if getattr(params, name) and eos is None]
        if params.temperature:
            for name, value in self._sampling(params).items():
                is_set = name == "temperature" or value != NEUTRAL[name]
                if is_set and f"sampling_{name}" not in program.roles:
                    unmet.append(name)
        if unmet:
            raise UnsupportedError(f"{program.manifest.source}: its workflow has no input for {', '.join(unmet)}")

    def _sampling(self, params: SamplingParams) -> dict[str, float]:
        if params.temperature == 0:
            return GREEDY
        top_k = params.top_k if 0 < params.top_k < self.engine.model.vocab_size else 0
        return {name: getattr(params, name) for name in NEUTRAL} | {"top_k": top_k}

    def requests(
        self,
        prompt: np.ndarray,
        params: SamplingParams,
        max_tokens: int,
        seed: int,
        adapter: Adapter | None = None,
        media: Sequence[tuple[int, Item]] = (),
    ) -> Iterator[Request]:
        """A request for each of the `n` samples. They share the prompt's pages even where prompts at large do not."""
        program = self.engine.program
        stop_ids = self.stop_ids(params)
        by_role: dict[str, Any] = {f"sampling_{name}": value for name, value in self._sampling(params).items()}
        by_role |= {"prompt_lengths": len(prompt), "max_iterations": max_tokens, "eos_token_lengths": len(stop_ids)}
        if name := program.roles.get("eos_token_ids"):
            by_role["eos_token_ids"] = stop_ids + [-1] * (program.defaults[name].shape[-1] - len(stop_ids))
        share_with = (adapter.digest if adapter else b"") if self.shares_prefixes else None
        if share_with is None and params.n > 1 and self.engine.model.can_share:
            share_with = os.urandom(16)
        opening, timestamps = self._speech_rules(prompt)
        binding = self.replies.binding(params, prompt)
        for sample in range(params.n):
            if name := program.roles.get("seed"):
                like = program.defaults[name]
                by_role["seed"] = np.array([(seed + sample) % 2**64], np.uint64).view(like.dtype)[: like.size]
            yield Request(
                prompt,
                len(prompt) + max_tokens - 1,
                {program.roles[role]: value for role, value in by_role.items() if role in program.roles},
                share_with,
                logprobs=params.logprobs,
                min_tokens=params.min_tokens,
                stop_ids=stop_ids,
                repetition_penalty=params.repetition_penalty,
                presence_penalty=params.presence_penalty,
                frequency_penalty=params.frequency_penalty,
                logit_bias=params.logit_bias or {},
                **binding._asdict(),
                adapter=adapter,
                media=media,
                opening=opening,
                timestamps=timestamps,
                has_stop_strings=bool(params.stop),
            )

    def check_speech(self, prompt: np.ndarray, params: SamplingParams) -> None:
        """Refuses settings that could ban a token which the rules for speech force."""
        names = [name for name in ("structured_outputs", "allowed_token_ids", "bad_words") if getattr(params, name)]
        if names and any(self._speech_rules(prompt)):
            raise UnsupportedError(f"{names[0]} needs a decoder_prompt that has all opening tokens and no timestamps")

    def _speech_rules(self, prompt: np.ndarray) -> tuple[list[int], bool]:
        """The opening tokens that a speech model's prompt lacks, and whether it asks for timestamps."""
        speech = self.engine.model.decoder.speech
        if speech is None:
            return [], False
        if prompt[-1] == speech.start:
            return self._opening(None, "transcribe", timestamps=False), False
        if prompt[-1] in speech.languages.values():
            return self._opening(None, "transcribe", timestamps=False)[1:], False
        return [], speech.no_timestamps not in prompt

    def _opening(self, language: str | None, task: str, timestamps: bool) -> list[int]:
        speech = self.engine.model.decoder.speech
        assert speech is not None
        tokens = [speech.languages[language] if language else ANY_LANGUAGE] if speech.languages else []
        tokens += [speech.tasks[task]] if speech.tasks else []
        return tokens if timestamps else [*tokens, speech.no_timestamps]

    def opening_length(self, timestamps: bool) -> int:
        """How many tokens of a `window_request` come before its text."""
        return len(self._opening(None, "transcribe", timestamps))

    def window_request(
        self,
        item: Item,
        earlier_ids: Sequence[int],
        language: str | None,
        task: str,
        timestamps: bool,
        temperature: float,
        seed: int,
        max_tokens: int | None,
    ) -> Request:
        """A request for one window of audio. With no `language`, the model's first token says which it hears.

        The prompt ends at the start token, whose logits also tell whether there is speech: that log-probability is
        the last of the first token's scores.
        """
        speech = self.engine.model.decoder.speech
        assert speech is not None
        prompt = self.prompt_ids([speech.earlier_text, *earlier_ids, speech.start] if earlier_ids else [speech.start])
        opening = self._opening(language, task, timestamps)
        most = len(opening) + (max_tokens or self.engine.model.max_len // 2)
        params = SamplingParams(temperature=temperature, max_tokens=most, logprobs=0)
        (request,) = self.requests(prompt, params, self.max_tokens(len(prompt), params), seed, media=((0, item),))
        request.opening, request.timestamps = opening, timestamps
        return request
