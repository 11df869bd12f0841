"""int64 with x64 off, and inside a scope that ends before the caller's program is batched and lowered."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from accel.errors import UnsupportedError
from accel.package.onnx_file import graph_from_model, load_graph, read_model
from accel.tracer import evaluate, needs_64_bits
from tests.tracer.models import call, normal, parse, quick_jit, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("error")

INT64 = np.iinfo(np.int64)
A = np.array


@pytest.mark.parametrize(
    ("op", "bounds", "expected"),
    [
        ("Min", [INT64.max], [-3, 5]),
        ("Max", [INT64.min], [-3, 5]),
        ("Clip", [0, 1 << 32], [0, 5]),
        ("Less", [1 << 32], [True, True]),
        ("Equal", [(1 << 32) + 5], [False, False]),
    ],
)
def test_int64_bounds_saturate(op, bounds, expected):
    assert call(op, jnp.array([-3, 5]), *map(A, bounds)).tolist() == expected


def test_arithmetic_on_a_constant_that_would_saturate_is_refused():
    with pytest.raises(UnsupportedError, match=r"Mul.*'in1' does not fit 32 bits"):
        call("Mul", jnp.array([1]), A(1 << 40))


# Every value is beyond 32 bits, and the outputs are brought back below that.
WIDE = parse("""g (int32[5] small) => (int32[?] y) <int64 big = {1099511627777}, int64 prime = {1000003},
        int64 zero = {0}, int64[1] two = {2}, int64[2] pair = {0, 7}, int64 trips = {12}, bool yes = {1}> {
    wide = Cast<to = 7>(small)
    x = Mul(wide, big)
    best = ArgMax(x)
    worst = ArgMin<select_last_index = 1>(x)
    top, at = TopK(x, two)
    low, under = TopK<largest = 0>(x, two)
    sums = CumSum<exclusive = 1>(x, zero)
    put = ScatterElements(x, at, low)
    added = ScatterElements<reduction = "add">(x, under, top)
    column = Reshape(at, shape)
    shape = Constant<value_ints = [2, 1]>()
    rows = ScatterND(x, column, low)
    taken = Gather(x, at)
    picked = GatherElements(x, under)
    found = GatherND(x, column)
    hot = OneHot(best, two, pair)
    flat = Squeeze(hot)
    most = ReduceMax(x)
    total = ReduceSum(x)
    part = Div(x, prime)
    sized = Abs(x)
    clipped = Clip(x, zero, big)
    looped = Loop(trips, yes, x) <body = b (int64 i, bool c, int64[5] s) => (bool d, int64[5] t) {
        d = Identity(c)  t = Add(s, i) }>
    all = Concat<axis = 0>(best, worst, top, at, low, sums, put, added, rows, taken, picked, found, flat, most, total,
        part, sized, clipped, looped)
    rest = Mod(all, prime)
    y = Cast<to = 6>(rest)
}""")


def scoped(graph):
    def function(inputs):
        with jax.enable_x64(True):
            return {k: x.astype(np.int32) for k, x in evaluate(graph, inputs).items()}

    return function


def in_a_batched_loop(function):
    """The hardest setting: batching rules and lowering both run after the scope has ended."""

    def looped(inputs):
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, inputs))
        return lax.while_loop(lambda carry: carry[0] < 1, lambda carry: (carry[0] + 1, function(inputs)), (0, start))[1]

    return quick_jit(jax.vmap(looped))


@pytest.mark.lowering
def test_int64_is_exact_in_a_scope():
    graph, rows = graph_from_model(WIDE), A([[3, -9, 7, 7, -9], [1, 2, 0, -4, -5]], np.int32)
    assert needs_64_bits(graph)
    program = in_a_batched_loop(scoped(graph))
    expected = [run_onnxruntime(WIDE, {"small": row})["y"] for row in rows]
    np.testing.assert_array_equal(program({"small": rows})["y"], expected)
    assert "xi64>" in program.trace({"small": rows}).lower(lowering_platforms=("cuda",)).as_text()
    assert not jax.config.jax_enable_x64


@pytest.mark.lowering
def test_the_sampler_policy_in_a_batched_loop(shared):
    path = shared / "conformance/decoder/policies/token_sampler.onnx.textproto"
    graph, rows = load_graph(path), np.arange(16)
    feed = {"logits": normal(16, 50), "temperature": rows / 8, "top_k": rows % 5, "top_p": 1 - rows / 32}
    feed |= {"min_p": rows / 100, "seed": rows * 1234567 - 9, "counter": rows, "active": rows != 3, "done": rows == 5}
    feed = {port.name: feed[port.name].astype(port.dtype) for port in graph.inputs}
    program, alone = in_a_batched_loop(scoped(graph)), {name: x[:, None] for name, x in feed.items()}
    actual = program(alone)
    for name, expected in run_onnxruntime(read_model(path), feed).items():
        np.testing.assert_array_equal(actual[name][:, 0], expected)
    assert "xui64>" in program.trace(alone).lower(lowering_platforms=("cuda",)).as_text()
