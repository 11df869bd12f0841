"""Idefics3 and SmolVLM: a vision transformer over square tiles, whose features a decoder takes among its tokens."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from accel.convert.architecture import Architecture
from accel.convert.builder import Built, GraphBuilder, integer_port
from accel.convert.config import Config, Size
from accel.convert.encoders.ports import EMBEDDING, VISION_ENCODER
from accel.convert.encoders.stack import Block, Stack, head_size, layers, norm
from accel.convert.families import read_architecture
from accel.convert.graph import EMBEDDINGS, build_decoder
from accel.convert.recipe import GRAPH, Recipe, decoder_recipe
from accel.convert.weights import Tensors
from accel.errors import PackageError

_VISION = "model.vision_model"
_VISION_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
_VISION_DEFAULTS |= {"num_channels": 3, "image_size": 224, "patch_size": 32}


def idefics3(config: Config) -> Recipe:
    config.model_class("ForConditionalGeneration")
    text = {"model_type": "llama", "num_attention_heads": 32, **config.get("text_config", dict)}
    text |= {"architectures": None, "tie_word_embeddings": config.flag("tie_word_embeddings")}
    decoder = read_architecture(text, config.path)
    vision = replace(config, fields=config.get("vision_config", dict))
    vision = vision.with_defaults(**_VISION_DEFAULTS, hidden_act="gelu_pytorch_tanh")
    graphs = {
        VISION_ENCODER: partial(_vision_encoder, vision, config.get("scale_factor", Size, 2), decoder.hidden),
        EMBEDDING: partial(_embedding, decoder),
        GRAPH: partial(build_decoder, decoder, tokens=EMBEDDINGS),
    }
    return Recipe(
        graphs,
        decoder.vocabulary,
        decoder.context,
        rename=lambda name: name.replace("model.text_model.", "model."),
        tied=decoder_recipe(decoder).tied,
    )


def _embedding(decoder: Architecture, tensors: Tensors, dtype: np.dtype | None) -> Built:
    b = GraphBuilder(tensors, dtype)
    rows = b.lookup(decoder.names.embedding, "input_ids", decoder.vocabulary, decoder.hidden)
    output = b.float_port(b.node("Identity", [rows], EMBEDDINGS), "batch", "sequence", decoder.hidden)
    return b.finish("embedding", [integer_port("input_ids")], [output])


def _vision_encoder(config: Config, factor: int, width: int, tensors: Tensors, dtype: np.dtype | None) -> Built:
    """Tiles are whole, so there is no mask. Each square of `factor` patches a side becomes a feature of `width`."""
    b, stack = GraphBuilder(tensors, dtype), _stack(config)
    tile = config.get("num_channels"), config.get("image_size"), config.get("image_size")
    patch = config.get("patch_size")
    side = tile[1] // patch
    if not side or side % factor:
        raise PackageError(f"{config.path}: a tile's side of {side} patches is no multiple of scale_factor ({factor})")

    name = f"{_VISION}.embeddings.patch_embedding"
    kernel = b.parameter(f"{name}.weight", stack.hidden, tile[0], patch, patch)
    x = b.node("Reshape", ["pixel_values", b.constant([-1, *tile])], "tiles")
    x = b.node("Conv", [x, kernel, b.parameter(f"{name}.bias", stack.hidden)], name, strides=[patch, patch])
    x = b.node("Transpose", [b.reshape(x, f"{name}.flat", side * side)], "patches", perm=[0, 2, 1])
    places = b.parameter(f"{_VISION}.embeddings.position_embedding.weight", side * side, stack.hidden)
    x = layers(b, stack, b.node("Add", [x, places], f"{_VISION}.embeddings"))
    x = norm(b, stack, f"{_VISION}.post_layernorm", x)

    squares, depth = side // factor, factor * factor * stack.hidden
    x = b.node("Reshape", [x, b.constant([0, squares, factor, squares, factor * stack.hidden])], "rows_of_squares")
    x = b.node("Transpose", [x], "squares", perm=[0, 1, 3, 2, 4])
    x = b.node("Reshape", [x, b.constant([0, squares * squares, depth])], "merged_patches")
    b.node("Identity", [b.linear("model.connector.modality_projection", "proj", x, depth, width)], "image_features")
    inputs = [b.float_port("pixel_values", "batch", "tiles", *tile)]
    return b.finish("vision_encoder", inputs, [b.float_port("image_features", "all_tiles", squares * squares, width)])


def _stack(config: Config) -> Stack:
    return Stack(
        f"{_VISION}.encoder.layers",
        attention=Block("self_attn", ("q_proj", "k_proj", "v_proj"), "out_proj", "layer_norm1"),
        mlp=Block("mlp", ("fc1",), "fc2", "layer_norm2"),
        depth=config.depth,
        hidden=config.get("hidden_size"),
        heads=config.get("num_attention_heads"),
        head_size=head_size(config, "hidden_size", "num_attention_heads"),
        intermediate=config.get("intermediate_size"),
        activation=config.activation(),
        epsilon=config.get("layer_norm_eps", float, 1e-6),
        norm_first=True,
    )
