"""The settings and results of `embed`, `classify` and `rerank`, in vLLM's shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from accel.errors import RequestError
from accel.options import check_number, refuse_options
from accel.package.pooling import MODES

Task = Literal["embed", "classify", "rerank"]
Output = TypeVar("Output")


@dataclass(init=False)
class PoolingParams:
    """The settings of one text. None leaves each to the model. `normalize` is another name for `use_activation`."""

    dimensions: int | None  # keeps the leading ones of an embedding, before it is normalised
    use_activation: bool | None  # normalises an embedding, or turns logits into scores
    truncate_prompt_tokens: int | None  # cuts a longer text to this many tokens; -1 is `max_model_len`

    def __init__(
        self,
        *,
        dimensions: int | None = None,
        use_activation: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        normalize: bool | None = None,
        **unknown: Any,
    ) -> None:
        refuse_options("PoolingParams", unknown)
        self.dimensions = dimensions
        self.use_activation = _either("use_activation", use_activation, "normalize", normalize)
        self.truncate_prompt_tokens = truncate_prompt_tokens
        self.check()

    def check(self) -> None:
        _check_vector_settings(self.dimensions, self.use_activation)
        check_truncation(self.truncate_prompt_tokens)


@dataclass(init=False)
class PoolerConfig:
    """Overrules what a model's files say. `seq_pooling_type` is another name for `pooling_type`."""

    pooling_type: str | None
    dimensions: int | None
    use_activation: bool | None

    def __init__(
        self,
        pooling_type: str | None = None,
        *,
        dimensions: int | None = None,
        use_activation: bool | None = None,
        seq_pooling_type: str | None = None,
        normalize: bool | None = None,
        **unknown: Any,
    ) -> None:
        refuse_options("PoolerConfig", unknown)
        self.pooling_type = _either("pooling_type", pooling_type, "seq_pooling_type", seq_pooling_type)
        self.dimensions = dimensions
        self.use_activation = _either("use_activation", use_activation, "normalize", normalize)
        _check_vector_settings(self.dimensions, self.use_activation)
        if self.mode not in (None, *MODES):
            types = ", ".join(mode.upper().removesuffix("_TOKEN") for mode in MODES)
            raise RequestError(f"pooling_type must be one of {types}, not {self.pooling_type!r:.60}")

    @classmethod
    def of(cls, given: Any) -> PoolerConfig:
        """What a caller gave: one of these, a dict of its arguments, or None."""
        if isinstance(given, cls):
            return cls(**vars(given))
        if given is not None and not isinstance(given, Mapping):
            raise RequestError(f"pooler_config must be a PoolerConfig or a dict, not {given!r:.60}")
        return cls(**{str(key): value for key, value in (given or {}).items()})

    @property
    def mode(self) -> str | None:
        """`pooling_type`, as a manifest spells it."""
        if self.pooling_type is None:
            return None
        name = str(self.pooling_type).lower()
        return "last_token" if name == "last" else name


@dataclass(frozen=True)
class PoolingRequest:
    """One item of `Pooler.stream`."""

    task: Task
    prompt: Any  # for "rerank", the query
    document: Any = None  # for "rerank"
    params: PoolingParams | None = None
    tokenization_kwargs: Mapping[str, Any] | None = None


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[Output]):
    request_id: str  # the request's index in its call
    outputs: Output | None  # None if it has an `error`
    prompt_token_ids: list[int]  # as the model saw them; for a cosine, the query's and then the document's
    finished: bool = True
    error: str | None = None


def check_truncation(tokens: Any, name: str = "truncate_prompt_tokens") -> None:
    if tokens is not None and not (isinstance(tokens, int) and tokens == -1):
        check_number(name, tokens, 1, integer=True)


def _check_vector_settings(dimensions: Any, use_activation: Any) -> None:
    if dimensions is not None:
        check_number("dimensions", dimensions, 1, integer=True)
    if use_activation is not None and not isinstance(use_activation, bool):
        raise RequestError(f"use_activation must be True, False or None, not {use_activation!r:.60}")


def _either(name: str, value: Any, other_name: str, other: Any) -> Any:
    if value is not None and other is not None and value != other:
        raise RequestError(f"{name} and {other_name} are one setting, and were given different values")
    return other if value is None else value
