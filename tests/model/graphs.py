"""Decoders whose every part a test can replace, and their logits on our side and on onnxruntime's."""

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

from accel.api import loading
from accel.model import Batch
from accel.options import EngineOptions
from accel.package import find_decoder
from tests.package.builder import Builder
from tests.tiny_models import Reference, save

VOCAB, HEADS, SIZE, POSITIONS = 40, 2, 16, 96
HIDDEN = HEADS * SIZE
PAST, PRESENT = ([f"{side}.{{}}.{part}" for part in ("key", "value")] for side in ("past_key_values", "present"))


def caches(layer):
    return ([name.format(layer) for name in names] for names in (PAST, PRESENT))


def past(g):
    return g.size("past_key_values.0.key", 2)


def total(g):
    return g.Add(past(g), g.size("input_ids", 1))


def indices(g):
    """The cache indices of the queries, as a column, and of the keys."""
    return g.Unsqueeze(g.Range(past(g), total(g), 1), [1]), g.Range(0, total(g), 1)


def causal(g):
    queries, keys = indices(g)
    return g.And(g.LessOrEqual(keys, queries), g.Unsqueeze(g.Cast("attention_mask", to=TensorProto.BOOL), [1, 2]))


def masked(g, scores, allowed=None):
    return g.Add(scores, g.Where(allowed or causal(g), 0.0, -1e9))


def usual_scores(g, scores):
    return masked(g, g.Mul(scores, SIZE**-0.5))


def alibi(g):
    queries, keys = indices(g)
    return g.Mul(
        g.Cast(g.Sub(keys, queries), to=TensorProto.FLOAT), 0.02 * np.arange(1.0, HEADS + 1).reshape(1, -1, 1, 1)
    )


def split(g, x):
    return g.Transpose(g.Reshape(x, [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3])


def spelled(g, layer, q, k, v, scores=usual_scores, softmax=lambda g, x: g.Softmax(x, axis=-1)):
    pasts, presents = caches(layer)
    k, v = (g.Concat(old, split(g, x), axis=2, out=out) for old, x, out in zip(pasts, (k, v), presents, strict=True))
    weights = softmax(g, scores(g, g.MatMul(split(g, q), g.Transpose(k, perm=[0, 1, 3, 2]))))
    return g.Reshape(g.Transpose(g.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, HIDDEN])


def grouped(g, layer, q, k, v, more=lambda g: (), **attributes):
    """GroupQueryAttention. `more` gives its inputs from `cos_cache` on."""
    pasts, presents = caches(layer)
    last = g.Cast(g.Sub(g.ReduceSum("attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
    length = g.Cast(g.size("attention_mask", 1), to=TensorProto.INT32)
    attributes |= {"num_heads": HEADS, "kv_num_heads": HEADS, "domain": "com.microsoft"}
    return g.GroupQueryAttention(q, k, v, *pasts, last, length, *more(g), out=[g.fresh(), *presents], **attributes)


def rotary_tables(width=SIZE):
    angles = np.outer(np.arange(POSITIONS), 100.0 ** (-np.arange(0, width, 2) / width))
    return np.cos(angles), np.sin(angles)


def decoder(attend=spelled, *, before=None, after=None, layers=1, opset=23):
    """`before(g, x)` follows the embedding. `after(g, layer, history)` makes a layer's result from all so far."""
    g = Builder()
    x = g.Gather(g.weight("embedding", VOCAB, HIDDEN, scale=1), "input_ids")
    history = [before(g, x) if before else x]
    for layer in range(layers):
        qkv = [g.MatMul(history[-1], g.weight(f"{layer}.{name}", HIDDEN, HIDDEN)) for name in "qkv"]
        history.append(g.Add(history[-1], g.MatMul(attend(g, layer, *qkv), g.weight(f"{layer}.o", HIDDEN, HIDDEN))))
        history[-1] = after(g, layer, history) if after else history[-1]
    g.MatMul(history[-1], g.weight("head", HIDDEN, VOCAB), out="logits")

    rows, read = ["batch", "sequence"], {name for node in g.nodes for name in node.input}
    ports = {"input_ids": rows, "attention_mask": ["batch", "total"], "position_ids": rows}
    inputs = [g.port(name, shape, np.int64) for name, shape in ports.items() if name in read]
    outputs = [g.port("logits", [*rows, VOCAB])]
    for layer in range(layers):
        for old, new in zip(*caches(layer), strict=True):
            if old in read:
                inputs.append(g.port(old, ["batch", HEADS, "past", SIZE]))
                outputs.append(g.port(new, ["batch", HEADS, "total", SIZE]))
    return g.model(inputs, outputs, opset)


def plan(folder, graph, *, dense=False, **options):
    """Without `dense`, a graph that cannot be paged raises with the reason, and nothing is compiled."""
    package = loading.open_model(save(graph, folder / "model.onnx"))
    return loading.plan(package, find_decoder(package), EngineOptions(**options), dense)


def assert_matches(model, graph, length=21):
    """Runs a sequence through `model` in chunks of several sizes, and through onnxruntime one token at a time."""
    tokens = np.random.default_rng(0).integers(VOCAB, size=length, dtype=np.int32)
    reference, kept, expected = Reference(graph), None, []
    for token in tokens.tolist():
        logits, kept = reference([token], kept)
        expected.append(logits[0])

    @jax.jit
    def step(weights, cache, packed):
        hidden, cache = model.trunk(weights, cache, packed)
        return model.head(weights, hidden), cache

    pages, rows, found = -(-length // 8), model.max_chunk or 5, []
    tables = tuple(jnp.arange(pages, dtype=jnp.int32)[None, ::-1] for _ in model.groups)
    weights, cache = model.load_weights(), model.make_cache([pages] * len(model.groups), 8, 1)
    while (start := len(found)) < length:
        count = min(1 + start % rows if start else rows, length - start)
        positions = np.minimum(start + np.arange(rows, dtype=np.int32), length - 1)
        lengths = np.array([count], np.int32), np.array([start], np.int32)
        logits, cache = step(weights, cache, Batch(tokens[positions], positions, *lengths, tables))
        found.extend(np.asarray(logits)[:count])
    np.testing.assert_allclose(found, expected, atol=2e-4)
