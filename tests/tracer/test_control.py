"""Control flow and sequences against onnxruntime, and the JAX constructs that they become."""

import logging

import jax
import numpy as np
import pytest

from accel.package.onnx_file import graph_from_model
from accel.tracer import DynamicShapeError, evaluate
from tests.tracer.models import (
    assert_close,
    assert_matches_onnxruntime,
    normal,
    parse,
    primitives,
    run_onnxruntime,
    run_traced,
)

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([0.5, -1.0, 2.0], np.float32)


def loop(body, collects=False):
    output, result, item = (", float[?, ?] items", ", items", ", float[?] item") if collects else ("", "", "")
    return parse(f"""g (int64 count, bool go, float[3] x) => (float[?] y {output}) {{
        y {result} = Loop(count, go, x) <body = b (int64 i, bool c, float[?] s) => (bool more, float[?] t {item}) {{
            {body} }}>
    }}""")


def feed(count, go=True):
    return {"count": np.array(count), "go": np.array(go), "x": X}


def traced_to(model, feed, fixed):
    graph = graph_from_model(model)
    return primitives(lambda given: evaluate(graph, feed | given), {k: feed[k] for k in feed.keys() - set(fixed)})


ADD_TRIP = "f = Cast<to = 1>(i)  u = Mul(x, f)  t = Add(s, u)"
UNTIL_LARGE = "limit = Constant<value = float {20}>()  top = ReduceMax<keepdims = 0>(t)  more = Less(top, limit)"
BOUNDS = ("count", "go")


@pytest.mark.parametrize(
    ("model", "inputs", "fixed", "construct"),
    [
        (loop(f"{ADD_TRIP}  more = Identity(c)  item = Neg(t)", collects=True), feed(20), BOUNDS, "scan"),
        (loop(f"{ADD_TRIP}  more = Identity(c)  item = Neg(t)", collects=True), feed(3), BOUNDS, None),
        (loop(f"{ADD_TRIP}  more = Identity(c)"), feed(5), (), "while"),
        (loop(f"{ADD_TRIP}  more = Identity(c)"), feed(5, go=False), (), "while"),
        (loop(f"{ADD_TRIP}  {UNTIL_LARGE}"), feed(np.iinfo(np.int64).max), BOUNDS, "while"),
        (loop(f"{ADD_TRIP}  {UNTIL_LARGE}"), feed(7), BOUNDS, "while"),
        (loop("t = Concat<axis = 0>(s, x)  more = Identity(c)"), feed(12), BOUNDS, None),
        (loop("n = Size(x)  t = Neg(s)  more = Less(i, n)  item = Abs(t)", collects=True), feed(99), BOUNDS, None),
    ],
    ids=["long", "short", "run-time count", "no trips", "unbounded", "stops early", "grows", "known stop"],
)
def test_loop(model, inputs, fixed, construct):
    assert_matches_onnxruntime(model, inputs, fixed)
    assert {"scan", "while"} & set(traced_to(model, inputs, fixed)) == {construct} - {None}
    assert_close(evaluate(graph_from_model(model), inputs), run_onnxruntime(model, inputs))


def test_an_unrolled_loop_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.INFO, "accel"):
        traced_to(loop("t = Concat<axis = 0>(s, x)  more = Identity(c)"), feed(12), BOUNDS)
    assert "is unrolled: a trip changes its state from float32[3] to float32[6]" in caplog.text


def test_a_counted_loop_has_a_gradient():
    graph = graph_from_model(loop(f"{ADD_TRIP}  more = Identity(c)"))
    gradient = jax.grad(lambda x: evaluate(graph, feed(20) | {"x": x})["y"].sum())(X)
    np.testing.assert_array_equal(gradient, [1 + sum(range(20))] * 3)


def test_scan_outputs_of_run_time_length_name_the_count():
    with pytest.raises(DynamicShapeError, match=r"Loop.*'count' sets the length") as caught:
        run_traced(loop("t = Neg(s)  more = Identity(c)  item = Abs(t)", collects=True), feed(3))
    assert caught.value.value == "count"


def branch(otherwise):
    return parse(f"""g (bool[1] flag, float[3] x, int64[1] size) => (float[?] y) {{
        y = If(flag) <then_branch = a () => (float[?] p) {{ p = Neg(x) }},
                      else_branch = b () => (float[?] q) {{ {otherwise} }}>
    }}""")


def choice(flag):
    return {"flag": np.array([flag]), "x": X, "size": np.array([2])}


@pytest.mark.parametrize("flag", [False, True])
def test_if_at_run_time(flag):
    model = branch("q = Constant<value = float[3] {1, 2, 3}>()")
    assert_matches_onnxruntime(model, choice(flag))
    assert "cond" in traced_to(model, choice(flag), ())


def test_a_known_condition_traces_one_branch():
    assert traced_to(branch("q = NoSuchOperator(x)"), choice(True), ["flag"]) == ["neg"]


@pytest.mark.parametrize(
    ("otherwise", "culprit"), [("q = Concat<axis = 0>(x, x)", "flag"), ("n = Abs(size)  q = Tile(x, n)", "size")]
)
def test_a_shape_that_depends_on_run_time_names_the_outer_value(otherwise, culprit):
    with pytest.raises(DynamicShapeError) as caught:
        run_traced(branch(otherwise), choice(False))
    assert caught.value.value == culprit
    assert_matches_onnxruntime(branch(otherwise), choice(False), ["flag", culprit])


def test_scan_along_other_axes_and_backwards():
    model = parse("""g (float[2] start, float[2, 4] a, float[4, 2] b, float k) => (float[2] end, float[2, 4] all) {
        end, all = Scan(start, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = f (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] item) {
                m = Mul(s, p)  t = Add(m, q)  item = Mul(t, k) }>
    }""")
    assert_matches_onnxruntime(model, {"start": normal(2), "a": normal(2, 4), "b": normal(4, 2), "k": normal()})


def test_a_scan_of_known_values_may_take_shapes_from_them():
    model = parse("""g (int64[3] counts) => (int64[3] sums) {
        sums = Scan(counts) <num_scan_inputs = 1, body = f (int64 n) => (int64 total) {
            one = Constant<value = int64 {1}>()  r = Range(one, n, one)  total = ReduceSum<keepdims = 0>(r) }>
    }""")
    assert_matches_onnxruntime(model, {"counts": np.array([2, 5, 4])}, ["counts"])


def test_sequences_and_optionals():
    model = parse("""g (float[4, 3] x) => (float[?, ?] joined, float[?, ?] stacked, float[3] last, int64 count) {
        one = Constant<value = int64 {1}>()
        back = Constant<value = int64 {-1}>()
        rows = SplitToSequence<keepdims = 0>(x)
        fewer = SequenceErase(rows, one)
        last = SequenceAt(fewer, back)
        more = SequenceInsert(fewer, last, one)
        count = SequenceLength(fewer)
        stacked = ConcatFromSequence<axis = -1, new_axis = 1>(more)
        none = SequenceEmpty()
        single = SequenceInsert(none, x)
        maybe = Optional(single)
        surely = OptionalGetElement(maybe)
        again = SequenceAt(surely, back)
        pair = SequenceConstruct(x, again)
        joined = ConcatFromSequence<axis = -2>(pair)
    }""")
    assert_matches_onnxruntime(model, {"x": normal(4, 3)})
