"""Encoders whose every part a test can replace, and their outputs on our side and on onnxruntime's."""

import numpy as np
import onnxruntime
from onnx import TensorProto

from accel.engine.encoding import EncoderRunner
from accel.model.encoder import plan_encoder
from accel.package.onnx_file import graph_from_model
from tests.package.builder import Builder

VOCAB, HEADS, SIZE, POSITIONS = 40, 2, 16, 48
HIDDEN = HEADS * SIZE
MICROSOFT = "com.microsoft"


def linear(g, x, name, width=HIDDEN, depth=HIDDEN):
    return g.Add(g.MatMul(x, g.weight(name, depth, width)), g.weight(f"{name}.bias", width))


def projections(g, x):
    return linear(g, x, "q"), g.MatMul(x, g.weight("k", HIDDEN, HIDDEN)), linear(g, x, "v")


def split(g, x, perm=(0, 2, 1, 3)):
    return g.Transpose(g.Reshape(x, [0, 0, HEADS, SIZE]), perm=perm)


def merge(g, x):
    return g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, HIDDEN])


def positions(g):
    return g.Range(0, g.size("input_ids", 1), 1)


def distances(g):
    return g.Sub(g.Unsqueeze(positions(g), [1]), positions(g))


def padding(g):
    return g.Where(g.Unsqueeze(g.Cast("attention_mask", to=TensorProto.BOOL), [1, 2]), 0.0, -1e9)


def spelled(g, x, scores=lambda g, s: g.Add(s, padding(g))):
    q, k, v = projections(g, x)
    product = g.MatMul(g.Mul(split(g, q), 0.5), split(g, k, (0, 2, 3, 1)))
    return merge(g, g.MatMul(g.Softmax(scores(g, g.Div(product, 2.0)), axis=-1), split(g, v)))


def learned_positions(g, x):
    return g.Add(x, g.Gather(g.weight("positions", POSITIONS + 2, HIDDEN, scale=1), g.Add(positions(g), 2)))


def layer_norm(g, x, name):
    return g.LayerNormalization(x, g.weight(name, HIDDEN, mean=1), g.weight(f"{name}.bias", HIDDEN))


def spelled_gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


def layer(g, x, attention, norm, activation):
    x = norm(g, g.Add(x, linear(g, attention(g, x), "out")), "first")
    return norm(g, g.Add(x, linear(g, activation(g, linear(g, x, "up", 48)), "down", depth=48)), "second")


def text_model(
    attention=spelled,
    embed=learned_positions,
    norm=layer_norm,
    activation=spelled_gelu,
    head=lambda g, x: x,
    length="n",
):
    g = Builder()
    words = g.Gather(g.weight("words", VOCAB, HIDDEN, scale=1), "input_ids")
    x = embed(g, g.Add(words, g.Gather(g.weight("types", 2, HIDDEN), "token_type_ids")))
    g.Identity(head(g, layer(g, x, attention, norm, activation)), out="y")
    inputs = [g.port(name, ["b", length], np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")]
    return g.model(inputs, [g.port("y", None)])


def media_model(stem, inputs, attention=lambda g, x: spelled(g, x, lambda g, s: s), head=lambda g, x: x, output=None):
    """`inputs` maps each name to its shape and type."""
    g = Builder()
    g.Identity(head(g, layer(g, stem(g), attention, layer_norm, spelled_gelu)), out="y")
    return g.model([g.port(name, *kind) for name, kind in inputs.items()], [g.port("y", output)])


def texts(*lengths):
    random = np.random.default_rng(0)
    return [
        {"input_ids": random.integers(0, VOCAB, (1, n)), "token_type_ids": random.integers(0, 2, (1, n))}
        for n in lengths
    ]


def plan(model, axis=1, **options):
    return plan_encoder(
        graph_from_model(model, "tiny.onnx"), {"y": axis}, **{"max_len": 64, "backend": "auto"} | options
    )


def encode(runner, items):
    """For each item, its rows of each output."""
    results = [None] * len(items)
    for encoded in runner.run(items):
        for place, (index, start, length) in enumerate(zip(*encoded[:3], strict=True)):
            assert results[index] is None
            results[index] = {
                name: np.asarray(rows)[[place] if runner.model.outputs[name] is None else slice(start, start + length)]
                for name, rows in encoded.outputs.items()
            }
    return results


def assert_matches(source, planned, items, atol=2e-5, runner=None):
    """Against onnxruntime on each item alone. `source` is a model or its path."""
    session = onnxruntime.InferenceSession(source.SerializeToString() if hasattr(source, "graph") else source)
    names = [port.name for port in session.get_inputs()]
    for item, result in zip(items, encode(runner or EncoderRunner(planned), items), strict=True):
        ids = item.get("input_ids")
        given = item if ids is None else {"attention_mask": np.ones_like(ids)} | item
        outputs = session.run(list(planned.outputs), {name: given[name] for name in names})
        for (name, axis), expected in zip(planned.outputs.items(), outputs, strict=True):
            expected = (np.moveaxis(expected, axis, 1) if axis else expected).reshape(-1, planned.widths[name])
            assert result[name].shape == expected.shape
            np.testing.assert_allclose(result[name], expected, atol=atol)


def operators(planned):
    (program,) = planned.programs.values()
    return {node.op for node in program.nodes}
