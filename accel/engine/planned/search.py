"""The rules of beam search for one prompt: which beams go on, which are finished, and when to stop.

They are those of transformers, with `early_stopping=False`.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from accel.media.item import Item


class Choice(NamedTuple):
    """A token, as one of the likeliest in its place."""

    ids: np.ndarray  # the likeliest first
    logprobs: np.ndarray
    column: int

    @property
    def token(self) -> int:
        return int(self.ids[self.column])


class Beam(NamedTuple):
    choices: tuple[Choice, ...] = ()
    logprob: float = 0.0  # their sum


@dataclass(eq=False)
class Search:
    prompt: np.ndarray  # int32
    memory: Item | None  # what it attends to
    width: int
    max_tokens: int
    stop_ids: Collection[int]
    length_penalty: float
    live: list[Beam] = field(default_factory=lambda: [Beam()])  # the likeliest first; none once it is over
    finished: list[Beam] = field(default_factory=list)  # the best first
    failed: bool = False  # the model's values for it were not finite

    @property
    def candidates(self) -> int:
        """How many tokens to look at after each beam, so that `width` go on even if the likeliest all stop."""
        return self.width + max(self.width, len(self.stop_ids))

    def score(self, beam: Beam) -> float:
        return beam.logprob / len(beam.choices) ** self.length_penalty

    def advance(self, ids: np.ndarray, logprobs: np.ndarray) -> list[int]:
        """Takes the (beams, candidates) likeliest tokens after the live beams. Returns each new live beam's parent."""
        totals = np.array([beam.logprob for beam in self.live])[:, None] + logprobs
        live: list[Beam] = []
        parents = []
        for rank, place in enumerate(np.argsort(-totals, axis=None, kind="stable")[: self.candidates].tolist()):
            parent, column = divmod(place, totals.shape[1])
            if len(live) == self.width or totals[parent, column] == -np.inf:
                break
            choice = Choice(ids[parent], logprobs[parent], column)
            beam = Beam((*self.live[parent].choices, choice), float(totals[parent, column]))
            if choice.token not in self.stop_ids and len(beam.choices) < self.max_tokens:
                live.append(beam)
                parents.append(parent)
            elif rank < self.width:
                self.finished.append(beam)
        self.finished = sorted(self.finished, key=self.score, reverse=True)[: self.width]
        if live and len(self.finished) == self.width and self.score(live[0]) <= self.score(self.finished[-1]):
            live, parents = [], []
        self.live = live
        return parents

    def fail(self) -> None:
        self.live, self.finished, self.failed = [], [], True
