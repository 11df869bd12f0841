"""The option `speculative_config`, with vLLM's keys."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

from accel.errors import RequestError

DEFAULT_LOOKUP = 5
Lookup = Annotated[int, msgspec.Meta(ge=1, le=16)]


class Speculation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    method: Literal["ngram"]
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=31)]
    prompt_lookup_min: Lookup | None = None
    prompt_lookup_max: Lookup | None = None

    def __post_init__(self) -> None:
        if self.shortest > self.longest:
            raise ValueError("prompt_lookup_min must not exceed prompt_lookup_max")

    @property
    def shortest(self) -> int:
        return self.prompt_lookup_min or self.prompt_lookup_max or DEFAULT_LOOKUP

    @property
    def longest(self) -> int:
        return self.prompt_lookup_max or self.shortest


def read_speculation(config: Any) -> Speculation | None:
    """From a dict, or from JSON as the command line has it."""
    try:
        if isinstance(config, str):
            return msgspec.json.decode(config, type=Speculation)
        return None if config is None else msgspec.convert(config, Speculation)
    except msgspec.MsgspecError as error:
        raise RequestError(f"speculative_config: {error}") from None
