"""A request as the host holds it, and as the words that the device reads."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel.engine.settings import KEY_WORDS, Sizes
from accel.engine.state import HEADER
from accel.text.constraint import Constraint
from accel.workflow.served import MAX_STOP_IDS, RowProgram


@dataclass(eq=False)
class Request:
    """Its owner has checked every value: the device does not."""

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
    watched: bool = False  # its owner may cancel it on seeing a token, so the device should not run far ahead
    owner: Any = None
    cancelled: bool = False


def page_keys(prompt: np.ndarray, page_size: int, salt: bytes) -> np.ndarray:
    """A key for each whole page. Each hash covers the key before it, so equal keys mean equal prefixes."""
    data, step, key, keys = prompt.tobytes(), 4 * page_size, salt.ljust(4 * KEY_WORDS, b"\0"), []
    for start in range(0, len(data) - step + 1, step):
        keys.append(key := hashlib.blake2b(key + data[start : start + step], digest_size=4 * KEY_WORDS).digest())
    return np.frombuffer(b"".join(keys), np.int32)


def encode(request: Request, sizes: Sizes, program: RowProgram) -> np.ndarray:
    shares = request.share_with is not None and bool(sizes.pages)
    keys = page_keys(request.prompt if shares else request.prompt[:0], sizes.page_size, request.share_with or b"")
    bias = np.array(list(request.logit_bias.items()), [("id", np.int32), ("bias", np.float32)])
    header = vars(request) | {
        "prompt_len": len(request.prompt),
        "shareable": len(keys) // KEY_WORDS,
        "constraint": -1,  # set when the request is queued
        "bias_len": len(bias),
        "logprobs": -1 if request.logprobs is None else request.logprobs,
        "stop_ids": [*request.stop_ids, *[-1] * (MAX_STOP_IDS - len(request.stop_ids))],
    }
    inputs = program.layout.pack({**program.defaults, **request.inputs})
    return np.concatenate([HEADER.pack(header), inputs, request.prompt, keys, bias.view(np.int32)])
