"""The ONNX graph of a decoder: its embedding, its layers of two blocks each, and its head."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper

from accel.convert.architecture import HEAD, Architecture
from accel.convert.builder import MICROSOFT, Builder
from accel.convert.feed_forward import mixture, mlp
from accel.convert.mixers import MIXERS, CachePort, cache_ports, table_names
from accel.convert.weights import FLOAT32, LazyTensor, Tensors

# Recorded in each package and part of the cache key: raise it whenever the same input converts differently.
FORMAT_VERSION = 1


def used_tensors(architecture: Architecture, tensors: Tensors) -> dict[str, LazyTensor]:
    """Those that the graph is made of, each checked against its place there."""
    _decoder(Builder(architecture, tensors, None))
    return tensors.taken


def build_model(
    architecture: Architecture, weights: dict[str, LazyTensor], dtype: np.dtype | None
) -> tuple[onnx.ModelProto, dict[str, LazyTensor]]:
    """The model without its weights, and those weights by initializer name. `weights` are from `used_tensors`."""
    builder = Builder(architecture, Tensors(weights), dtype)
    _decoder(builder)
    element = helper.np_dtype_to_tensor_dtype(builder.dtype)

    def cache(name: str, port: CachePort, length: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, element, ["batch", *(size or length for size in port.shape)])

    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "sequence"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total_sequence"]),
        *(cache(port.past, port, "past_sequence") for port in cache_ports(architecture)),
    ]
    outputs = [
        helper.make_tensor_value_info("logits", element, ["batch", "sequence", architecture.vocabulary]),
        *(cache(port.present, port, "total_sequence") for port in cache_ports(architecture)),
    ]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "decoder", inputs, outputs, list(builder.constants.values())),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)],
        ir_version=10,
        producer_name="accel",
    )
    helper.set_model_props(model, {"accel.format_version": str(FORMAT_VERSION)})
    return model, builder.external


def _decoder(b: Builder) -> None:
    shape, names = b.architecture, b.architecture.names
    _lengths_and_tables(b)
    embedding, size = f"{names.embedding}.weight", (shape.vocabulary, shape.hidden)
    if not shape.tied or HEAD in b.tensors:
        table, head = b.matrix(embedding, {embedding: size}, transposed=False), b.matrix(HEAD, {HEAD: size})
    else:
        head = b.matrix(HEAD, {embedding: size})
        table = b.node("Transpose", [head], f"{names.embedding}.table", perm=[1, 0])
    residual = b.scaled(b.node("Gather", [table, "input_ids"], names.embedding), shape.embedding_scale)
    update = None
    if names.positions:
        table = f"{names.positions}.weight"
        table = b.matrix(table, {table: (shape.positions, shape.hidden)}, transposed=False)
        update = b.node("Gather", [table, b.positions], names.positions)
    for index in range(len(shape.layers)):
        residual, update = _layer(b, index, residual, update)
    x, _ = b.add_and_norm(names.final_norm, residual, update, keep_sum=False)

    is_plain = shape.logit_scale == 1 and not shape.logit_cap
    logits = b.scaled(b.node("MatMul", [x, head], "logits" if is_plain else "lm_head"), shape.logit_scale)
    if cap := shape.logit_cap:
        logits = b.scaled(b.node("Tanh", [b.scaled(logits, 1 / cap)], "capped"), cap)
    if not is_plain:
        b.node("Identity", [logits], "logits")


def _layer(b: Builder, index: int, residual: str, update: str | None) -> tuple[str, str | None]:
    """Takes and gives the residual stream, and what is still to be added to it."""
    shape, layer, names = b.architecture, b.architecture.layers[index], b.architecture.names
    scope = f"{names.layers}.{index}"
    first = partial(MIXERS[layer.mixer], b, scope, index=index)
    second = partial(
        mixture if layer.has_experts else partial(mlp, width=shape.intermediate), b, f"{scope}.{names.mlp}"
    )
    for block, before, after in zip((first, second), names.norms[::2], names.norms[1::2], strict=True):
        if before:
            x, residual = b.add_and_norm(f"{scope}.{before}", residual, update)
        else:
            x = residual = b.node("Add", [residual, update], f"{update}.residual") if update else residual
        y = block(x)
        update = b.scaled(b.norm(f"{scope}.{after}", y, shape.hidden) if after else y, shape.residual_scale)
    return residual, update


def _lengths_and_tables(b: Builder) -> None:
    """The inputs that all attention nodes share."""
    lengths = b.node("ReduceSum", ["attention_mask", b.constant([1])], "lengths", keepdims=0)
    last = b.node("Sub", [lengths, b.constant([1])], "last_positions")
    b.node("Cast", [last], "seqlens_k", to=TensorProto.INT32)
    shape = b.node("Shape", ["attention_mask"], "mask_shape")
    width = b.node("Gather", [shape, b.constant(1)], "mask_width", axis=0)
    b.node("Cast", [width], "total_sequence_length", to=TensorProto.INT32)
    for index, rotary in enumerate(b.architecture.rotaries):
        for name, function in zip(table_names(index), (np.cos, np.sin), strict=True):
            b.store(
                name, LazyTensor((rotary.positions, len(rotary.frequencies)), FLOAT32, partial(rotary.table, function))
            )
