"""The sampling settings that a row gets where it and the flags say nothing."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from accel.api.llm import LLM
from accel.api.params import FILTERS, SamplingParams, over_config
from accel.jobs.protocol import CHAT_URL

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


class Defaults:
    """`version` is that of the job's resume state, since a job ends under the rules that it began with."""

    def __init__(self, llm: LLM, version: int) -> None:
        stated = llm.runtime.package.generation
        self._version = version
        self._config = llm.get_default_sampling_params()
        self._chat_tokens = stated.max_new_tokens
        if version == 1:  # even a config that does not sample lends its filters
            filters = {name: getattr(stated, name) for name in FILTERS}
            self._config = replace(self._config, **{name: x for name, x in filters.items() if x is not None})

    def under(self, given: dict[str, Any], url: str | None = None) -> SamplingParams:
        """`given` over the defaults of a request to `url`, or of a plain row. Version 1 has only the latter."""
        if url is None or self._version == 1:
            return over_config(self._config, given)
        max_tokens = self._chat_tokens if url == CHAT_URL else COMPLETION_TOKENS
        min_tokens = given.get("min_tokens")
        if max_tokens is not None and isinstance(min_tokens, int):
            max_tokens = max(max_tokens, min_tokens)  # a default must not contradict what was asked for
        protocol: dict[str, Any] = {"temperature": self._config.temperature or 1.0, "max_tokens": max_tokens}
        return replace(self._config, **protocol | given)
