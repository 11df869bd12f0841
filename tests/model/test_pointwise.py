"""Norms and gates go to their kernels only where that is the same computation."""

import jax
import numpy as np
import pytest

from accel.api.loading import open_model
from accel.model import verify
from accel.package import find_decoder
from tests.model.graphs import HEADS, HIDDEN, SIZE, assert_matches, decoder, grouped, plan

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the native backend is a CPU's")
MICROSOFT = {"domain": "com.microsoft"}


def gamma(g, *shape):
    return g.weight("gamma", *shape or [HIDDEN], scale=0.1, mean=1)


def skip_norm(g, x, y, *bias):
    normed = g.SkipSimplifiedLayerNormalization(
        x, y, gamma(g), *bias, out=["n", "", "", "sum"], epsilon=0.3, **MICROSOFT
    )
    return g.Add(normed, "sum")


def sum_read_first(g, x, y):
    total = g.Add(x, y)
    return g.Add(g.Tanh(total), g.RMSNormalization(total, gamma(g), epsilon=0.3))


def two_norms(g, x, y):
    total = g.Add(x, y)
    return g.Add(*(g.RMSNormalization(total, gamma(g), epsilon=epsilon) for epsilon in (0.1, 0.5)))


def over_two_axes(g, x, y):
    total = g.Add(*(g.Reshape(part, [0, 0, HEADS, SIZE]) for part in (x, y)))
    return g.Reshape(g.RMSNormalization(total, gamma(g, HEADS, SIZE), axis=-2), [0, 0, HIDDEN])


def gated(activate, order=1, reuse=lambda g, result, gate, activated: result):
    def build(g, x, y):
        gate, up = [g.MatMul(x, g.weight(name, HIDDEN, HIDDEN)) for name in "ab"][::order]
        activated = activate(g, gate)
        return reuse(g, g.Mul(*(activated, up)[::order]), gate, activated)

    return build


def silu(g, x):
    return g.Mul(g.Sigmoid(x), x)


CASES = {
    "a skip norm": (skip_norm, ["AddNorm"]),
    "a skip norm with a bias": (lambda g, x, y: skip_norm(g, x, y, g.weight("bias", HIDDEN)), []),
    "a sum that is read before its norm": (sum_read_first, ["AddNorm"]),
    "two norms of one sum": (two_norms, ["AddNorm"]),
    "a sum with a weight": (lambda g, x, y: g.RMSNormalization(g.Add(x, g.weight("bias", HIDDEN)), gamma(g)), []),
    "a sum that broadcasts": (lambda g, x, y: g.RMSNormalization(g.Add(x, g.ReduceMax(y, [-1])), gamma(g)), []),
    "a norm over two axes": (over_two_axes, []),
    "silu": (gated(silu), ["Gate"]),
    "up before gate": (gated(silu, order=-1), ["Gate"]),
    "gelu": (gated(lambda g, x: g.Gelu(x, approximate="tanh")), ["Gate"]),
    "exact gelu": (gated(lambda g, x: g.Gelu(x)), []),
    "quick gelu": (gated(lambda g, x: g.QuickGelu(x, **MICROSOFT)), []),
    "quick gelu that is silu": (gated(lambda g, x: g.QuickGelu(x, alpha=1.0, **MICROSOFT)), ["Gate"]),
    "a gate that is read again": (gated(silu, reuse=lambda g, y, gate, _: g.Add(y, gate)), ["Gate"]),
    "an activation that is read again": (gated(silu, reuse=lambda g, y, _, activated: g.Add(y, activated)), []),
    "the sigmoid of something else": (lambda g, x, y: g.Mul(g.Mul(x, g.Sigmoid(y)), x), []),
    "two activations": (lambda g, x, y: g.Mul(silu(g, x), silu(g, y)), ["Gate"]),
}


@pytest.mark.parametrize("case", CASES)
def test_fusing(tmp_path, case):
    build, fused = CASES[case]
    graph = decoder(grouped, after=lambda g, layer, history: build(g, history[-1], history[0]))
    model = plan(tmp_path, graph)
    assert [node.op for node in model.program.nodes if node.op in ("AddNorm", "Gate")] == fused
    assert_matches(model, graph)


def test_the_gpus_norm_takes_and_gives_the_type_of_16_bit_products(tmp_path):
    graph = decoder(grouped, after=lambda g, layer, history: g.RMSNormalization(history[-1], gamma(g)))
    model = plan(tmp_path, graph, backend="interpret", dtype="float16")
    (norm,) = (node for node in model.program.nodes if node.op == "AddNorm")
    assert norm.attributes["products"] == (np.float16, np.float16)
    assert verify(find_decoder(open_model(tmp_path / "model.onnx")), model, 6).passed
