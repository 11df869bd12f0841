"""Text encoders: which graphs are packed, and that either path gives what onnxruntime does for each text alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import TensorProto

from accel.engine.encoding import EncoderRunner
from accel.errors import PackageError, RequestError
from accel.model.encoder import calls, plan_encoder
from accel.package.onnx_file import graph_from_model
from tests.model import encoders as e
from tests.model.encoders import HEADS, HIDDEN, MICROSOFT, POSITIONS, SIZE, assert_matches, plan, text_model, texts

MIXED = texts(1, 7, 30, 2)
needs_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="works on CPU buffers")


def with_scores(function):
    return {"attention": partial(e.spelled, scores=function)}


def bias_by_distance(g, scores):
    buckets = g.Add(g.Clip(e.distances(g), -4, 9), 4)
    return g.Add(
        scores,
        g.Add(g.Transpose(g.Gather(g.weight("buckets", 14, HEADS, scale=1), buckets), perm=[2, 0, 1]), e.padding(g)),
    )


def standard(g, x):
    mask = g.Expand(e.padding(g), g.Shape(e.distances(g)))
    return e.merge(g, g.Attention(*(e.split(g, part) for part in e.projections(g, x)), mask))


def multi_head(g, x):
    mask = g.Cast("attention_mask", to=TensorProto.INT32)
    return g.MultiHeadAttention(
        *e.projections(g, x), g.weight("qkv", 3 * HIDDEN), mask, num_heads=HEADS, domain=MICROSOFT
    )


def projecting(g, x):
    lengths = g.Cast(g.ReduceSum("attention_mask", [1], keepdims=0), to=TensorProto.INT32)
    matrix, bias = g.weight("qkv", HIDDEN, 3 * HIDDEN), g.weight("qkv.bias", 3 * HIDDEN)
    return g.Attention(x, matrix, bias, lengths, num_heads=HEADS, scale=0.4, domain=MICROSOFT)


def counted_positions(g, x):
    """Id 1 is padding, and is not counted."""
    counts = g.Cast(g.Not(g.Equal("input_ids", 1)), to=TensorProto.INT64)
    return g.Add(
        x, g.Gather(g.weight("positions", POSITIONS + 2, HIDDEN), g.Add(g.Mul(g.CumSum(counts, 1), counts), 1))
    )


def spelled_norm(g, x, name, center=True):
    x = g.Sub(x, g.ReduceMean(x, [-1])) if center else x
    x = g.Mul(g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), 0.01))), g.weight(name, HIDDEN, mean=1))
    return g.Add(x, g.weight(f"{name}.bias", HIDDEN))


def skip_norm(g, x, name):
    vectors = (g.weight(f"{name}.{part}", HIDDEN, mean=1) for part in range(3))
    return g.SkipLayerNormalization(g.Neg(x), g.Mul(x, x), *vectors, domain=MICROSOFT)


PACKED = {
    "bias by distance": with_scores(bias_by_distance) | {"norm": partial(spelled_norm, center=False)},
    "window": with_scores(lambda g, s: g.Where(g.Less(g.Abs(e.distances(g)), 7), s, -1e9)),
    "standard": {"attention": standard, "embed": counted_positions},
    "causal": {"attention": lambda g, x: g.Attention(*e.projections(g, x), q_num_heads=2, kv_num_heads=2, is_causal=1)},
    "multi-head": {"attention": multi_head, "norm": skip_norm},
    "projecting": {
        "attention": projecting,
        "activation": lambda g, x: g.BiasGelu(x, g.weight("b", 48), domain=MICROSOFT),
    },
    "nearly a gelu": {"activation": lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, 1.702)))},
    "heads first": {"head": e.split},
}


@pytest.mark.parametrize("name", PACKED)
def test_these_are_packed(name):
    model = text_model(**PACKED[name])
    planned = plan(model, 2 if name == "heads first" else 1)
    assert (planned.path, planned.max_len, planned.widths) == ("packed", POSITIONS, {"y": HIDDEN})
    assert_matches(model, planned, [*MIXED, {**MIXED[1], "input_ids": np.array([[5, 1, 1, 9, 1, 3, 4]])}])


@pytest.mark.parametrize("backend", ["xla", pytest.param("interpret", marks=needs_cpu)])
def test_other_backends(backend):
    model = text_model(**PACKED["bias by distance"])
    assert_matches(model, plan(model, backend=backend), MIXED)


@needs_cpu
def test_spelled_norms_and_activations_go_to_the_kernels():
    model = text_model(norm=spelled_norm)
    planned = plan(model, backend="native")
    assert not e.operators(planned) & {"Erf", "Gelu", "ReduceMean", "LayerNormalization", "Softmax", "MatMul"}
    assert_matches(model, planned, MIXED)


def test_a_head_on_the_first_token():
    model = text_model(head=lambda g, x: e.linear(g, g.Tanh(g.Gather(x, 0, axis=1)), "labels", 3))
    planned = plan(model, None)
    assert (planned.path, planned.widths) == ("packed", {"y": 3})
    assert_matches(model, planned, MIXED)


def test_bfloat16_rounds_only_the_matrices():
    model = text_model()
    planned = plan(model, dtype=jnp.dtype(jnp.bfloat16))
    assert {2, 4} == {weight.dtype.itemsize for weight in planned.weight_shapes().values()}
    assert_matches(model, planned, MIXED, atol=0.1)


def convolution(g, x):
    mixed = g.Conv(g.Transpose(x, perm=[0, 2, 1]), g.weight("conv", HIDDEN, HIDDEN, 3), pads=[1, 1])
    return g.Transpose(mixed, perm=[0, 2, 1])


def length(g):
    return g.Cast(g.size("input_ids", 1), to=TensorProto.FLOAT)


def rotary_from_an_offset(g, x):
    tables = (g.weight(name, 64, SIZE // 2) for name in ("cos", "sin"))
    return g.RotaryEmbedding(x, [0], *tables, num_heads=HEADS, rotary_embedding_dim=SIZE, domain=MICROSOFT)


WRITTEN = {
    "convolution": ({"embed": convolution}, "may mix the tokens"),
    "mean": ({"head": lambda g, x: g.Sub(x, g.ReduceMean(x, [1]))}, "may mix the tokens"),
    "first token for all": ({"head": lambda g, x: g.Add(x, g.Slice(x, [0], [1], [1]))}, "computed from the first"),
    "length": ({"head": lambda g, x: g.Mul(x, length(g))}, "depends on the length"),
    "late window": (
        with_scores(lambda g, s: g.Where(g.Or(g.Less(g.Abs(e.distances(g)), 3), g.Less(length(g), 20.0)), s, -1e9)),
        "changes with the length",
    ),
    "bias by key": (
        with_scores(lambda g, s: g.Add(s, g.Cast(e.positions(g), to=TensorProto.FLOAT))),
        "not a function of the distance",
    ),
    "mask from ids": (
        with_scores(lambda g, s: g.Add(g.Where(g.Equal("input_ids", 0), -3.0, 0.0), s)),
        "item's contents",
    ),
    "cap": (with_scores(lambda g, s: g.Add(g.Tanh(s), e.padding(g))), "does more to attention's scores"),
    "shape from ids": (
        {"head": lambda g, x: g.Compress(x, g.Greater(g.Squeeze("input_ids", [0]), 1), axis=1)},
        "decide a shape",
    ),
    "own positions": ({"embed": rotary_from_an_offset}, "RotaryEmbedding"),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_these_are_not_packed_and_say_why(name):
    parts, reason = WRITTEN[name]
    planned = plan(text_model(**parts))
    assert planned.path == "as written"
    assert reason in planned.reason


@pytest.mark.parametrize(("name", "pads"), [("cap", True), ("convolution", False)])
def test_a_text_is_padded_only_if_that_changes_nothing(name, pads, caplog):
    model = text_model(**WRITTEN[name][0])
    runner = EncoderRunner(plan(model))
    assert_matches(model, runner.model, texts(5, 9), runner=runner)
    assert [len(encoded.outputs["y"]) for encoded in runner.run(texts(9))] == [16 if pads else 9]
    assert ("compiled for each length" in caplog.text) != pads


def test_a_graph_of_one_length_is_padded_to_it():
    planned, (text,) = plan(text_model(length=12)), texts(5)
    assert (planned.path, planned.max_len) == ("as written", 12)
    assert_matches(text_model(), planned, [text])


@pytest.fixture(scope="module")
def runner():
    return EncoderRunner(plan(text_model()))


def test_a_text_with_a_mask_of_its_own_runs_as_written_beside_the_others(runner, caplog):
    holes = MIXED[1] | {"attention_mask": np.array([[1, 0, 1, 1, 0, 1, 1]])}
    assert_matches(text_model(), runner.model, [MIXED[0], holes, MIXED[2]], runner=runner)
    assert "1 text(s) run as written" in caplog.text


def test_calls_are_cut_at_the_budget_of_rows_and_of_texts(runner, monkeypatch):
    for name in ("CPU_BUDGETS", "GPU_BUDGETS"):
        monkeypatch.setattr(calls, name, (64,))
    items = texts(40, 24, 1, 48, *[1] * 20)
    assert [len(encoded.indices) for encoded in runner.run(items)] == [2, 16, 6]
    assert_matches(text_model(), runner.model, items, runner=runner)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (texts(POSITIONS + 1)[0], "has 49 tokens, but the encoder takes at most 48"),
        (texts(0)[0], r"shape \[1, tokens\]"),
        ({"token_type_ids": np.zeros((1, 3))}, "no value for the input 'input_ids'"),
        (texts(3)[0] | {"token_type_ids": np.zeros((1, 4))}, "differ in shape"),
    ],
)
def test_a_text_that_does_not_fit_is_refused(runner, item, message):
    with pytest.raises(RequestError, match=message):
        list(runner.run([item]))


def test_an_output_that_the_graph_lacks_is_named():
    with pytest.raises(PackageError, match="nothing computes the output 'z'"):
        plan_encoder(graph_from_model(text_model()), {"z": 1})
