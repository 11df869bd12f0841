"""com.microsoft's attention operators against onnxruntime."""

import numpy as np
import pytest

from accel.errors import AccelError, RequestError
from accel.package.onnx_file import graph_from_model
from accel.tracer import evaluate
from tests.tracer.models import (
    MICROSOFT,
    assert_close,
    assert_matches_onnxruntime,
    normal,
    one_node,
    run_onnxruntime,
    run_traced,
)

pytestmark = pytest.mark.filterwarnings("error")

HEADS, KV_HEADS, SIZE = 6, 2, 32
INPUTS = ("q", "k", "v", "past_k", "past_v", "seqlens", "total", "cos", "sin", "positions", "bias", "sink")
INPUTS += ("k_scale", "v_scale", "q_norm", "k_norm", "counts")
OUTPUTS = ("y", "present_k", "present_v")


def group_query(queries, lengths, capacity, *, rotated=0, outputs=OUTPUTS, inputs=(), **attributes):
    """`lengths` are each row's tokens after the step."""
    batch, angles = len(lengths), normal(64, rotated // 2)
    given = dict.fromkeys(INPUTS) | {
        "q": normal(batch, queries, HEADS * SIZE),
        "k": normal(batch, queries, KV_HEADS * SIZE, seed=1),
        "v": normal(batch, queries, KV_HEADS * SIZE, seed=2),
        "seqlens": np.array(lengths, np.int32) - 1,
        "total": np.array(max(lengths), np.int32),
    }
    if capacity is not None:
        given |= {name: normal(batch, KV_HEADS, capacity, SIZE, seed=i) for i, name in enumerate(("past_k", "past_v"))}
    if rotated:
        given |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    attributes |= {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": int(rotated > 0)}
    return one_node("GroupQueryAttention", given | dict(inputs), outputs, MICROSOFT, **attributes)


def defined(outputs, feed, rows=None):
    """The outputs with the padded queries and the cache rows past each length, which are unspecified, zeroed."""
    lengths = feed["seqlens"].reshape(-1, 1, 1) + 1
    live = feed["counts"].reshape(-1, 1, 1) if "counts" in feed else lengths
    rows = lengths[..., None] if rows is None else rows
    limits = {"y": live, "present_k": rows, "present_v": rows}
    return {
        k: np.where(np.arange(x.shape[-2])[:, None] < limits[k], x, 0) if k in limits else x for k, x in outputs.items()
    }


PACKED = {"q": normal(1, 3, (HEADS + 2 * KV_HEADS) * SIZE), "k": None, "v": None}
SHARED_KV = dict.fromkeys("kv", normal(1, 0, KV_HEADS * SIZE))
GROUP_QUERY = {
    "no past": lambda: group_query(5, [5], None),
    "ragged prompt": lambda: group_query(5, [5, 2, 1], 0, rotated=32),
    "growing cache": lambda: group_query(1, [8, 3], 7, rotated=32),
    "later prompt": lambda: group_query(3, [9], 6, rotated=16, rotary_interleaved=1),
    "buffer": lambda: group_query(1, [4, 9, 1], 12, rotated=16, scale=0.3),
    "packed": lambda: group_query(3, [7], 4, rotated=32, inputs=PACKED),
    "window": lambda: group_query(6, [10], 4, local_window_size=3),
    "softcap, then bias": lambda: group_query(3, [7], 9, softcap=1.5, inputs={"bias": normal(1, HEADS, 3, 7)}),
    "sink": lambda: group_query(3, [7], 4, inputs={"sink": normal(HEADS)}),
    "smooth softmax": lambda: group_query(3, [7], 4, smooth_softmax=1),
    "not causal": lambda: group_query(3, [7], 9, causal=0),
    "first positions": lambda: group_query(3, [3], 0, rotated=32, inputs={"positions": np.array([[5, 9, 20]])}),
    "later positions": lambda: group_query(3, [7], 4, rotated=32, inputs={"positions": np.array([[5, 9, 20]])}),
    "shared keys": lambda: group_query(2, [6], 6, rotated=32, inputs=SHARED_KV),
    "ragged chunk": lambda: group_query(3, [7, 5], 12, rotated=32, inputs={"counts": np.array([3, 1], np.int32)}),
    "column of lengths": lambda: group_query(1, [4, 2], 5, inputs={"seqlens": np.array([[3], [1]], np.int32)}),
    "scores": lambda: group_query(3, [7], 9, outputs=(*OUTPUTS, "scores"), qk_output=1, softcap=2.0),
    "probabilities": lambda: group_query(3, [7], 9, outputs=(*OUTPUTS, "scores"), qk_output=2),
}


@pytest.mark.parametrize("case", GROUP_QUERY)
def test_group_query_attention(case):
    model, feed = GROUP_QUERY[case]()
    assert_close(defined(run_traced(model, feed, ["total"]), feed), defined(run_onnxruntime(model, feed), feed))


def test_a_buffer_keeps_its_capacity_and_ignores_unwritten_rows():
    model, feed = GROUP_QUERY["buffer"]()
    expected = defined(run_onnxruntime(model, feed), feed)
    written = np.arange(12)[:, None] < feed["seqlens"].reshape(-1, 1, 1, 1)
    feed |= {name: np.where(written, feed[name], np.nan) for name in ("past_k", "past_v")}
    assert_close(defined(run_traced(model, feed), feed), expected)
    assert_close(defined(evaluate(graph_from_model(model), feed), feed), expected)


@pytest.mark.parametrize(("queries", "length", "rows"), [(5, 5, 5), (11, 11, 5), (1, 7, 4), (1, 9, 6), (4, 14, 5)])
def test_sliding_cache(queries, length, rows):
    model, feed = group_query(queries, [length], 6, rotated=32, local_window_size=4, sliding_window_cache=1)
    assert_close(defined(run_traced(model, feed), feed, rows), defined(run_onnxruntime(model, feed), feed, rows))


def test_a_sliding_cache_that_starts_empty_grows():
    model, feed = group_query(7, [7], 0, local_window_size=4, sliding_window_cache=1)
    assert_close(run_traced(model, feed, ["total"]), run_onnxruntime(*group_query(7, [7], 0, local_window_size=4)))


def test_a_row_that_overflows_its_buffer_at_run_time_gives_nan():
    output = run_traced(*group_query(1, [5, 4], 4))["y"]
    assert np.isnan(output[0]).all()
    assert np.isfinite(output[1]).all()


@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize(("bits", "dtype"), [(8, np.int8), (4, np.uint8)])
def test_quantised_cache(bits, dtype, kind):
    shape, noise = (1,) if kind == "PER_TENSOR" else (1, KV_HEADS, 1, SIZE), np.random.default_rng(0)
    inputs = {f"{side}_scale": noise.uniform(2, 5, shape).astype(np.float32) / 2**bits for side in "kv"}
    inputs |= {
        f"past_{side}": noise.integers(0, 256, (1, KV_HEADS, 4, SIZE * bits // 8)).astype(dtype) for side in "kv"
    }
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    assert_matches_onnxruntime(*group_query(3, [7], 4, rotated=32, inputs=inputs, **attributes), ["total"])


def test_query_and_key_norms_equal_the_unfused_graph():
    weights = {"q_norm": normal(SIZE), "k_norm": normal(SIZE, seed=1)}
    fused, feed = group_query(3, [7], 4, rotated=32, inputs=weights, qk_norm_epsilon=0.5, k_norm_epsilon=0.25)

    def normed(name, epsilon):
        x = feed[name].reshape(1, 3, -1, SIZE)
        return (x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * feed[f"{name}_norm"]).reshape(1, 3, -1)

    unfused = group_query(3, [7], 4, rotated=32, inputs={"q": normed("q", 0.5), "k": normed("k", 0.25)})
    assert_close(run_traced(fused, feed, ["total"]), run_onnxruntime(*unfused))


def test_lengths_beyond_the_cache_are_refused():
    model, feed = group_query(1, [9], 4, inputs={"total": np.array(5, np.int32)})
    with pytest.raises(RequestError, match=r"GroupQueryAttention.*lengths of \[9\], for a cache of 5"):
        evaluate(graph_from_model(model), feed)


def test_a_past_of_other_heads_is_refused():
    model, feed = group_query(1, [5], 4, inputs={"past_k": normal(1, 3, 4, SIZE)})
    with pytest.raises(AccelError, match=r"must both be \[1, 2, capacity, 32\].*'past_k' float32\[1, 3, 4, 32\]"):
        run_traced(model, feed)


def multi_head(inputs, outputs=("y",), **attributes):
    names = ("q", "k", "v", "bias", "padding", "added", "past_k", "past_v", "past_length")
    given = dict.fromkeys(names) | {name: normal(2, 3, 32, seed=i) for i, name in enumerate("qkv")}
    return one_node("MultiHeadAttention", given | inputs, outputs, MICROSOFT, num_heads=4, **attributes)


PAST = {"past_k": normal(2, 4, 2, 8), "past_v": normal(2, 4, 2, 8, seed=1)}
MULTI_HEAD = {
    "plain": lambda: multi_head({}),
    "causal with a past": lambda: multi_head(PAST | {"bias": normal(96)}, OUTPUTS, unidirectional=1, scale=0.2),
    "cross": lambda: multi_head({"k": normal(2, 5, 32), "v": normal(2, 5, 16), "bias": normal(80)}),
    "cached cross": lambda: multi_head({"k": PAST["past_k"], "v": PAST["past_v"]}),
    "lengths": lambda: multi_head({"padding": np.array([3, 1], np.int32)}),
    "mask": lambda: multi_head(
        PAST | {"padding": np.array([[0, 1, 1, 1, 1], [0] * 5], np.int32)}, OUTPUTS, mask_filter_value=-3.0
    ),
    "mask per query": lambda: multi_head({"padding": np.tril(np.ones((2, 3, 3), np.int32))}),
    "bias": lambda: multi_head(PAST | {"added": normal(2, 1, 3, 5)}, (*OUTPUTS, "scores")),
}


@pytest.mark.parametrize("case", MULTI_HEAD)
def test_multi_head_attention(case):
    assert_matches_onnxruntime(*MULTI_HEAD[case]())


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ({"mask": np.array([3, 1], np.int32)}, {"scale": 0.2}),
        ({"past": None, "added": normal(2, 4, 3, 3)}, {"qkv_hidden_sizes": [16, 16, 64], "unidirectional": 1}),
    ],
)
def test_attention_with_its_own_projection(inputs, attributes):
    given = {"x": normal(2, 3, 8), "weights": normal(8, 96) / 3, "bias": normal(96), "mask": None} | inputs
    assert_matches_onnxruntime(*one_node("Attention", given, ("y",), MICROSOFT, num_heads=4, **attributes))


def test_packed_inputs_equal_separate_ones():
    model, feed = multi_head({})
    expected = run_onnxruntime(model, feed)
    packed = np.stack([feed[name].reshape(2, 3, 4, 8) for name in "qkv"], 3)
    assert_close(run_traced(*multi_head({"q": packed, "k": None, "v": None})), expected)
    assert_close(run_traced(*multi_head({"k": packed[:, :, :, 1:], "v": None})), expected)


def test_a_shared_buffer_equals_a_growing_cache():
    expected = run_onnxruntime(*multi_head(PAST, OUTPUTS, unidirectional=1))
    buffers = {name: np.pad(x, [(0, 0), (0, 0), (0, 6), (0, 0)], constant_values=np.nan) for name, x in PAST.items()}
    actual = run_traced(*multi_head(buffers | {"past_length": np.array([2], np.int32)}, OUTPUTS, unidirectional=1))
    assert actual["present_k"].shape == (2, 4, 8, 8)
    assert_close({name: x[..., :5, :] for name, x in actual.items()}, expected)
