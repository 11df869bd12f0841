"""A request as the host holds it, and as the words that the device reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel.engine.branching import MAX_SAVES
from accel.engine.loop.media import media_words
from accel.engine.loop.state import HEADER, OPENING
from accel.engine.pages import page_keys
from accel.engine.sizes import Sizes
from accel.media.item import Item
from accel.package.adapters import Adapter
from accel.text.constraint import Constraint
from accel.workflow.served import MAX_STOP_IDS, RowProgram


@dataclass(eq=False)
class Request:
    """One sample of one prompt. Its owner has checked every value: the device does not."""

    prompt: np.ndarray  # int32
    limit: int  # the most tokens that it may feed the model, the prompt included
    inputs: Mapping[str, Any]  # for the workflow; the rest keep their defaults
    share_with: bytes | None = b""  # it shares pages with prompts that have the same value here; None for no other
    logprobs: int | None = None
    min_tokens: int = 0
    stop_ids: Sequence[int] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    constraint: Constraint | None = None
    start_state: int = 0  # these three are as in `HEADER`
    thinking_states: int = 0
    thinking_end: int = 0
    adapter: Adapter | None = None
    media: Sequence[tuple[int, Item]] = ()  # each with its first token in the prompt; 0 for one that is attended to
    opening: Sequence[int] = ()  # these two are for a speech model
    timestamps: bool = False
    has_stop_strings: bool = False  # its owner may abort it on seeing a token, so the device should not run far ahead
    owner: Any = None
    aborted: bool = False
    unplanned_keys: np.ndarray | None = None  # of the pages after which it could save, until it is first queued

    @property
    def items(self) -> list[Item]:
        return [item for _, item in self.media]


def encode(request: Request, sizes: Sizes, program: RowProgram) -> np.ndarray:
    """The request as a record of the queue: header, the workflow's inputs, prompt, page keys, bias and media."""
    shared = request.prompt[:0] if request.share_with is None else request.prompt
    keys = page_keys(shared, sizes.page_size, request.share_with or b"", request.media)
    bias = np.array(list(request.logit_bias.items()), [("id", np.int32), ("bias", np.float32)])
    header = vars(request) | {
        "prompt_len": len(request.prompt),
        "shareable": len(keys),
        "constraint": -1,  # these three are set when the request is queued
        "adapter": -1,
        "save_after": [0] * MAX_SAVES,
        "bias_len": len(bias),
        "items": len(request.media),
        "opening": [*request.opening, *[-1] * (OPENING - len(request.opening))],
        "logprobs": -1 if request.logprobs is None else request.logprobs,
        "stop_ids": [*request.stop_ids, *[-1] * (MAX_STOP_IDS - len(request.stop_ids))],
    }
    inputs = program.layout.pack({**program.defaults, **request.inputs})
    media = np.zeros(media_words(sizes.memory) if request.media else 0, np.int32)  # written when it is queued
    return np.concatenate([HEADER.pack(header), inputs, request.prompt, keys.reshape(-1), bias.view(np.int32), media])
