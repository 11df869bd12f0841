"""The ONNX graph of a decoder: its embedding, its layers of two blocks each, and its head."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx
from onnx import TensorProto

from accel.convert.architecture import HEAD, Architecture
from accel.convert.builder import MICROSOFT, Builder, Built, integer_port
from accel.convert.feed_forward import mixture, mlp
from accel.convert.mixers import MIXERS, CachePort, cache_ports, table_names
from accel.convert.weights import FLOAT32, LazyTensor, Tensors

EMBEDDINGS = "inputs_embeds"


def build_decoder(
    architecture: Architecture, tensors: Tensors, dtype: np.dtype | None, tokens: str = "input_ids"
) -> Built:
    """The decoder's graph. If `tokens` is `EMBEDDINGS`, another graph has looked the tokens up."""
    b = Builder(architecture, tensors, dtype, tokens)
    _decoder(b)

    def cache(name: str, port: CachePort, length: str) -> onnx.ValueInfoProto:
        return b.float_port(name, "batch", *(size or length for size in port.shape))

    embeddings = b.float_port(EMBEDDINGS, "batch", "sequence", architecture.hidden)
    inputs = [
        embeddings if tokens == EMBEDDINGS else integer_port(tokens),
        integer_port("attention_mask", "total_sequence"),
        *(cache(port.past, port, "past_sequence") for port in cache_ports(architecture)),
    ]
    outputs = [
        b.float_port("logits", "batch", "sequence", architecture.vocabulary),
        *(cache(port.present, port, "total_sequence") for port in cache_ports(architecture)),
    ]
    return b.finish("decoder", inputs, outputs, {"": 21, MICROSOFT: 1})


def _decoder(b: Builder) -> None:
    shape, names = b.architecture, b.architecture.names
    _lengths_and_tables(b)
    size = shape.vocabulary, shape.hidden
    if b.tokens == EMBEDDINGS:
        source = f"{names.embedding}.weight" if shape.tied and HEAD not in b.tensors else HEAD
        embedded, head = EMBEDDINGS, b.matrix(HEAD, {source: size})
    else:
        table, head = b.table_and_head(names.embedding, HEAD, size, shape.tied)
        embedded = b.node("Gather", [table, b.tokens], names.embedding)
    residual = b.scaled(embedded, shape.embedding_scale)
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
