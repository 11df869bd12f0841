"""The paged forward pass of a decoder: from its tape to a program, its pools and its weights on the device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import accel_kernels as kernels
from accel.decoder import fuse, pointwise, shard
from accel.decoder.attention_call import DOMAIN, Operands, is_attention
from accel.decoder.forward import Pass, run_nodes
from accel.decoder.layers import is_repeat, roll_layers
from accel.decoder.model import CacheGroup, Packed
from accel.decoder.packed import is_packed, pack_matrices, with_exact_types
from accel.decoder.program import FLOAT, HALVES, Program, Weight, from_tape, narrowed, widened
from accel.decoder.tape import Tape
from accel.decoder.values import NotPageable
from accel.package import Decoder
from accel.package.graph import Node
from accel_kernels.backend import TRITON, Backend, on_cpu


@dataclass(frozen=True)
class PagedModel:
    program: Program
    source: Program  # before it was laid out for a CPU
    groups: tuple[CacheGroup, ...]
    partition: dict[str, PartitionSpec]
    backend: Backend
    dtype: np.dtype
    mesh: Mesh | None
    deterministic: bool
    vocab_size: int
    max_len: int
    max_len_reason: str
    prefix_reusable: bool
    reason: str
    path: str = "served"
    max_chunk: int | None = None

    @property
    def widest(self) -> int:
        shapes = (self.program.shapes.get(name) for node in self._stages[0] for name in node.outputs)
        return max(math.prod(value.shape) for value in jax.tree.leaves(list(shapes)) if value.from_tokens)

    @property
    def is_quantised(self) -> bool:
        """Whether any product reads block-quantised weights."""
        return any(node.op == "MatMulNBits" for node in self.source.nodes)

    def unpacked(self) -> PagedModel:
        """The same model over plain matrices, which have gradients and types that do not follow their values."""
        return replace(self, program=roll_layers(self.source)) if _packs(self.backend, self.mesh) else self

    def _sharding(self, spec: PartitionSpec | None) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, spec or PartitionSpec())

    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=self._sharding(self.partition.get(name)))
            for name, weight in self.program.weights.items()
        }

    def load_weights(self, loaded: Mapping[str, jax.Array] | None = None) -> dict[str, jax.Array]:
        """One at a time, so that the host never holds more than one converted matrix.

        `loaded` are those of another program of the same decoder and type, in which equal names mean equal arrays.
        """

        def load(name: str, weight: Weight) -> jax.Array:
            return jax.device_put(weight.load(), self._sharding(self.partition.get(name))).block_until_ready()

        return {k: loaded[k] if loaded and k in loaded else load(k, w) for k, w in self.program.weights.items()}

    def make_cache(self, pages: Sequence[int], page_size: int, slots: int) -> tuple[kernels.KVPool, ...]:
        def pool(group: CacheGroup, pages: int) -> kernels.KVPool:
            shape = len(group.cells), pages, group.kv_heads, page_size, group.head_dim
            make = partial(kernels.make_pool, *shape, group.dtype, v_head_dim=group.v_head_dim, backend=self.backend)
            if self.mesh is None:
                return make()
            return jax.jit(make, out_shardings=self._sharding(PartitionSpec(None, None, shard.AXIS)))()

        return tuple(map(pool, self.groups, pages))

    @property
    def _stages(self) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
        """The nodes up to the last attention, which every token needs, and those after it."""
        nodes = self.program.nodes
        end = 1 + max(index for index, node in enumerate(nodes) if is_attention(node) or is_repeat(node))
        return nodes[:end], nodes[end:]

    def _start(self, weights: Any, rows: dict[str, Any], positions: jax.Array) -> Pass:
        values = self.program.constants | weights | rows
        state = Pass(values, set(rows), positions, self.backend, self.mesh, self.deterministic, self.partition)
        state.logits = self.program.logits
        if self.dtype in HALVES and (self.backend in TRITON or not on_cpu()):  # tensor cores take 16 bits
            state.quantised_type = self.dtype
        return state

    def trunk(self, weights: Any, cache: Any, packed: Packed, decoding: bool = False) -> tuple[Any, Any]:
        trunk, head = self._stages
        state = self._start(weights, {self.program.tokens: packed.tokens.reshape(-1, 1, 1)}, packed.positions)
        state.pools, state.embeddings, state.live_rows = list(cache), packed.embeddings, packed.counts.sum()
        sizes: dict[str, Any] = {"num_tokens": len(packed.tokens), "max_query_len": 1 if decoding else None}
        state.batches = [
            kernels.ragged_batch(table, packed.counts, packed.cached, page_size=pool.page_size, **sizes)
            for table, pool in zip(packed.tables, cache, strict=True)
        ]
        run_nodes(state, trunk)
        needed = {*self.program.outputs, *(name for node in head for name in node.reads)}
        hidden = {name: state.values[name] for name in sorted(needed & state.mapped)}
        return (hidden, packed.positions), tuple(state.pools)

    def _finish(self, weights: Any, hidden: Any, live_rows: jax.Array | None = None) -> dict[str, Any]:
        (trunk, head), state = self._stages, replace(self._start(weights, *hidden), live_rows=live_rows)
        unmapped = set(self.program.constants | weights)
        for node in trunk:  # values that are the same for every token, such as a dequantised table
            if node.op != "Position" and unmapped.issuperset(node.reads):
                run_nodes(state, [node])
                unmapped.update(node.outputs)
        run_nodes(state, head)
        return state.values

    def head(self, weights: Any, hidden: Any, live_rows: jax.Array | None = None) -> jax.Array:
        logits = self._finish(weights, hidden, live_rows)[self.program.logits]
        return logits.reshape(len(logits), -1)[:, : self.vocab_size].astype(jnp.float32)

    def head_product(self, weights: Any, hidden: Any) -> tuple[jax.Array, jax.Array, jax.Array | None] | None:
        """(x, matrix, bias) where the logits are just `x @ matrix + bias`, so that a caller can take them in tiles."""
        node = self.program.producers()[self.program.logits]
        if not fuse.is_linear(node) or is_packed(node) or node.attributes["widths"] != (self.vocab_size,):
            return None
        values = self._finish(weights, hidden)
        x, matrix, bias = node.inputs
        return values[x].reshape(len(values[x]), -1), values[matrix], values[bias] if bias else None

    def activations(self, weights: Any, hidden: Any) -> dict[str, jax.Array]:
        """The values that the tape was asked to keep: for each row, in the shape that the graph gives one token."""
        values = self._finish(weights, hidden)
        return {name: values[name] for name in self.program.activations}


def build_paged(
    decoder: Decoder, tape: Tape, backend: Backend, dtype: np.dtype | None, mesh: Mesh | None, deterministic: bool
) -> PagedModel:
    """`dtype` None is float32 on a CPU, which has no fast 16-bit path for every shape, and the stored type on a GPU."""
    program = fuse.find_matrices(from_tape(tape))
    calls = list(filter(is_attention, program.nodes))
    native = program.shapes[calls[0].outputs[0]].dtype
    if dtype is None:
        dtype = FLOAT if on_cpu() else _stored_type(program, native)
    if dtype != native:
        program = widened(program)
    if _packs(backend, mesh) and dtype == FLOAT:
        program = with_exact_types(program)
    program = fuse.fuse_attention_inputs(program)
    if mesh is None:
        program = fuse.pack_attention_inputs(fuse.merge_linears(program))
        if backend in ("native", *TRITON):  # on a GPU, XLA makes two launches of a norm
            program = pointwise.fuse_norms(program)
        if backend == "native":
            program = pointwise.fuse_gates(program)
    else:
        program = shard.separate_linears(program)
    if dtype in HALVES:
        program = narrowed(program, dtype)
        program = pointwise.match_products(program, dtype) if backend in TRITON else program

    program, groups = _assign_pools(program, decoder, dtype)
    vocab_size = _vocab_size(program)
    partition = {} if mesh is None else shard.partition(program, mesh.size)
    source = program
    if on_cpu() and mesh is None:
        program = roll_layers(pack_matrices(program) if _packs(backend, mesh) else program)
    reusable = all(port.prefix_reusable for port in decoder.caches)
    reason = f"all {len(calls)} attention calls are causal or windowed, and tokens meet nowhere else"
    limits = vocab_size, tape.limit, tape.limit_reason
    settings = backend, dtype, mesh, deterministic
    return PagedModel(program, source, groups, partition, *settings, *limits, reusable, reason)


def _packs(backend: Backend, mesh: Mesh | None) -> bool:
    """Over several devices the products are left to XLA, which partitions them."""
    return backend == "native" and mesh is None


def _stored_type(program: Program, native: np.dtype) -> np.dtype:
    stored = {program.weights[node.inputs[1]].stored for node in program.nodes if fuse.is_linear(node)}
    return stored.pop() if native == FLOAT and len(stored) == 1 else native


def _vocab_size(program: Program) -> int:
    """Ids that have both a logit and an embedding."""
    sizes = [program.shapes[program.logits].shape[-1]]
    for node in program.nodes:
        if node.domain == DOMAIN and node.op == "Embed" and node.attributes["of_tokens"]:
            sizes.append(program.weights[node.inputs[1]].shape[node.attributes["axis"]])
    return min(sizes)


def _assign_pools(program: Program, decoder: Decoder, dtype: np.dtype) -> tuple[Program, tuple[CacheGroup, ...]]:
    """Gives each pair of cells a layer in the pool of its geometry. Calls that share the pair share the layer."""
    readers = defaultdict(list)
    for node in filter(is_attention, program.nodes):
        readers[node.attributes["cells"]].append(node.attributes["spec"])
    if len({cell for cells in readers for cell in cells}) != 2 * len(readers):
        raise NotPageable("a cache is read as the keys or values of two different layers")

    evictable = {port.cell: port.evictable for port in decoder.caches}
    members = defaultdict(list)
    for cells, specs in readers.items():
        (kv_heads, head_dim, v_head_dim), *others = {(x.kv_heads, x.head_dim, x.v_head_dim) for x in specs}
        if others:
            raise NotPageable(f"cache '{cells[0]}' is read with different head sizes")
        slides = all(spec.window for spec in specs) and all(evictable[cell] for cell in cells)
        window = max(spec.window for spec in specs) if slides else None
        members[kv_heads, head_dim, v_head_dim, dtype, window].append(cells)
    groups = tuple(CacheGroup(tuple(cells), *geometry) for geometry, cells in members.items())
    places = {cells: (index, layer) for index, group in enumerate(groups) for layer, cells in enumerate(group.cells)}

    layers: dict[str, Weight] = {}

    def place(node: Node) -> Node:
        group, layer = places[node.attributes["cells"]]
        layers[name := f"pool{group}/layer{layer}"] = Weight.of(np.array(layer, np.int32))
        attributes = {key: node.attributes[key] for key in ("spec", "shape")} | {"group": group, "dtype": dtype}
        return replace(node, inputs=tuple(Operands(*node.inputs)._replace(layer=name)), attributes=attributes)

    nodes = [place(node) if is_attention(node) else node for node in program.nodes]
    return program.rewritten(nodes, layers), groups
