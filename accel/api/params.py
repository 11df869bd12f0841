"""Sampling settings, under vLLM's names and defaults."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import wraps
from numbers import Real
from typing import Any, TypeVar

from accel.api.foreign_params import asking
from accel.errors import RequestError
from accel.options import check_number, refuse_options
from accel.package.facts import GenerationDefaults
from accel.text.constraint import StructuredOutputsParams

COMMAND_LINE_TOKENS = 256
FILTERS = ("top_k", "top_p", "min_p")
# What the host does for a request, before or beside the loop.
HOST_FIELDS = ("bad_words", "allowed_token_ids", "thinking_token_budget", "truncate_prompt_tokens", "prompt_logprobs")

Class = TypeVar("Class", bound=type)


def _taking_foreign_options(cls: Class) -> Class:
    """Lets the class be given vLLM's further options, so long as they ask for nothing."""
    init = vars(cls)["__init__"]

    @wraps(init)
    def lenient(self: Any, **options: Any) -> None:
        own = {name: options.pop(name) for name in self.__dataclass_fields__ if name in options}
        refuse_options("SamplingParams", asking(options, own.get("n") or 1), list(self.__dataclass_fields__))
        init(self, **own)

    cls.__init__ = lenient  # type: ignore[misc]
    return cls


@_taking_foreign_options
@dataclass(kw_only=True)
class SamplingParams:
    """How one request is sampled and when it stops. Temperature 0 is greedy; `max_tokens=None` fills the context."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None  # alternatives to report beside each token
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    prompt_logprobs: int | None = None  # alternatives to report beside each token of the prompt
    thinking_token_budget: int | None = None  # the most tokens of reasoning, after which its end marker is forced
    bad_words: list[str] | None = None  # the last token of each may not follow its others
    allowed_token_ids: list[int] | None = None
    truncate_prompt_tokens: int | None = None  # keeps the prompt's last tokens; -1 for as many as fit

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses a field that does not exist, if it asks for anything. A subclass may add its own."""
        if type(self) is SamplingParams and name not in self.__dataclass_fields__ and not name.startswith("_"):
            refuse_options("SamplingParams", asking({name: value}, self.n), list(self.__dataclass_fields__))
        object.__setattr__(self, name, value)

    def __post_init__(self) -> None:
        """Also run when a request is made, since the fields may be assigned to. None is a field's default."""
        for field in fields(SamplingParams):
            if field.default is not None and field.name != "max_tokens" and getattr(self, field.name) is None:
                setattr(self, field.name, field.default)
        check_number("n", self.n, 1, integer=True)
        check_number("temperature", self.temperature, 0, 1e30)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("top_k", self.top_k, -1, integer=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 1e-30, 1e30)  # it is used in float32
        if self.max_tokens is not None:
            check_number("max_tokens", self.max_tokens, 1, integer=True)
        check_number("min_tokens", self.min_tokens, 0, self.max_tokens or 2**31 - 1, integer=True)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**64 - 1, integer=True)
        for name in ("logprobs", "prompt_logprobs", "thinking_token_budget"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, integer=True)
        for name in ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, not {getattr(self, name)!r:.60}")

        self.stop = [self.stop] if isinstance(self.stop, str) else _as_list("stop", self.stop)
        if not all(isinstance(string, str) and string for string in self.stop):
            raise RequestError(f"stop must hold non-empty strings, not {self.stop!r:.60}")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True")
        self.stop_token_ids = _as_list("stop_token_ids", self.stop_token_ids)
        for token in self.stop_token_ids:
            check_number("each of stop_token_ids", token, 0, integer=True)
        if self.logit_bias is not None:
            self.logit_bias = _checked_bias(self.logit_bias)
        self._check_filters()
        if isinstance(self.structured_outputs, Mapping):
            self.structured_outputs = StructuredOutputsParams(**self.structured_outputs)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise RequestError(
                f"structured_outputs must be StructuredOutputsParams, not {self.structured_outputs!r:.60}"
            )
        if self.structured_outputs is not None:
            known = {field.name for field in fields(self.structured_outputs)}
            assigned = {name for name in vars(self.structured_outputs) if not name.startswith("_")}
            refuse_options("structured_outputs", assigned - known)

    def _check_filters(self) -> None:
        if self.bad_words is not None:
            words = [self.bad_words] if isinstance(self.bad_words, str) else _as_list("bad_words", self.bad_words)
            if not all(isinstance(word, str) and word for word in words):
                raise RequestError(f"bad_words must hold non-empty strings, not {self.bad_words!r:.60}")
            self.bad_words = words
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _as_list("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids is empty, so no token could be written")
            for token in self.allowed_token_ids:
                if type(token) is not int or token < 0:  # the list may be as long as the vocabulary
                    check_number("each of allowed_token_ids", token, 0, integer=True)
        if (kept := self.truncate_prompt_tokens) is not None:
            check_number("truncate_prompt_tokens", kept, -1, integer=True)
            if kept == 0:
                raise RequestError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit, not 0")

    def __hash__(self) -> int:
        """By value, so that it can be a static argument of `jax.jit`. From then on it must not change.

        JAX keeps the object as the key of a program, and would run that program for the changed settings.
        """
        if self._changed_since_hashed():
            raise RequestError("these SamplingParams changed after they were a static argument; pass their clone()")
        self._hashed = _hashable(self._values())
        return hash(self._hashed)

    def __eq__(self, other: object) -> bool:
        """A key of JAX's that has since been changed equals nothing."""
        if not isinstance(other, SamplingParams):
            return NotImplemented
        return self._values() == other._values() and not (self._changed_since_hashed() or other._changed_since_hashed())

    def __getstate__(self) -> dict[str, Any]:
        """A copy has not been hashed."""
        return {name: value for name, value in vars(self).items() if name != "_hashed"}

    def _values(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def _changed_since_hashed(self) -> bool:
        return "_hashed" in vars(self) and self._hashed != _hashable(self._values())

    def clone(self) -> SamplingParams:
        return copy.deepcopy(self)


def from_config(config: GenerationDefaults) -> SamplingParams:
    """A model's own settings. A config that does not sample has no filters, whatever values it lists for them.

    Exporters write `top_k: 1` or `top_k: 50` beside `do_sample: false`, and a caller who samples must not get those.
    """
    settings: dict[str, Any] = {"repetition_penalty": config.repetition_penalty, "max_tokens": config.max_new_tokens}
    asks_to_sample = config.temperature is not None if config.do_sample is None else config.do_sample
    if asks_to_sample and config.temperature != 0:
        settings |= {name: getattr(config, name) for name in ("temperature", *FILTERS)}
    else:
        settings["temperature"] = 0.0
    return SamplingParams(**{name: value for name, value in settings.items() if value is not None})


def over_config(config: SamplingParams, given: Mapping[str, Any]) -> SamplingParams:
    """The command line's settings: `given` over a generation config and 256 tokens. A filter turns sampling on."""
    samples = config.temperature == 0 and given.keys() & FILTERS
    settings: dict[str, Any] = {"max_tokens": COMMAND_LINE_TOKENS, **({"temperature": 1.0} if samples else {}), **given}
    return replace(config, **settings)


def _hashable(value: Any) -> Any:
    """Equal for equal values. A constraint counts only by its presence."""
    if isinstance(value, Mapping):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Hashable) else type(value)


def _as_list(name: str, values: Any) -> list[Any]:
    if values is not None and not isinstance(values, Iterable):
        raise RequestError(f"{name} must be a list, not {values!r:.60}")
    return [] if values is None else list(values)


def _checked_bias(bias: Any) -> dict[int, float]:
    """Keys may be strings, as JSON has them. Values are clamped to 100 either way, as in vLLM."""
    if not isinstance(bias, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not {bias!r:.60}")
    checked = {}
    for key, value in bias.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        check_number("each key of logit_bias", token, 0, integer=True)
        if isinstance(value, bool) or not isinstance(value, Real) or value != value:
            raise RequestError(f"logit_bias[{key!r}] must be a number, not {value!r:.60}")
        checked[int(token)] = float(min(max(value, -100), 100))  # type: ignore
    return checked
