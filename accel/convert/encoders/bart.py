"""BART and Whisper: encoder-decoders with tables of positions, whose layers differ only in where the norms are."""

from __future__ import annotations

import math
import re
from functools import partial

import numpy as np

from accel.convert.architecture import HEAD
from accel.convert.builder import Built, GraphBuilder
from accel.convert.config import Config, Depth
from accel.convert.encoders.ports import ENCODER, MEMORY_MASK, finish_decoder, finish_encoder, text_ports
from accel.convert.encoders.positions import padding_mask, shifted, token_positions
from accel.convert.encoders.stack import Block, Stack, head_size, layers, norm
from accel.convert.recipe import GRAPH, Recipe
from accel.convert.weights import Tensors

_SHARED, _LOGIT_BIAS = "shared", "final_logits_bias"
_FIRST_POSITION = 2  # in BART's tables
_PROJECTIONS = "q_proj", "k_proj", "v_proj"


def bart(config: Config) -> Recipe:
    config.model_class("ForConditionalGeneration", "BartModel")
    config.refuse("normalize_before", "add_final_layer_norm", "static_position_embeddings")
    config = config.with_defaults(max_position_embeddings=1024)
    copies = [f"{side}.embed_tokens.weight" for side in ("encoder", "decoder")]
    if config.flag("tie_word_embeddings", True):
        copies.append(HEAD)
    return Recipe(
        {ENCODER: partial(_bart_encoder, config), GRAPH: partial(_bart_decoder, config)},
        config.get("vocab_size"),
        config.get("max_position_embeddings"),
        rename=lambda name: name.removeprefix("model."),
        tied=dict.fromkeys(copies, f"{_SHARED}.weight"),
        left_out={rf"{_SHARED}\.": "the shared embedding, since each stack has its own"},
    )


def whisper(config: Config) -> Recipe:
    config.model_class("ForConditionalGeneration", "WhisperModel")
    config = config.with_defaults(num_mel_bins=80, max_source_positions=1500, max_target_positions=448)
    return Recipe(
        {ENCODER: partial(_whisper_encoder, config), GRAPH: partial(_whisper_decoder, config)},
        config.get("vocab_size"),
        config.get("max_target_positions"),
        rename=lambda name: re.sub(r"^proj_out\.weight", HEAD, name.removeprefix("model.")),
        tied={HEAD: "decoder.embed_tokens.weight"} if config.flag("tie_word_embeddings", True) else {},
    )


def _stack(config: Config, side: str, is_whisper: bool = False) -> Stack:
    cross = Block("encoder_attn", _PROJECTIONS, "out_proj", "encoder_attn_layer_norm")
    return Stack(
        f"{side}.layers",
        attention=Block("self_attn", _PROJECTIONS, "out_proj", "self_attn_layer_norm"),
        cross=cross if side == "decoder" else None,
        mlp=Block("", ("fc1",), "fc2", "final_layer_norm"),
        depth=config.get(f"{side}_layers", Depth),
        hidden=config.get("d_model"),
        heads=config.get(f"{side}_attention_heads"),
        head_size=head_size(config, "d_model", f"{side}_attention_heads"),
        intermediate=config.get(f"{side}_ffn_dim"),
        activation=config.with_defaults(activation_function="gelu").activation("activation_function"),
        epsilon=1e-5,
        norm_first=is_whisper,
        has_key_bias=not is_whisper,
    )


def _bart_encoder(config: Config, tensors: Tensors, dtype: np.dtype | None) -> Built:
    b, stack = GraphBuilder(tensors, dtype), _stack(config, "encoder")
    table = tensors.own_or_shared("encoder.embed_tokens", _SHARED)
    tokens = b.lookup(table, "input_ids", config.get("vocab_size"), stack.hidden)
    x = _bart_embedding(b, config, stack, "encoder", tokens, token_positions(b))
    return finish_encoder(b, stack, layers(b, stack, x, padding_mask(b, "attention_mask")), text_ports())


def _bart_decoder(config: Config, tensors: Tensors, dtype: np.dtype | None) -> Built:
    b, stack, vocabulary = GraphBuilder(tensors, dtype), _stack(config, "decoder"), config.get("vocab_size")
    embedding, size = tensors.own_or_shared("decoder.embed_tokens", _SHARED), (vocabulary, stack.hidden)
    table, head = b.table_and_head(embedding, HEAD, size, config.flag("tie_word_embeddings", True))
    x = _bart_embedding(b, config, stack, "decoder", b.node("Gather", [table, "input_ids"], embedding), "position_ids")
    x = layers(b, stack, x, memory_mask=padding_mask(b, MEMORY_MASK))
    if _LOGIT_BIAS in tensors:
        bias = b.store(_LOGIT_BIAS, tensors.take(_LOGIT_BIAS, 1, vocabulary).reshaped(vocabulary))
        b.node("Add", [b.node("MatMul", [x, head], "lm_head"), bias], "logits")
    else:
        b.node("MatMul", [x, head], "logits")
    return finish_decoder(b, stack, vocabulary, has_positions=True)


def _bart_embedding(b: GraphBuilder, config: Config, stack: Stack, side: str, tokens: str, positions: str) -> str:
    tokens = b.scaled(tokens, math.sqrt(stack.hidden) if config.flag("scale_embedding") else 1)
    rows = config.get("max_position_embeddings") + _FIRST_POSITION
    places = b.lookup(f"{side}.embed_positions", shifted(b, positions, _FIRST_POSITION), rows, stack.hidden)
    return norm(b, stack, f"{side}.layernorm_embedding", b.node("Add", [tokens, places], f"{side}.embedded"))


def _whisper_encoder(config: Config, tensors: Tensors, dtype: np.dtype | None) -> Built:
    b, stack = GraphBuilder(tensors, dtype), _stack(config, "encoder", is_whisper=True)
    mels, rows = config.get("num_mel_bins"), config.get("max_source_positions")
    x = "input_features"
    for name, channels, stride in (("encoder.conv1", mels, 1), ("encoder.conv2", stack.hidden, 2)):
        weights = b.parameter(f"{name}.weight", stack.hidden, channels, 3), b.parameter(f"{name}.bias", stack.hidden)
        x = b.node("Conv", [x, *weights], name, kernel_shape=[3], pads=[1, 1], strides=[stride])
        x = b.activated(name, x, "gelu")
    x = b.node("Transpose", [x], "encoder.frames", perm=[0, 2, 1])
    x = b.node("Add", [x, b.parameter("encoder.embed_positions.weight", rows, stack.hidden)], "encoder.embedded")
    x = norm(b, stack, "encoder.layer_norm", layers(b, stack, x))
    return finish_encoder(b, stack, x, [b.float_port("input_features", "batch", mels, 2 * rows)], rows)


def _whisper_decoder(config: Config, tensors: Tensors, dtype: np.dtype | None) -> Built:
    """transformers reads `scale_embedding` but does not apply it, so neither does this."""
    b, stack = GraphBuilder(tensors, dtype), _stack(config, "decoder", is_whisper=True)
    vocabulary, embedding = config.get("vocab_size"), "decoder.embed_tokens"
    table, head = b.table_and_head(
        embedding, HEAD, (vocabulary, stack.hidden), config.flag("tie_word_embeddings", True)
    )
    tokens = b.node("Gather", [table, "input_ids"], embedding)
    places = b.lookup("decoder.embed_positions", "position_ids", config.get("max_target_positions"), stack.hidden)
    x = layers(b, stack, b.node("Add", [tokens, places], "decoder.embedded"))
    b.node("MatMul", [norm(b, stack, "decoder.layer_norm", x), head], "logits")
    return finish_decoder(b, stack, vocabulary, has_positions=True, memory_rows=config.get("max_source_positions"))
