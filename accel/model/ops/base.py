"""An entry of the operator table, and the forward pass as an operator sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from accel.model.model import Model
from accel.model.weights import Weight
from accel.package.graph import Node
from accel_kernels import RaggedBatch, StateBatch

Rewrite = tuple[Node, dict[str, Weight]]  # a node in another's place, and the new weights that it reads
Partition = tuple[dict[str, PartitionSpec], bool]  # how a node's weights are sharded, and whether its outputs are


@dataclass
class ForwardPass:
    """The values of one forward pass, as they are computed."""

    model: Model
    values: dict[str, Any]
    per_token: set[str]  # the values that have a leading axis of rows
    positions: jax.Array
    logits: str  # the one product whose float32 sums are not rounded to the graph's type
    partition: Mapping[str, PartitionSpec]  # of the weights that are sharded
    live_rows: jax.Array | None = None  # the rest are padding, which a kernel may skip
    inputs: Mapping[str, jax.Array] = field(default_factory=dict)  # `Batch.inputs`
    cache: list[Any] = field(default_factory=list)  # a stateful operator replaces its store's entry
    ragged: Sequence[RaggedBatch] = ()  # the batch as the kernels take it, for each cache group
    cross_batch: RaggedBatch | None = None  # the same for the encoder's memory
    state_batch: StateBatch | None = None  # and as the recurrent ones do

    def rows_of(self, name: str) -> jax.Array:
        """A value with a leading axis of rows, even if it is the same for all."""
        value = self.values[name]
        return value if name in self.per_token else jnp.broadcast_to(value, (len(self.positions), *value.shape))


@dataclass(frozen=True)
class LayerWeight:
    """The weight of layer `index`. Indexing a stack would copy it, so a switch or the kernel itself picks it."""

    index: jax.Array
    options: tuple[jax.Array, ...]


@dataclass(frozen=True)
class BatchedOp:
    """All that the passes and the forward pass know of one operator."""

    run: Callable[..., list[Any]]  # (pass, node, *inputs) -> outputs
    accepts: Callable[[ForwardPass, Node], bool] | None = None  # a node that it refuses is mapped over the rows
    matrices: tuple[int, ...] = ()  # the inputs that are held in the model's dtype; the first is the matrix
    to_panels: Callable[[Node, Mapping[str, Weight]], Rewrite] | None = None  # its layout for the native kernels
    # (node, weights, the sharded values, devices). With no rule, outputs are sharded if an input is.
    partition: Callable[[Node, Mapping[str, Weight], set[str], int], Partition] | None = None
    # (all its nodes, decoder, dtype) -> the stores that they need, and each node told its place in them
    stores: Callable[..., tuple[Sequence[Any], dict[Node, Rewrite]]] | None = None


def on_every_device(function: Any, mesh: Mesh | None) -> Any:
    """Has each device run all of `function`, since XLA cannot partition a kernel of ours."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)
