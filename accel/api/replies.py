"""What binds a request's output and how that is read: its constraint, token filters, reasoning and tools."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from accel.api.params import SamplingParams
from accel.errors import RequestError, UnsupportedError
from accel.text import Tokenizer, token_filters
from accel.text.constraint import Constraint
from accel.text.messages import normalize_tools
from accel.text.reasoning import Markers, Phase, find_markers
from accel.text.reasoning_gate import Gated, ReasoningGate
from accel.text.tools import CallVocabulary, ToolUse, read_choice
from accel.text.tools_format import PLAIN_JSON, CallFormat, find_format

log = logging.getLogger(__name__)

KEPT_TEMPLATES, KEPT_AUTOMATA = 16, 32


@dataclass(kw_only=True, eq=False)
class ChatParams(SamplingParams):
    """A request's settings, with what its conversation adds to them. `Replies.chat_params` makes them."""

    chat_template: str | None = None
    tool_use: ToolUse | None = None


class Reasoning(NamedTuple):
    markers: Markers
    phase: Phase  # at the end of the prompt
    is_apart: bool  # the text and the constraint are the answer's alone


class Binding(NamedTuple):
    """The fields of a `Request` that say what it may write."""

    constraint: Constraint | None = None
    start_state: int = 0
    thinking_states: int = 0
    thinking_end: int = 0


class Replies:
    """Equal settings get the same `Constraint`, by which the engine knows that it holds their table already."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: Sequence[int], reasoning_parser: str | None
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_ids = [token for token in eos_ids if token < vocab_size]
        self._parses_reasoning = bool(reasoning_parser)
        self._warn: Callable[[str], None] = cache(log.warning)  # once for each message
        self._found_markers = lru_cache(KEPT_TEMPLATES)(self._find_markers)
        self._found_format = lru_cache(KEPT_TEMPLATES)(self._find_format)
        self._gate = lru_cache(KEPT_TEMPLATES)(self._make_gate)
        self._call_compiler = lru_cache(KEPT_TEMPLATES)(self._make_call_compiler)
        self._filtered = lru_cache(KEPT_AUTOMATA)(self._filter)
        self._gated: Callable[[ReasoningGate, Constraint | None], Gated] = lru_cache(KEPT_AUTOMATA)(
            ReasoningGate.before
        )

    def chat_params(
        self,
        params: Any,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        chat_template: str | None = None,
    ) -> Any:
        """`params`, one or a list, for prompts that `apply_chat_template` has made with these `tools` and template.

        With no `tool_choice`, calls are parsed and the text keeps them. With one, the text is what is left.
        """
        if not isinstance(parallel_tool_calls, bool | None):
            raise RequestError(f"parallel_tool_calls must be true or false, not {parallel_tool_calls!r:.60}")
        if not isinstance(chat_template, str | None):
            raise RequestError(f"chat_template must be a template or the name of one, not {chat_template!r:.60}")
        use = self._tool_use(normalize_tools(tools) or [], tool_choice, parallel_tool_calls is not False, chat_template)
        if use is None and chat_template is None:
            return params

        def extended(one: Any) -> Any:
            if not isinstance(one, SamplingParams):
                return one  # to be refused with its prompt
            own = {field.name: getattr(one, field.name) for field in fields(SamplingParams)}
            return ChatParams(**own, chat_template=chat_template, tool_use=use)

        return list(map(extended, params)) if isinstance(params, Sequence) else extended(params)

    def _tool_use(self, tools: list[Any], choice: Any, parallel: bool, template: str | None) -> ToolUse | None:
        try:
            mode, schemas = read_choice(tools, "auto" if choice is None else choice)
        except RequestError as error:
            if choice is not None:
                raise
            self._warn(f"tool_calls stays empty: {error}")  # a template may take tools of any form
            return None
        if mode == "none" or not schemas:
            return None
        if isinstance(form := self._found_format(template, self._own_template), str):
            if choice is None:
                self._warn(f"tool_calls stays empty: {form}")
                return None
            if mode == "auto":
                raise UnsupportedError(f"tool_choice is 'auto', but {form}; name a tool, or use 'required'")
            self._warn(f"a forced call is written as plain JSON, since {form}")
            form = PLAIN_JSON
        return ToolUse(form, schemas, mode != "auto", parallel and mode != "named", keeps_text=choice is None)

    def check(self, params: SamplingParams) -> None:
        """Compiles all that does not depend on the prompt, and refuses what cannot be."""
        answer = self.constraint(params)
        markers = self._markers(_template(params))
        asked = "thinking_token_budget" if params.thinking_token_budget is not None else "reasoning_parser"
        if markers is None and (params.thinking_token_budget is not None or self._parses_reasoning):
            raise UnsupportedError(
                f"{asked} is for a thinking model, and neither the chat template nor the tokenizer has markers for "
                "reasoning, such as <think> and </think>"
            )
        if markers and self._is_apart(params) and (answer or params.thinking_token_budget is not None):
            self._gated(self._gate(markers), answer)

    def reasoning(self, params: SamplingParams, prompt: Sequence[int] | np.ndarray) -> Reasoning | None:
        """None if the model does not think, or the prompt has closed its reasoning."""
        markers = self._markers(_template(params))
        if markers is None:
            return None
        phase = markers.phase_after(self._need_tokenizer("reasoning").decode(prompt))
        return None if phase == "answer" else Reasoning(markers, phase, self._is_apart(params))

    def binding(self, params: SamplingParams, prompt: np.ndarray) -> Binding:
        answer, budget = self.constraint(params), params.thinking_token_budget
        if (answer is None and budget is None) or (reasoning := self.reasoning(params, prompt)) is None:
            return Binding(answer)
        if not reasoning.is_apart:
            if params.structured_outputs is not None:
                self._warn(
                    "structured_outputs binds from the first token, so the model cannot think first; "
                    "set reasoning_parser='auto' or thinking_token_budget to let it"
                )
            return Binding(answer)
        gate = self._gate(reasoning.markers)
        constraint, opening_state, thinking_states = self._gated(gate, answer)
        is_open = reasoning.phase == "thinking"
        start_state = 0 if is_open else opening_state
        if budget is None:
            return Binding(constraint, start_state)
        if is_open and budget == 0:
            return Binding(constraint, thinking_states)
        end = len(prompt) + (0 if is_open else gate.start_length) + int(budget)
        return Binding(constraint, start_state, thinking_states, min(end, 2**31 - 1))

    def _is_apart(self, params: SamplingParams) -> bool:
        use = tool_use(params)
        chose_tools = use is not None and not use.keeps_text
        return self._parses_reasoning or params.thinking_token_budget is not None or chose_tools

    def constraint(self, params: SamplingParams) -> Constraint | None:
        """The constraint of all that follows any reasoning."""
        use, structured = tool_use(params), params.structured_outputs
        is_forced = use is not None and use.is_forced
        name = "tool_choice" if is_forced else "structured_outputs"
        if is_forced and structured is not None:
            raise RequestError("tool_choice and structured_outputs both constrain the output; give one")
        if (is_forced or structured is not None) and (params.ignore_eos or not self._eos_ids):
            raise RequestError(f"{name} needs an end-of-sequence token, and ignore_eos=False")
        form = None if structured is None else self._compiler.compile(structured)
        if use is not None and is_forced:
            vocabulary, compiler = self._call_compiler(use.form)
            form = compiler.compile_expression(vocabulary.expression(use), name)
        if not params.bad_words and params.allowed_token_ids is None:
            return form
        return self._filtered(form, name, tuple(params.allowed_token_ids or ()), tuple(params.bad_words or ()))

    def _filter(
        self, form: Constraint | None, name: str, allowed: tuple[int, ...], bad_words: tuple[str, ...]
    ) -> Constraint:
        eos_ids = self._eos_ids if form else []  # a form must be able to end
        parts = {name: form} if form else {}
        if allowed:
            parts["allowed_token_ids"] = token_filters.allowing([*allowed, *eos_ids], self._vocab_size)
        if bad_words:
            phrases = token_filters.phrases_of(bad_words, self._need_tokenizer("bad_words"), self._vocab_size)
            parts["bad_words"] = token_filters.banning(phrases, self._vocab_size)
        result, *others = parts.values()
        for other in others:
            result = token_filters.both(result, other, eos_ids, " and ".join(parts))
        return result

    @cached_property
    def _compiler(self) -> Any:
        return self._compiler_for(self._need_tokenizer("structured_outputs"))

    def _make_call_compiler(self, form: CallFormat) -> tuple[CallVocabulary, Any]:
        vocabulary = CallVocabulary(self._need_tokenizer("tools"), form)
        return vocabulary, self._compiler_for(vocabulary)

    def _compiler_for(self, vocabulary: Any) -> Any:
        from accel.text.structured import ConstraintCompiler  # slow to import

        return ConstraintCompiler(vocabulary, self._vocab_size, self._eos_ids)

    def _make_gate(self, markers: Markers) -> ReasoningGate:
        return ReasoningGate(self._need_tokenizer("reasoning"), self._vocab_size, self._eos_ids, markers)

    @property
    def _own_template(self) -> str:
        """Part of the caches' keys, since a program may assign the tokenizer another."""
        return str(self._tokenizer.chat_template) if self._tokenizer is not None else ""

    def _markers(self, template: str | None) -> Markers | None:
        return self._found_markers(template, self._own_template)

    def _find_markers(self, template: str | None, _own: str) -> Markers | None:
        return None if self._tokenizer is None else find_markers(self._tokenizer, template)

    def _find_format(self, template: str | None, _own: str) -> CallFormat | str:
        """The format of the template's calls, or why they cannot be parsed."""
        try:
            return find_format(self._need_tokenizer("tools"), template, self._markers(template), self._eos_ids)
        except UnsupportedError as error:
            return str(error)

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        return need_tokenizer(self._tokenizer, purpose)


def need_tokenizer(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(f"the model has no tokenizer.json, so it cannot take {purpose}; pass tokenizer= or ids")
    return tokenizer


def tool_use(params: SamplingParams) -> ToolUse | None:
    return params.tool_use if isinstance(params, ChatParams) else None


def _template(params: SamplingParams) -> str | None:
    return params.chat_template if isinstance(params, ChatParams) else None
