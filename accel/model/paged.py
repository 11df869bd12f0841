"""The model of a pageable decoder: from its tape to a program, its stores and its weights on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import accel_kernels as kernels
from accel.errors import RequestError, UnsupportedError
from accel.model.caveats import slower_layers
from accel.model.forward import run_nodes
from accel.model.model import Batch, Model, Weights
from accel.model.nodes import (
    ADAPTERS,
    EMBED,
    FEATURES,
    GROUPED,
    POSITION,
    QUANTISED_LINEAR,
    is_attention,
    is_linear,
    is_recurrent,
    make_node,
)
from accel.model.ops import OPS
from accel.model.ops.base import ForwardPass
from accel.model.passes import adapters, experts, fuse, pointwise, precision, repack, shard, spelled_experts
from accel.model.passes.latent import absorb_expansions
from accel.model.passes.layers import roll_layers, unstacked
from accel.model.passes.quantised import restate_quantised
from accel.model.probe.tape import Tape, read_tape
from accel.model.program import Program, from_tape
from accel.model.stores import CrossKV, Features, PagedKV, RecurrentState, SlotStore
from accel.model.weights import FLOAT, HALVES, Weight
from accel.package import Decoder
from accel_kernels.backend import TRITON, Backend, on_cpu

INT8_ACCURACY = 4  # of MatMulNBits
KEEP_IDS = frozenset({"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast"})


@dataclass(frozen=True, eq=False, kw_only=True)
class PagedModel(Model):
    path = "served"

    program: Program
    source: Program  # before it was laid out for a CPU
    partition: dict[str, PartitionSpec]

    def without_panels(self) -> PagedModel:
        if self.int8_activations:
            raise UnsupportedError("pure functions need activation_dtype='auto': they use no packed weights")
        return replace(self, program=roll_layers(self._edited)) if uses_panels(self.backend, self.mesh) else self

    def with_edits(self, arrays: Mapping[str, np.ndarray]) -> PagedModel:
        model = replace(self, edits={**self.edits, **unstacked(self.without_panels().program, arrays)})
        return replace(model, program=_laid_out(model._edited, self.backend, self.mesh))

    @property
    def _edited(self) -> Program:
        """`source` with the edits. Their types are never narrowed, so the next edits fit the same compiled program."""
        edits = {name: Weight.of(array) for name, array in self.edits.items()}
        return replace(self.source, weights=self.source.weights | edits)

    def with_cache_dtype(self, dtype: np.dtype | None) -> PagedModel:
        """The same model over pages of an 8-bit type, or with None of its own."""
        if dtype is not None and self.has_latents:
            raise RequestError("kv_cache_dtype is not for latent attention, whose cache is small already")
        return replace(self, groups=tuple(replace(group, narrow_dtype=dtype) for group in self.groups))

    def with_outputs(self, names: tuple[str, ...], weights: Weights) -> tuple[PagedModel, Weights]:
        if self.edits:
            raise UnsupportedError("activations come from the graph's own weights: save the model, and open that")
        tape = read_tape(self.decoder, self.max_len, self.max_len_reason, names)
        model = build_paged(self.decoder, tape, self.backend, self.dtype, self.mesh, self.deterministic)
        model = model.with_cache_dtype(next((group.narrow_dtype for group in self.groups), None))
        assert model.stores == self.stores, "keeping a value must not change the pools"
        model = replace(model, cascades=self.cascades, int8_activations=self.int8_activations)
        return model, model.load_weights(weights)

    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=self._sharding(name))
            for name, weight in self.program.weights.items()
        }

    def load_weights(self, loaded: Weights | None = None) -> dict[str, jax.Array]:
        """Loads two weights at a time: one is read while the other is converted, and the host holds no more.

        `loaded` are those of another program of the same decoder and type, in which equal names mean equal arrays.
        """
        arrays = dict(loaded or {})
        device = jax.default_device.value  # a thread's own setting

        def load(name: str) -> jax.Array:
            with jax.default_device(device):
                return jax.device_put(self.program.weights[name].load(), self._sharding(name)).block_until_ready()

        missing = [name for name in self.program.weights if name not in arrays]
        with ThreadPoolExecutor(2, "accel-load") as pool:
            arrays.update(zip(missing, pool.map(load, missing), strict=True))
        return {name: arrays[name] for name in self.program.weights}

    def _sharding(self, weight: str) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, self.partition.get(weight, PartitionSpec()))

    def _start(self, weights: Weights, rows: dict[str, Any], positions: jax.Array, **settings: Any) -> ForwardPass:
        values = {**self.program.constants, **weights, **rows}
        return ForwardPass(self, values, set(rows), positions, self.program.logits, self.partition, **settings)

    def trunk(self, weights: Weights, cache: Any, batch: Batch, decoding: bool = False) -> tuple[Any, Any]:
        program = self.program
        sizes: dict[str, Any] = {"num_tokens": len(batch.tokens), "max_query_len": 1 if decoding else None}
        ragged = [
            kernels.ragged_batch(table, batch.counts, batch.cached, page_size=pool.page_size, **sizes)
            for table, pool in zip(batch.tables, cache, strict=False)
        ]
        if self.cascades:
            ragged = [
                x if pool.window else kernels.share_prefixes(x) for x, pool in zip(ragged, self.groups, strict=True)
            ]
        inputs, rows = batch.inputs or {}, {program.tokens: batch.tokens.reshape(-1, 1, 1)}
        if self.adapters is not None:
            rows[ADAPTERS] = inputs.get("adapters", jnp.full(len(batch.tokens), -1, jnp.int32))
        state = self._start(weights, rows, batch.positions, cache=list(cache), ragged=ragged, inputs=inputs)
        if batch.memory is not None:
            (table, lengths), size = batch.memory, cache[-1].page_size
            state.cross_batch = kernels.cross_batch(table, batch.counts, lengths, page_size=size, **sizes)
        if self.recurrent:
            state.state_batch = _state_batch(batch, cache[len(self.groups)].shape[1], decoding)
        state.live_rows = batch.counts.sum()
        run_nodes(state, program.trunk)
        needed = {*program.outputs, *(name for node in program.head for name in node.reads)}
        hidden = {name: state.values[name] for name in sorted(needed & state.per_token)}
        return (hidden, batch.positions), tuple(state.cache)

    def _finish(self, weights: Weights, hidden: Any, live_rows: jax.Array | None = None) -> dict[str, Any]:
        """The values of the nodes after the trunk."""
        state = self._start(weights, *hidden, live_rows=live_rows)
        shared = {*self.program.constants, *weights}
        for node in self.program.trunk:  # values that are the same for every token, such as a dequantised table
            if node.kind != POSITION and shared.issuperset(node.reads):
                run_nodes(state, [node])
                shared.update(node.outputs)
        run_nodes(state, self.program.head)
        return state.values

    def head(self, weights: Weights, hidden: Any, live_rows: jax.Array | None = None) -> jax.Array:
        logits = self._finish(weights, hidden, live_rows)[self.program.logits]
        return logits.reshape(len(logits), -1)[:, : self.vocab_size].astype(jnp.float32)

    def head_product(self, weights: Weights, hidden: Any) -> tuple[jax.Array, jax.Array, jax.Array | None] | None:
        node = self.program.producers()[self.program.logits]
        if not is_linear(node) or node.attributes != {"widths": (self.vocab_size,)}:  # one plain matrix
            return None
        values = self._finish(weights, hidden)
        x, matrix, bias = node.inputs
        return values[x].reshape(len(values[x]), -1), values[matrix], values[bias] if bias else None

    def named_outputs(self, weights: Weights, hidden: Any) -> dict[str, jax.Array]:
        names = self.program.activations
        values = self._finish(weights, hidden) if names else {}
        return {name: values[name] for name in names}

    def embedding_size(self) -> int:
        readers, ids = self.program.readers(), self.program.tokens
        while len(readers[ids]) == 1:
            (node,) = readers[ids]
            if node.kind == EMBED and node.attributes["of_tokens"]:
                return self.program.shapes[node.outputs[0]].shape[-1]
            if node.op not in KEEP_IDS or self.program.shapes[node.outputs[0]].dtype.kind != "i":
                break
            ids = node.outputs[0]
        raise UnsupportedError(
            "embeddings can stand in only for one lookup in a table of floats, and this model's token ids are read by "
            + " and ".join(map(str, readers[ids]))
        )


def _state_batch(batch: Batch, num_rows: int, decoding: bool) -> kernels.StateBatch:
    own = jnp.arange(num_rows - len(batch.counts), num_rows)
    rows = batch.state_rows or (jnp.where(batch.cached > 0, own, -1), own)
    return kernels.state_batch(batch.counts, *rows, num_tokens=len(batch.tokens), num_rows=num_rows, decoding=decoding)


def build_paged(
    decoder: Decoder,
    tape: Tape,
    backend: Backend,
    dtype: np.dtype | None,
    mesh: Mesh | None,
    deterministic: bool,
    lora: tuple[int, int] | None = None,
) -> PagedModel:
    """Runs the passes over a tape. With no `dtype`, `precision.default_type` chooses one. `lora` is (slots, rank)."""
    program = _with_products(_with_features(from_tape(tape), decoder))
    calls, recurrent = (list(filter(is_kind, program.nodes)) for is_kind in (is_attention, is_recurrent))
    graph_type = program.shapes[(calls or recurrent)[0].outputs[0]].dtype
    program, projections = adapters.name_projections(program) if lora else (program, {})
    dtype = precision.default_type(program, graph_type) if dtype is None else dtype
    if dtype != graph_type:
        program = precision.widened(program)
    if uses_panels(backend, mesh) and dtype == FLOAT:
        program = precision.with_exact_types(program)
    if backend in TRITON and dtype in HALVES:
        program = repack.repack_quantised(program, dtype)
    program = _fused(program, backend, mesh)
    if dtype in HALVES:
        program = precision.narrowed(program, dtype)
        program = pointwise.match_products(program, dtype) if backend in TRITON else program
    slots = None
    if lora:
        program, slots = adapters.add_updates(program, projections, *lora, FLOAT if on_cpu() else dtype)
        slots = replace(slots, has_encoder=bool(decoder.memory))
    source, stores = _with_stores(program, decoder, dtype)
    program = _laid_out(source, backend, mesh)
    computed = jax.tree.leaves([program.shapes.get(name) for node in program.trunk for name in node.outputs])
    quantised = [node for node in source.nodes if node.kind == QUANTISED_LINEAR]
    return PagedModel(
        decoder=decoder,
        reason=_reason(len(calls), len(recurrent)),
        groups=tuple(store for store in stores if type(store) is PagedKV),
        memory=next((store for store in stores if isinstance(store, CrossKV | Features)), None),
        has_position_axes=any(node.attributes.get("by_axis") for node in source.nodes),
        recurrent=tuple(store for store in stores if isinstance(store, RecurrentState)),
        slot_stores=tuple(store for store in stores if isinstance(store, SlotStore)),
        backend=backend,
        dtype=dtype,
        mesh=mesh,
        deterministic=deterministic,
        vocab_size=_vocab_size(source),
        max_len=tape.limit,
        max_len_reason=tape.limit_reason,
        widest=max(math.prod(value.shape) for value in computed if value.from_tokens),
        is_quantised=bool(quantised),
        allows_int8={node.attributes.get("accuracy_level") for node in quantised} == {INT8_ACCURACY},
        has_latents=any(node.attributes["spec"].latent for node in calls),
        idle_parameters=_idle_parameters(source),
        caveats=tuple(slower_layers(source, backend, mesh.size if mesh else 1)),
        adapters=slots,
        program=program,
        source=source,
        partition={} if mesh is None else shard.partition(source, mesh.size),
    )


def uses_panels(backend: Backend, mesh: Mesh | None) -> bool:
    """Whether the native kernels do the products. Over several devices those are left to XLA, which partitions them."""
    return backend == "native" and mesh is None


def _laid_out(source: Program, backend: Backend, mesh: Mesh | None) -> Program:
    program = fuse.in_panels(source) if uses_panels(backend, mesh) else source
    return roll_layers(program) if on_cpu() and mesh is None else program


def _with_features(program: Program, decoder: Decoder) -> Program:
    """Lets an image's features take the place of its tokens' embeddings, and gives those their own positions."""
    if decoder.embeddings is None:
        return program
    producers, text = program.producers(), f"{decoder.embeddings}/text"
    lookup, shape = producers[decoder.embeddings], program.shapes[decoder.embeddings]
    placing = make_node(FEATURES, "features", (text,), lookup.outputs, width=shape.shape[-1])
    changed = {lookup: [replace(lookup, outputs=(text,)), placing]}
    positions = producers.get(decoder.positions or "")
    if positions is not None and positions.attributes["shape"] == (3, 1, 1):
        changed[positions] = [positions.with_attributes(by_axis=True)]
    nodes = [new for node in program.nodes for new in changed.get(node, [node])]
    return program.rewritten(nodes, shapes=program.shapes | {text: shape})


def _with_products(program: Program) -> Program:
    """Finds the products, however the graph spells them."""
    program = fuse.find_matrices(restate_quantised(absorb_expansions(program)))
    program = spelled_experts.group_masked_experts(spelled_experts.group_gathered_matrices(program))
    return experts.mark_routers(experts.lower_experts(program))


def _reason(attention: int, recurrent: int) -> str:
    facts = [f"all {attention} attention calls are causal or windowed"] * bool(attention)
    facts += [f"{recurrent} recurrent calls each update a state of fixed size"] * bool(recurrent)
    return f"{', '.join(facts)}, and tokens meet nowhere else"


def _idle_parameters(program: Program) -> int:
    products = (node for node in program.nodes if node.kind == GROUPED and node.inputs[3] in program.shapes)
    sizes = ((program.weights[node.inputs[1]].shape, program.shapes[node.inputs[3]].shape) for node in products)
    return sum((groups - math.prod(ids)) * math.prod(matrix) for (groups, *matrix), ids in sizes)


def _fused(program: Program, backend: Backend, mesh: Mesh | None) -> Program:
    program = fuse.fuse_attention_inputs(program)
    if mesh is not None:
        return shard.separate_linears(program)
    program = fuse.fuse_qkv(fuse.merge_linears(program))
    if backend in ("native", *TRITON):  # on a GPU, XLA makes two launches of a norm
        program = pointwise.fuse_norms(program)
    return pointwise.fuse_gates(program) if backend == "native" else program


def _with_stores(program: Program, decoder: Decoder, dtype: np.dtype) -> tuple[Program, list[Any]]:
    """Asks each stateful operator for the stores that its nodes need."""
    stores: list[Any] = []
    for kind, op in OPS.items():
        if op.stores is not None:
            own, rewrites = op.stores([node for node in program.nodes if node.kind == kind], decoder, dtype)
            program = program.with_rewrites(rewrites)
            stores += own
    return program, stores


def _vocab_size(program: Program) -> int:
    """The number of ids that have both a logit and an embedding."""
    sizes = [program.shapes[program.logits].shape[-1]]
    for node in program.nodes:
        if node.kind == EMBED and node.attributes["of_tokens"]:
            sizes.append(program.weights[node.inputs[1]].shape[node.attributes["axis"]])
    return min(sizes)
