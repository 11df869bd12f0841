"""BERT and its kin: an encoder alone, which gives each token's state or a text's logits."""

from __future__ import annotations

import re
from functools import partial
from typing import NamedTuple

import numpy as np

from accel.convert.builder import Built, GraphBuilder
from accel.convert.config import Config, Size
from accel.convert.encoders.ports import finish_encoder, text_ports
from accel.convert.encoders.positions import Buckets, padding_mask, relative_bias, token_positions
from accel.convert.encoders.stack import Block, Stack, head_size, layers, norm
from accel.convert.recipe import GRAPH, Recipe
from accel.convert.weights import Tensors
from accel.errors import PackageError, UnsupportedError
from accel.package.facts import TokenId

_CLASSIFIER = "ForSequenceClassification"
_LEFT_OUT = {
    r"pooler\.": "the pooler, which only a BERT classifier reads",
    r"cls\.|lm_head\.|vocab_(transform|layer_norm|projector)\.": "the heads of its pretraining",
}


class _Form(NamedTuple):
    """How a family differs from BERT."""

    attention: Block = Block(
        "attention", ("self.query", "self.key", "self.value"), "output.dense", "attention.output.LayerNorm"
    )
    mlp: Block = Block("", ("intermediate.dense",), "output.dense", "output.LayerNorm")
    layers: str = "encoder.layer"
    classifier: tuple[str, str, str] = ("pooler.dense", "Tanh", "classifier")  # on the first token
    first_position: int = 0
    has_token_types: bool = True
    buckets: Buckets | None = None


_ROBERTA = _Form(classifier=("classifier.dense", "Tanh", "classifier.out_proj"))


def bert(config: Config) -> Recipe:
    return _recipe(config, _Form())


def roberta(config: Config) -> Recipe:
    return _recipe(config, _ROBERTA._replace(first_position=config.get("pad_token_id", TokenId, 1) + 1))


def mpnet(config: Config) -> Recipe:
    attention = Block("attention.attn", ("q", "k", "v"), "o", "attention.LayerNorm")
    form = _ROBERTA._replace(attention=attention, first_position=2, has_token_types=False, buckets=Buckets(32, 128))
    return _recipe(config, form)


def distilbert(config: Config) -> Recipe:
    sizes = {"hidden_size": "dim", "num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"}
    form = _Form(
        attention=Block("attention", ("q_lin", "k_lin", "v_lin"), "out_lin", "sa_layer_norm"),
        mlp=Block("ffn", ("lin1",), "lin2", "output_layer_norm"),
        layers="transformer.layer",
        classifier=("pre_classifier", "Relu", "classifier"),
        has_token_types=False,
    )
    return _recipe(config.with_aliases(**sizes, intermediate_size="hidden_dim", hidden_act="activation"), form)


def _recipe(config: Config, form: _Form) -> Recipe:
    config = config.with_defaults(hidden_act="gelu", max_position_embeddings=512)
    config.refuse("is_decoder", "add_cross_attention")
    if (kind := config.get("position_embedding_type", str | None)) not in (None, "absolute"):
        raise UnsupportedError(f"{config.path}: position_embedding_type is '{kind}'; accel converts absolute")
    classes = _CLASSIFIER, "ForMaskedLM", "ForPreTraining", "BertModel", "RobertaModel", "MPNetModel"
    labels = _label_count(config) if config.model_class(*classes) == _CLASSIFIER else None
    context = config.get("max_position_embeddings") - form.first_position
    if context < 1:
        raise PackageError(f"{config.path}: max_position_embeddings leaves no position after pad_token_id")
    graphs = {GRAPH: partial(_graph, config, form, labels)}
    return Recipe(graphs, config.get("vocab_size"), context, rename=_plain_name, left_out=_LEFT_OUT)


def _label_count(config: Config) -> int:
    names = config.get("id2label", dict | None)
    return len(names) if names else config.get("num_labels", Size, 2)


def _plain_name(name: str) -> str:
    """The name without the model around the encoder, and without TensorFlow's words for a norm's weights."""
    name = re.sub(r"^(bert|roberta|distilbert|mpnet)\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _graph(config: Config, form: _Form, labels: int | None, tensors: Tensors, dtype: np.dtype | None) -> Built:
    b = GraphBuilder(tensors, dtype)
    stack = Stack(
        form.layers,
        form.attention,
        form.mlp,
        depth=config.depth,
        hidden=config.get("hidden_size"),
        heads=config.get("num_attention_heads"),
        head_size=head_size(config, "hidden_size", "num_attention_heads"),
        intermediate=config.get("intermediate_size"),
        activation=config.activation(),
        epsilon=config.get("layer_norm_eps", float, 1e-12),
        norm_first=False,
    )
    x = _embedding(b, config, form, stack)
    bias = relative_bias(b, "encoder.relative_attention_bias", form.buckets, stack.heads) if form.buckets else None
    x = layers(b, stack, x, padding_mask(b, "attention_mask", bias))
    inputs = text_ports("token_type_ids") if form.has_token_types else text_ports()
    if labels is None:
        return finish_encoder(b, stack, x, inputs)
    dense, activation, output = form.classifier
    x = b.node("Gather", [x, b.constant(0)], "first_token", axis=1)
    x = b.node(activation, [b.linear("", dense, x, stack.hidden, stack.hidden, bias=True)], "pooled")
    b.node("Identity", [b.linear("", output, x, stack.hidden, labels, bias=True)], "logits")
    return b.finish("classifier", inputs, [b.float_port("logits", "batch", labels)])


def _embedding(b: GraphBuilder, config: Config, form: _Form, stack: Stack) -> str:
    x = b.lookup("embeddings.word_embeddings", "input_ids", config.get("vocab_size"), stack.hidden)
    if form.has_token_types:
        count = config.get("type_vocab_size", Size, 2)
        types = b.lookup("embeddings.token_type_embeddings", "token_type_ids", count, stack.hidden)
        x = b.node("Add", [x, types], "embeddings.typed")
    positions, rows = token_positions(b, form.first_position), config.get("max_position_embeddings")
    x = b.node("Add", [x, b.lookup("embeddings.position_embeddings", positions, rows, stack.hidden)], "embeddings")
    return norm(b, stack, "embeddings.LayerNorm", x)
