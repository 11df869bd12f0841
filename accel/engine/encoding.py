"""Runs an encoder over many items, in as few device calls and compiled programs as its path allows."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from accel.engine.compile import jit
from accel.model.encoder import Call, EncoderModel, Inputs

KEPT_PROGRAMS = 32


class Encoded(NamedTuple):
    """The results of one device call, which may still be running."""

    indices: list[int]  # of its items, among those that were given
    starts: np.ndarray  # the first row of each
    lengths: np.ndarray  # and its number of rows
    outputs: dict[str, jax.Array]  # (rows, width), padded. With no token axis, row i is that of `indices[i]`


class EncoderRunner:
    """An encoder's weights on the device, and the programs that it has used most recently."""

    def __init__(self, model: EncoderModel) -> None:
        self.model = model
        with jax.enable_x64(False):
            self.weights = model.load_weights()
        self._programs: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()

    def run(self, items: Sequence[Inputs]) -> Iterator[Encoded]:
        """Encodes every item once, in any order. Each is an unpadded batch of one, under the graph's input names.

        A text may leave out its mask (all ones), its token types (zeros) and its positions (0, 1, ...).
        """
        for call in self.model.calls(items):
            with jax.enable_x64(False):
                outputs = self._program(call)(self.weights, call.arrays)
            yield Encoded(call.indices, *self.model.locate(call, outputs), outputs)

    def _program(self, call: Call) -> Callable[..., Any]:
        if call.form not in self._programs:
            self._programs[call.form] = jit(partial(self.model.forward, call.form))
            if len(self._programs) > KEPT_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(call.form)
        return self._programs[call.form]
