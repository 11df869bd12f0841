"""What a request may demand of its output, and the automaton that the engine steps through for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_TABLE_ENTRIES = 1 << 23  # of all automata that the engine holds at one time


@dataclass(kw_only=True)
class StructuredOutputsParams:
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None


@dataclass(frozen=True, eq=False)
class Constraint:
    """Starts in state 0. Every state allows some token, and end-of-sequence tokens just where the output may end."""

    token_class: np.ndarray  # (vocabulary,) int32; tokens that act alike in every state share a class
    next_state: np.ndarray  # (states, classes) int32; -1 forbids the class
