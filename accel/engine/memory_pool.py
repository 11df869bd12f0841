"""Keeps the encodings of the running requests' audio, texts and images in the model's memory pool.

The host owns its pages. An encoding stays while a request has it, even a preempted one, and then until its pages are
wanted, so that requests with the same item share one run of the encoder.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from accel.engine.compile import jit
from accel.engine.encoding import Encoded, EncoderRunner
from accel.engine.loop.media import placed_words
from accel.engine.request import Request
from accel.engine.sizes import Sizes, ceil_div
from accel.errors import PackageError
from accel.media.item import Item
from accel.model import Model
from accel.model.encoder import EncoderModel, plan_encoder
from accel.model.stores import Runs

log = logging.getLogger(__name__)

FEWEST_RUNS = 16  # of one write; it grows by fours, so that few programs are compiled
LOADED_BYTES = 1 << 28  # of inputs, at which the encoder runs before more are loaded


class MemoryPool:
    """An item is first given pages, then encoded, and then written. The last needs the pool, so it waits for a call."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        self._model = model
        self._sizes = sizes
        self._free: list[int] = []
        self._pages: OrderedDict[bytes, list[int]] = OrderedDict()  # by digest, the least recently used first
        self._due: dict[bytes, Item] = {}
        self._encoded: list[tuple[Encoded, list[bytes]]] = []

    @cached_property
    def encoder(self) -> EncoderModel:
        """Planned at the first use, since a prompt of text needs no image encoder."""
        model, encoder = self._model, self._model.decoder.encoder
        assert encoder is not None
        outputs = {port.name: len(port.shape) - 2 if port.shape else 1 for port in encoder.graph.outputs}
        identity = model.key and repr((model.key, encoder.graph.files))
        options: dict[str, Any] = {"backend": model.backend, "dtype": model.dtype, "identity": identity}
        planned = plan_encoder(encoder.graph, outputs, max_len=model.max_len, **options)
        if planned.path != "packed":
            log.warning("%s runs as written, which is slower: %s", encoder.graph.source, planned.reason)
        return planned

    @cached_property
    def runner(self) -> EncoderRunner:
        return EncoderRunner(self.encoder)

    def reset(self, sizes: Sizes) -> None:
        """Forgets every encoding."""
        self._sizes = sizes
        self._free = list(reversed(range(sizes.memory.pages if sizes.memory else 0)))
        self._pages, self._due, self._encoded = OrderedDict(), {}, []

    def reserve_for(self, running: Iterable[Request], waiting: Iterable[Request]) -> Iterator[np.ndarray]:
        """Gives pages to the waiting requests that have media, in order, and yields their words while there is room.

        It also ends after new items for as many requests as there are slots, so that the running ones go on.
        """
        assert self._sizes.memory is not None
        in_use = {item.digest for request in running for item in request.items}
        allowed = self._sizes.slots
        for request in filter(lambda request: request.media, waiting):
            allowed -= any(item.digest not in self._pages for item in request.items)
            if allowed < 0 or (pages := self.reserve(request.items, in_use)) is None:
                return
            in_use.update(item.digest for item in request.items)
            yield placed_words(self._sizes.memory, request.media, pages)

    def reserve(self, items: Sequence[Item], in_use: Set[bytes]) -> list[list[int]] | None:
        """The pages of each item, or None if too many are held by those whose digests are `in_use`."""
        own = {item.digest: item for item in items}
        new = {key: ceil_div(item.rows, self._sizes.page_size) for key, item in own.items() if key not in self._pages}
        evicted, short = [], sum(new.values()) - len(self._free)
        for digest in self._pages:
            if short <= 0:
                break
            if digest not in in_use and digest not in own:
                evicted.append(digest)
                short -= len(self._pages[digest])
        if short > 0:
            return None
        self._drop(evicted)
        for digest, count in new.items():
            self._pages[digest], self._due[digest] = [self._free.pop() for _ in range(count)], own[digest]
        for digest in own:
            self._pages.move_to_end(digest)
        return [self._pages[item.digest] for item in items]

    def _drop(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self._free += self._pages.pop(digest)
            self._due.pop(digest, None)

    def encode(self) -> int:
        """Starts the encoder on the items that have been given pages, for a later `write`. Returns their number."""
        return sum(self._encoding())

    def write(self, cache: list[Any]) -> int:
        """As `encode`, and puts all that is encoded into the pool, which is the last entry of `cache`."""
        self._write_encoded(cache)
        total = 0
        for count in self._encoding():  # call by call, since their rows take as much memory as their pages
            self._write_encoded(cache)
            total += count
        return total

    def _encoding(self) -> Iterator[int]:
        """Yields after each call of the encoder, with its number of items."""
        try:
            while self._due:
                items, inputs = self._load_some()
                for encoded in self.runner.run(inputs):
                    self._keep(encoded, [items[index] for index in encoded.indices])
                    yield len(encoded.indices)
        finally:  # after a failure, or every later call would try them again
            self._drop(list(self._due))

    def _load_some(self) -> tuple[list[Item], list[dict[str, np.ndarray]]]:
        """The next items and their inputs. For the same bits whatever else is running, each goes alone."""
        assert self._model.decoder.encoder is not None
        items, inputs, size = [], [], 0
        for item in self._due.values():
            items.append(item)
            inputs.append(self._model.decoder.encoder.bound(item.load()))
            size += sum(array.nbytes for array in inputs[-1].values())
            if size >= LOADED_BYTES or self._model.deterministic:
                break
        return items, inputs

    def _keep(self, encoded: Encoded, items: list[Item]) -> None:
        for item, rows in zip(items, encoded.lengths, strict=True):
            if rows != item.rows:
                source = self.encoder.graph.source
                raise PackageError(f"{source} gives {rows} rows, where {item.rows} are expected")
        self._encoded.append((encoded, [item.digest for item in items]))
        for item in items:
            del self._due[item.digest]

    def _write_encoded(self, cache: list[Any]) -> None:
        while self._encoded:
            encoded, digests = self._encoded[0]
            rows = encoded.outputs
            if self._model.cross_attends:
                rows = {port.cell: rows[port.output] for port in self._model.decoder.memory if port.output}
            if self._model.mesh is not None:
                rows = jax.device_put(rows, cache[-1].sharding)
            runs = _runs(
                encoded,
                [self._pages.get(digest, []) for digest in digests],
                self._sizes.memory_rows,
                self._sizes.page_size,
            )
            with jax.enable_x64(False):
                cache[-1] = self._write(cache[-1], rows, runs)
            self._encoded.pop(0)

    @cached_property
    def _write(self) -> Any:
        assert self._model.memory is not None
        return jit(partial(self._model.memory.write, backend=self._model.backend), donate_argnums=0)


def _runs(encoded: Encoded, pages: list[list[int]], most_rows: int, page_size: int) -> Runs:
    """A run for the padding before each item, and one for the item."""
    size = FEWEST_RUNS
    while size < 2 * len(pages):
        size *= 4
    runs = Runs(np.zeros(size, np.int32), np.full((size, ceil_div(most_rows, page_size)), -1, np.int32))
    end = 0
    for place, index in enumerate(np.argsort(encoded.starts)):
        runs.counts[2 * place : 2 * place + 2] = encoded.starts[index] - end, encoded.lengths[index]
        runs.table[2 * place + 1, : len(pages[index])] = pages[index]
        end = encoded.starts[index] + encoded.lengths[index]
    return runs
