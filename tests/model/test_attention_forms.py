"""Every option of every attention form, paged, against onnxruntime."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

from accel.errors import UnsupportedError
from tests.model import graphs
from tests.model.graphs import HEADS, POSITIONS, SIZE, assert_matches, caches, decoder, grouped, masked, plan, spelled

SINKS = np.array([1.5, -0.5])
NORMS = np.linspace(0.5, 1.5, SIZE), np.linspace(1.4, 0.7, SIZE)
GROUPED = {
    "sinks": {"more": lambda g: ("", "", "", "", SINKS)},
    "smooth softmax, softcap and scale": {"smooth_softmax": 1, "softcap": 2.0, "scale": 0.5},
    "interleaved rotary at given positions": {
        "more": lambda g: (*graphs.rotary_tables(), g.Add("position_ids", 0)),
        "do_rotary": 1,
        "rotary_interleaved": 1,
    },
    "norms before rotary": {"more": lambda g: (*graphs.rotary_tables(), *[""] * 5, *NORMS), "do_rotary": 1},
}


def written_out(g, layer, q, k, v):
    """`norms before rotary` with the norms as nodes of their own, which onnxruntime's CPU operator lacks."""

    def normed(x, weight):
        return g.Reshape(g.RMSNormalization(g.Reshape(x, [0, 0, HEADS, SIZE]), weight, epsilon=1e-6), [0, 0, -1])

    return grouped(g, layer, *map(normed, (q, k), NORMS), v, lambda g: graphs.rotary_tables(), do_rotary=1)


@pytest.mark.parametrize("case", GROUPED)
def test_group_query_attention(tmp_path, case):
    graph = decoder(partial(grouped, **GROUPED[case]))
    assert_matches(plan(tmp_path, graph), decoder(written_out) if "norms" in case else graph)


def test_partial_rotary(tmp_path):
    def apart(g, layer, q, k, v):
        rotate = partial(g.RotaryEmbedding, num_heads=HEADS, rotary_embedding_dim=SIZE // 2)
        return grouped(g, layer, *(rotate(x, *graphs.rotary_tables(SIZE // 2), "position_ids") for x in (q, k)), v)

    model = plan(tmp_path, decoder(partial(grouped, more=lambda g: graphs.rotary_tables(SIZE // 2), do_rotary=1)))
    assert model.max_len == plan(tmp_path, decoder(apart)).max_len == POSITIONS
    assert_matches(model, decoder(apart))


def multi_head(g, layer, q, k, v, by_bias):
    pasts, presents = caches(layer)
    masks = (
        ("", g.Where(graphs.causal(g), 0.0, -1e9)) if by_bias else (g.Cast("attention_mask", to=TensorProto.INT32), "")
    )
    settings = {"num_heads": HEADS, "unidirectional": int(not by_bias), "domain": "com.microsoft"}
    return g.MultiHeadAttention(q, k, v, "", *masks, *pasts, out=[g.fresh(), *presents], **settings)


@pytest.mark.parametrize("by_bias", [False, True])
def test_multi_head_attention(tmp_path, by_bias):
    graph = decoder(partial(multi_head, by_bias=by_bias))
    assert_matches(plan(tmp_path, graph), graph)


def windowed(g, scores, window):
    queries, keys = graphs.indices(g)
    return masked(g, g.Mul(scores, SIZE**-0.5), g.And(graphs.causal(g), g.Greater(keys, g.Sub(queries, window))))


def standard(g, layer, q, k, v, **attributes):
    pasts, presents = caches(layer)
    return g.Attention(
        q, k, v, "", *pasts, out=[g.fresh(), *presents], q_num_heads=HEADS, kv_num_heads=HEADS, **attributes
    )


def test_window_attributes_of_the_standard_operator(tmp_path):
    model = plan(tmp_path, decoder(partial(standard, left_window_size=6, right_window_size=0), opset=25))
    assert [group.window for group in model.groups] == [7]
    assert_matches(model, decoder(partial(spelled, scores=partial(windowed, window=7))))
    with pytest.raises(UnsupportedError, match="neither causal nor a window"):
        plan(tmp_path, decoder(partial(standard, left_window_size=6, right_window_size=1), opset=25))


SCORES = {
    "softcap": lambda g, x: masked(g, g.Mul(g.Tanh(g.Div(g.Mul(x, 0.5), 2.0)), 2.0)),
    "scaled after the mask, then clipped": lambda g, x: g.Clip(g.Div(g.Where(graphs.causal(g), x, -1e9), 4.0), -1e8),
}


@pytest.mark.parametrize("case", SCORES)
def test_scores_in_primitives(tmp_path, case):
    graph = decoder(partial(spelled, scores=SCORES[case]))
    assert_matches(plan(tmp_path, graph), graph)


def test_sinks_in_primitives(tmp_path):
    def with_sinks(g, scores):
        column = g.Expand(SINKS.reshape(1, HEADS, 1, 1), g.Concat(g.Shape(scores, end=3), [1], axis=0))
        scores = g.Concat(scores, column, axis=-1)
        return g.Slice(g.Softmax(g.Sub(scores, g.ReduceMax(scores, [-1])), axis=-1), [0], [-1], [-1])

    graph = decoder(partial(spelled, softmax=with_sinks))
    assert_matches(plan(tmp_path, graph), graph)


def in_chunks(g, scores, size):
    queries, keys = graphs.indices(g)
    return masked(g, scores, g.And(graphs.causal(g), g.Equal(g.Div(keys, size), g.Div(queries, size))))


UNPAGEABLE = {
    "capped after the mask": (lambda g, x: g.Tanh(masked(g, x)), "uses attention scores"),
    "a mask scaled away": (lambda g, x: g.Mul(masked(g, x), 1e-9), "uses attention scores"),
    "a weak mask": (lambda g, x: g.Where(graphs.causal(g), x, -5.0), "uses attention scores"),
    "chunks that divide the context": (partial(in_chunks, size=16), "not one window"),
    "chunks that do not": (partial(in_chunks, size=40), "not one window"),
    "a scale that follows the length": (
        lambda g, x: masked(g, g.Div(x, g.Cast(graphs.total(g), to=TensorProto.FLOAT))),
        "the graph changes",
    ),
}


@pytest.mark.parametrize("case", UNPAGEABLE)
def test_scores_that_cannot_be_paged(tmp_path, case):
    scores, reason = UNPAGEABLE[case]
    with pytest.raises(UnsupportedError, match=reason):
        plan(tmp_path, decoder(partial(spelled, scores=scores)), max_model_len=POSITIONS)


def test_a_cache_that_keeps_other_keys_than_attention_reads(tmp_path):
    graph = decoder()
    (append,) = (node for node in graph.graph.node if node.output == ["present.0.key"])
    (reader,) = (node for node in graph.graph.node if "present.0.key" in node.input)
    g = graphs.Builder()
    g.count = 10_000
    g.Concat(append.input[0], g.Neg(append.input[1]), axis=2, out="present.0.key")
    append.output[0] = reader.input[0] = "attended"
    graph.graph.node.extend(g.nodes)
    with pytest.raises(UnsupportedError, match="not what attention reads"):
        plan(tmp_path, graph)
