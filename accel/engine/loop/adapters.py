"""Keeps the LoRA adapters of the running requests in the model's slots, so that a new one compiles no program."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Set

import jax
import numpy as np

from accel.engine.compile import jit
from accel.model.adapters import AdapterSlots
from accel.package.adapters import Adapter


class LoadedAdapters:
    def __init__(self, slots: AdapterSlots | None) -> None:
        self._slots = slots
        self._places: OrderedDict[bytes, int] = OrderedDict()  # by digest, the least recently used first
        self._pending: dict[int, Adapter] = {}

    def load(self, adapter: Adapter, in_use: Set[bytes]) -> int | None:
        """The adapter's slot, or None if all are taken by those whose digests are `in_use`."""
        assert self._slots is not None
        if adapter.digest not in self._places:
            slot = len(self._places)
            if slot == self._slots.count:
                oldest = next((digest for digest in self._places if digest not in in_use), None)
                if oldest is None:
                    return None
                slot = self._places.pop(oldest)
            self._pending[slot], self._places[adapter.digest] = adapter, slot
        self._places.move_to_end(adapter.digest)
        return self._places[adapter.digest]

    def write(self, weights: dict[str, jax.Array]) -> None:
        """Puts the adapters that have been loaded since the last call into the stacks among `weights`."""
        for slot, adapter in list(self._pending.items()):
            assert self._slots is not None
            with jax.enable_x64(False):
                for name, factors in self._slots.filled(adapter, weights).items():
                    weights[name] = _write_slot(weights[name], np.int32(slot), factors)
            del self._pending[slot]


@jit
def _write_slot(stack: jax.Array, slot: jax.Array, factors: jax.Array) -> jax.Array:
    return stack.at[:, slot].set(factors)
