"""Rolling layers into a loop changes nothing, and spares those that are not wired alike."""

import pytest

from accel.model.nodes import is_repeat
from tests.model.graphs import HIDDEN, assert_matches, decoder, grouped, plan

LAYERS = 6


def normed(g, layer, x):
    return g.RMSNormalization(x, g.weight(f"{layer}.norm", HIDDEN, scale=0.1, mean=1))


def with_large_weights(g, layer, history):
    up, down = g.weight(f"{layer}.up", HIDDEN, 640), g.weight(f"{layer}.down", 640, HIDDEN)
    return normed(g, layer, g.Add(history[-1], g.MatMul(g.Relu(g.MatMul(history[-1], up)), down)))


WIRINGS = {
    "alike, with weights too large to stack": (with_large_weights, [LAYERS]),
    "each reads the embedding": (lambda g, i, xs: normed(g, i, g.Add(xs[-1], xs[0])), [LAYERS - 1]),
    "one is unlike the rest": (lambda g, i, xs: normed(g, i, g.Tanh(xs[-1]) if i == 2 else xs[-1]), [3, 3]),
    "a constant differs": (lambda g, i, xs: normed(g, i, g.Add(xs[-1], 0.5 if i == 2 else 0.25)), [3, 3]),
    "a value skips a layer": (lambda g, i, xs: normed(g, i, g.Add(xs[-1], xs[max(i - 1, 0)])), []),
    "the head reads an early layer": (
        lambda g, i, xs: normed(g, i, g.Add(xs[-1], xs[2]) if i == 5 else xs[-1]),
        [3, 3],
    ),
}


@pytest.mark.parametrize("case", WIRINGS)
def test_rolled_layers(tmp_path, case):
    after, turns = WIRINGS[case]
    graph = decoder(grouped, after=after, layers=LAYERS)
    model = plan(tmp_path, graph)
    assert_matches(model, graph)
    assert [node.attributes["loop"].count for node in model.program.nodes if is_repeat(node)] == turns
