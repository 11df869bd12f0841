"""One input of an encoder: a window of audio, a source text, an image or one tile of it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

DIGEST_BYTES = 16


@dataclass(frozen=True, eq=False)
class Item:
    """`load` is called only when the encoder is about to run, so a long list of items takes little memory."""

    digest: bytes  # equal only for items with equal inputs
    rows: int  # of its encoding
    load: Callable[[], Mapping[str, np.ndarray]]  # its inputs, as a batch of one, under transformers' names
    grid: tuple[int, int] | None = None  # the height and width of its rows, where positions have several axes

    @classmethod
    def of(cls, rows: int, **inputs: np.ndarray) -> Item:
        """An item whose inputs are at hand."""
        return cls(digest_of(*inputs.values()), rows, lambda: inputs)


def digest_of(*parts: np.ndarray | bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        array = np.frombuffer(part, np.uint8) if isinstance(part, bytes) else np.ascontiguousarray(part)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
    return digest.digest()[:DIGEST_BYTES]
