"""What the engine gives a model in a step, and what it may ask of one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from accel.errors import UnsupportedError
from accel.model.adapters import AdapterSlots
from accel.model.stores import CrossKV, Features, PagedKV, RecurrentState, SlotStore, Store
from accel.package import Decoder
from accel_kernels import Backend

Array = Any  # NumPy while the host builds it, JAX on the device
Weights = Mapping[str, jax.Array]


class Batch(NamedTuple):
    """The tokens of one step, a row for each, slot after slot. Rows past the sum of `counts` are padding.

    A request keeps its slot from step to step, so a `SlotStore` needs no table: a slot's index is its row there.
    """

    tokens: Array  # (rows,)
    positions: Array  # (rows,)
    counts: Array  # (slots,) tokens in this step
    cached: Array  # (slots,) tokens before them
    tables: tuple[Array, ...]  # for each `PagedKV`, the (slots, columns) block table
    # Further (rows, ...) inputs: "embeddings" for negative token ids, "adapters", and for images "features" (a page,
    # or -1, and a place in it) and "axes" (a position on each).
    inputs: dict[str, Array] | None = None
    logit_rows: Array | None = None  # the rows that need logits, any number of them for a slot
    num_logits: Array | None = None  # how many of those are not padding; None for all
    state_rows: tuple[Array, Array, Array] | None = None  # of `state_batch`; None if each slot keeps to its own
    memory: tuple[Array, Array] | None = None  # for a `CrossKV`, the block table and each slot's rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(ABC):
    """A forward pass as pure functions of its weights and its cache, which holds the arrays of each store."""

    path: ClassVar[str]  # "served" or "dense"
    max_chunk: ClassVar[int | None] = None  # the most tokens of one request in one step

    decoder: Decoder
    reason: str  # why it takes its path
    groups: tuple[PagedKV, ...] = ()
    slot_stores: tuple[SlotStore, ...] = ()
    recurrent: tuple[RecurrentState, ...] = ()
    memory: CrossKV | Features | None = None  # what an encoder makes
    has_position_axes: bool = False  # a token has three positions, which differ in an image
    backend: Backend
    dtype: np.dtype
    mesh: jax.sharding.Mesh | None = None
    deterministic: bool = False
    cascades: bool = False  # requests that share a long prefix attend to it together
    vocab_size: int
    max_len: int
    max_len_reason: str
    widest: int = 0  # elements in the largest value that the trunk computes for a token
    is_quantised: bool = False  # some quantised weights are multiplied in ONNX's own layout
    allows_int8: bool = False  # the graph lets all their activations be rounded to int8
    int8_activations: bool = False
    has_latents: bool = False
    idle_parameters: int = 0  # those of the experts that one token does not use
    caveats: tuple[str, ...] = ()  # layers that run on a slower path, and why
    adapters: AdapterSlots | None = None
    draft: Model | None = None  # a smaller model that guesses this one's tokens
    edits: Mapping[str, np.ndarray] = field(default_factory=dict)  # a caller's arrays in place of the files'
    key: str | None = None  # under which its plan is cached, and from which its loop's key is made

    @property
    def stores(self) -> tuple[Store, ...]:
        return *self.groups, *self.recurrent, *self.slot_stores, *filter(None, [self.memory])

    @property
    def widest_group(self) -> int:
        """The index of the cache group that keeps the most of a request's tokens."""
        windows = [group.window or math.inf for group in self.groups]
        return windows.index(max(windows))

    @property
    def token_bytes(self) -> tuple[int, ...]:
        """What a token takes in each cache group. A draft model's pages go with those of the widest."""
        sizes = [group.token_bytes for group in self.groups]
        if self.draft is not None:
            sizes[self.widest_group] += sum(self.draft.token_bytes)
        return tuple(sizes)

    @property
    def can_share(self) -> bool:
        """Whether a request can continue from the state that another has computed."""
        return all(store.can_share for store in self.stores)

    @property
    def can_rewind(self) -> bool:
        """Whether a request can take back its last tokens at no cost, as it must after a wrong guess."""
        return self.can_share and not self.recurrent

    @property
    def state_bytes(self) -> int:
        """What one request's recurrent state takes."""
        return sum(store.row_bytes for store in self.recurrent)

    @property
    def prefix_reusable(self) -> bool:
        """Whether the package also allows that between unrelated prompts."""
        return self.can_share and all(port.prefix_reusable for port in self.decoder.carried)

    @property
    def cross_attends(self) -> bool:
        """Whether every request needs an encoder's memory."""
        return isinstance(self.memory, CrossKV)

    def make_cache(
        self, pages: Sequence[int], page_size: int, slots: int, saved_states: int = 0, memory_pages: int = 1
    ) -> tuple[Any, ...]:
        units = [*pages, *[saved_states + slots] * len(self.recurrent), *[slots] * len(self.slot_stores)]
        units += [memory_pages] if self.memory else []
        pairs = zip(self.stores, units, strict=True)
        return tuple(store.allocate(count, page_size, self.backend, self.mesh) for store, count in pairs)

    @abstractmethod
    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]: ...

    @abstractmethod
    def load_weights(self) -> dict[str, jax.Array]: ...

    @abstractmethod
    def trunk(self, weights: Weights, cache: Any, batch: Batch, decoding: bool = False) -> tuple[Any, Any]:
        """Runs the graph up to its last stateful node. Returns a pytree of (rows, ...) arrays, and the new cache.

        `decoding` promises that no slot has more than one token.
        """

    @abstractmethod
    def head(self, weights: Weights, hidden: Any, live_rows: jax.Array | None = None) -> jax.Array:
        """(rows, vocabulary) float32 logits for any selection of the trunk's rows. Past `live_rows`, any numbers."""

    def head_product(self, weights: Weights, hidden: Any) -> tuple[jax.Array, jax.Array, jax.Array | None] | None:
        """(x, matrix, bias) if the logits are just `x @ matrix + bias`, so that a caller can take them in tiles."""
        return None

    def named_outputs(self, weights: Weights, hidden: Any) -> dict[str, jax.Array]:
        """The graph's other values that the model was built to give, each row in the shape that one token has."""
        return {}

    def with_outputs(self, names: tuple[str, ...], weights: Weights) -> tuple[Model, Weights]:
        """The model built to give these values of its graph as `named_outputs`, and its weights, which reuse ours."""
        raise UnsupportedError(f"a model on the {self.path} path gives no value but its logits")

    def embedding_size(self) -> int:
        """The width of the embeddings that may stand in for token ids. Raises if none may."""
        raise UnsupportedError(f"a model on the {self.path} path takes no embeddings")

    def with_edits(self, arrays: Mapping[str, np.ndarray]) -> Model:
        """The same model with these arrays for weights. Their names and types are those of `without_panels`."""
        return replace(self, edits={**self.edits, **arrays})

    def without_panels(self) -> Model:
        """The same model over plain matrices, which have gradients, and types that do not follow their values."""
        return self
