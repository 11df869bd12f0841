"""T5, FLAN-T5 and mT5: no biases, no scaling of scores, and for positions one bias by distance in each stack."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from accel.convert.architecture import HEAD
from accel.convert.builder import Built, GraphBuilder
from accel.convert.config import Config, Depth, Size
from accel.convert.encoders.ports import ENCODER, MEMORY_MASK, finish_decoder, finish_encoder, text_ports
from accel.convert.encoders.positions import Buckets, padding_mask, relative_bias
from accel.convert.encoders.stack import Block, Stack, layers, norm
from accel.convert.recipe import GRAPH, Recipe
from accel.convert.weights import Tensors

_SHARED = "shared"
_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias"
_UNREAD = {
    r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_": "a bias for cross attention, which T5 never reads",
    rf"{_SHARED}\.": "the shared embedding, since each stack has its own",
}


def t5(config: Config) -> Recipe:
    """Until transformers 5, the flag that ties the head also said that its input is scaled."""
    config = config.with_defaults(scale_decoder_outputs=config.flag("tie_word_embeddings", True))
    config = config.with_defaults(feed_forward_proj="relu", d_kv=64)
    is_encoder = config.model_class("ForConditionalGeneration", "WithLMHeadModel", "EncoderModel") == "EncoderModel"
    copies = [f"{side}.embed_tokens.weight" for side in ("encoder", "decoder")]
    if config.flag("tie_word_embeddings", True):
        copies.append(HEAD)
    encoder = partial(_encoder, config)
    return Recipe(
        {GRAPH: encoder} if is_encoder else {ENCODER: encoder, GRAPH: partial(_decoder, config)},
        config.get("vocab_size"),
        config.get("n_positions", Size | None) or 512,
        tied=dict.fromkeys(copies, f"{_SHARED}.weight"),
        left_out=_UNREAD,
    )


def mt5(config: Config) -> Recipe:
    return t5(config.with_defaults(feed_forward_proj="gated-gelu", scale_decoder_outputs=False))


def _stack(config: Config, side: str) -> Stack:
    form = config.get("feed_forward_proj", str)
    activation = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    config = config.with_defaults(dense_act_fn=activation, is_gated_act=form.startswith("gated-"))
    depth = config.get("num_layers", Depth)

    def block(index: int, name: str, inputs: tuple[str, ...], output: str) -> Block:
        return Block(f"layer.{index}.{name}", inputs, output, f"layer.{index}.layer_norm")

    first = ("wi_0", "wi_1") if config.flag("is_gated_act") else ("wi",)
    encoder = Stack(
        f"{side}.block",
        attention=block(0, "SelfAttention", ("q", "k", "v"), "o"),
        mlp=block(1, "DenseReluDense", first, "wo"),
        depth=depth,
        hidden=config.get("d_model"),
        heads=config.get("num_heads"),
        head_size=config.get("d_kv"),
        intermediate=config.get("d_ff"),
        activation=config.activation("dense_act_fn"),
        epsilon=config.get("layer_norm_epsilon", float, 1e-6),
        norm_first=True,
        norm="rms",
        has_bias=False,
        scale=1.0,
    )
    if side == "encoder":
        return encoder
    cross, mlp = block(1, "EncDecAttention", ("q", "k", "v"), "o"), block(2, "DenseReluDense", first, "wo")
    return replace(encoder, cross=cross, mlp=mlp, depth=config.get("num_decoder_layers", Depth | None) or depth)


def _encoder(config: Config, tensors: Tensors, dtype: np.dtype | None) -> Built:
    b, stack = GraphBuilder(tensors, dtype), _stack(config, "encoder")
    table = tensors.own_or_shared("encoder.embed_tokens", _SHARED)
    x = b.lookup(table, "input_ids", config.get("vocab_size"), stack.hidden)
    bias = relative_bias(b, f"encoder.{_BIAS}", Buckets.read(config), stack.heads)
    x = layers(b, stack, x, padding_mask(b, "attention_mask", bias))
    return finish_encoder(b, stack, norm(b, stack, "encoder.final_layer_norm", x), text_ports())


def _decoder(config: Config, tensors: Tensors, dtype: np.dtype | None) -> Built:
    b, stack, vocabulary = GraphBuilder(tensors, dtype), _stack(config, "decoder"), config.get("vocab_size")
    embedding, size = tensors.own_or_shared("decoder.embed_tokens", _SHARED), (vocabulary, stack.hidden)
    table, head = b.table_and_head(embedding, HEAD, size, config.flag("tie_word_embeddings", True))
    x = b.node("Gather", [table, "input_ids"], embedding)
    bias = relative_bias(b, f"decoder.{_BIAS}", Buckets.read(config), stack.heads, stack.cache_ports(0)[0].past)
    x = norm(b, stack, "decoder.final_layer_norm", layers(b, stack, x, bias, padding_mask(b, MEMORY_MASK)))
    x = b.scaled(x, stack.hidden**-0.5 if config.flag("scale_decoder_outputs") else 1)
    b.node("MatMul", [x, head], "logits")
    return finish_decoder(b, stack, vocabulary, has_positions=False)
