"""The option `speculative_config`, with vLLM's keys."""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal

import msgspec

from accel.errors import RequestError

DEFAULT_LOOKUP = 5
Lookup = Annotated[int, msgspec.Meta(ge=1, le=16)]


class Speculation(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=31)]
    method: Literal["ngram", "draft_model"] = "draft_model"
    prompt_lookup_min: Lookup | None = None
    prompt_lookup_max: Lookup | None = None
    model: Annotated[str, msgspec.Meta(min_length=1)] | None = None  # None for the package's own proposer
    revision: str | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        foreign = ("prompt_lookup_min", "prompt_lookup_max") if self.drafts else ("model", "revision", "file")
        if given := [name for name in foreign if getattr(self, name) is not None]:
            raise ValueError(f"the method {self.method} takes no {given[0]}")
        if self.model is None and (self.revision or self.file):
            raise ValueError("revision and file need a model")
        if self.shortest > self.longest:
            raise ValueError("prompt_lookup_min must not exceed prompt_lookup_max")

    @property
    def drafts(self) -> bool:
        return self.method == "draft_model"

    @property
    def least_rows(self) -> int:
        """The rows of a step that one request needs to guess at all. A draft model makes all its guesses or none."""
        return 1 + (self.num_speculative_tokens if self.drafts else 1)

    @property
    def shortest(self) -> int:
        return self.prompt_lookup_min or self.prompt_lookup_max or DEFAULT_LOOKUP

    @property
    def longest(self) -> int:
        return self.prompt_lookup_max or self.shortest


def read_speculation(config: Any) -> Speculation | None:
    """From a dict, or from JSON as the command line has it."""
    if isinstance(config, dict) and isinstance(config.get("model"), os.PathLike):
        config = config | {"model": os.fspath(config["model"])}
    try:
        if isinstance(config, str):
            return msgspec.json.decode(config, type=Speculation)
        return None if config is None else msgspec.convert(config, Speculation)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise RequestError(f"speculative_config: {error}") from None
