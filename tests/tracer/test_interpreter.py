"""What `apply` and `evaluate` promise beyond the right values."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from accel.errors import AccelError, RequestError, UnsupportedError
from accel.package.graph import Node
from accel.package.onnx_file import graph_from_model
from accel.tracer import DynamicShapeError, apply, evaluate, static_inputs
from tests.tracer.models import (
    MICROSOFT,
    assert_close,
    call,
    normal,
    one_node,
    parse,
    primitives,
    run_onnxruntime,
    run_traced,
)

pytestmark = pytest.mark.filterwarnings("error")

INT64 = np.iinfo(np.int64)
A = np.array


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("Identity", []),
        ("Transpose", []),
        ("Reshape", [A([0, -1])]),
        ("Expand", [A([3, 1, 1, 1])]),
        ("Unsqueeze", [A([0])]),
        ("Squeeze", [A([1])]),
        ("Slice", [A([-1]), A([INT64.min]), A([2]), A([-2])]),
        ("Gather", [A(1)]),
    ],
)
def test_layout_operators_give_views(op, inputs):
    for x in (normal(4, 1, 6), np.broadcast_to(np.float32(1), (1 << 20, 1, 1 << 20))):
        assert np.may_share_memory(call(op, x, *inputs), x)


def test_known_values_stay_numpy_and_exact_inside_transformations():
    def body(x):
        results.append(call("Add", A(1 << 40), call("Size", x)))
        results.append(call("MatMul", A([1 << 40]), A([3])))
        results.append(call("Softmax", np.zeros(2, np.float32)))
        return x

    results = []
    assert primitives(jax.vmap(body), normal(2, 3)) == []
    assert [(type(x), x.dtype, x.tolist()) for x in results] == [
        (np.ndarray, np.int64, (1 << 40) + 3),
        (np.ndarray, np.int64, 3 << 40),
        (np.ndarray, np.float32, [0.5, 0.5]),
    ]


def test_shape_reads_only_the_shape():
    assert call("Shape", jax.ShapeDtypeStruct((2, 5, 7), np.float32), start=1).tolist() == [5, 7]


@pytest.mark.parametrize("table", [normal(4, 2), jnp.zeros((4, 2))], ids=["numpy", "jax"])
@pytest.mark.parametrize("index", [4, -5, 1 << 32])
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND", "ScatterND"])
def test_a_known_index_is_range_checked(op, index, table):
    with pytest.raises(RequestError, match=rf"node 'it' \({op}, opset 24\): index .* out of range .* size 4"):
        call(op, table, A([[index]]), *[normal(1, 2)] * (op == "ScatterND"))


def test_a_run_time_index_out_of_range_reads_the_edge_and_writes_nothing():
    table, indices = np.arange(4, dtype=np.float32), jnp.array([-1, 4, -5])
    assert call("Gather", table, indices).tolist() == [3, 3, 0]
    assert call("ScatterElements", table, indices, np.full(3, 9, np.float32)).tolist() == [0, 1, 2, 9]


def test_a_run_time_shape_is_refused_by_name():
    node = Node("Reshape", ("x", "target"), ("y",), opset=19, name="r")
    assert static_inputs(node) == (1,)
    assert static_inputs(Node("Slice", ("x", "a", "b", "", "c"), ("y",))) == (1, 2, 4)
    with pytest.raises(DynamicShapeError, match=r"node 'r' \(Reshape, opset 19\).*shape \('target'\)") as caught:
        apply(node, [normal(4), jnp.array([2, 2])])
    assert caught.value.value == "target"


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Add", [normal(2), normal(3)], {}),
        ("MatMul", [normal(2, 3), normal(2, 3)], {}),
        ("Reshape", [normal(6), A([4, -1])], {}),
        ("Concat", [normal(2), normal(2)], {}),
        ("Softmax", [normal(2)], {"axis": 1}),
        ("Add", [normal(2)], {}),
        ("Cast", [normal(2)], {"to": 99}),
        ("Slice", [normal(2), A([0]), A([1]), A([0]), A([0])], {}),
        ("Split", [normal(5), A([2, 2])], {}),
        ("TopK", [normal(2), A([3])], {}),
        ("Relu", [normal(2)], {"slope": 1}),
        ("NoSuchOperator", [normal(2)], {}),
    ],
)
def test_errors_name_the_node(op, inputs, attributes, array):
    with pytest.raises(AccelError, match=rf"node 'it' \({op}, opset 24\)"):
        call(op, array(inputs[0]), *inputs[1:], **attributes)


def test_an_unknown_output_is_refused():
    with pytest.raises(UnsupportedError, match="first 1 outputs"):
        call("Relu", normal(2), outputs=2)


def test_values_override_initializers_and_must_cover_the_inputs():
    graph = graph_from_model(parse("g (float x) => (float y) <float w = {2}> { y = Mul(x, w) }"), "m.onnx")
    assert evaluate(graph, {"x": A(3.0)})["y"] == 6
    assert evaluate(graph, {"x": A(3.0), "w": jnp.array(5.0)})["y"] == 15
    with pytest.raises(RequestError, match=r"m.onnx: no value for the inputs \['x'\]"):
        evaluate(graph, {})


def test_each_node_is_a_named_scope():
    node = Node("Exp", ("x",), ("y",), name="/layers.0/gate")
    assert "layers.0/gate" in jax.jit(lambda x: apply(node, [x])).lower(normal(2)).as_text(debug_info=True)


def test_omitted_outputs_are_not_traced():
    def traced(*outputs):
        node = Node("SkipSimplifiedLayerNormalization", ("x", "x", "w"), outputs, domain=MICROSOFT)
        return primitives(lambda x: apply(node, [x, x, x[0]])[0], normal(2, 4, dtype=np.float16))

    assert len(traced("y")) < len(traced("y", "", "", "sum")) < len(traced("y", "mean", "", "sum"))


def test_float32_products_keep_their_bits_and_narrow_ones_accumulate_in_float32():
    def products(dtype):
        x = normal(2, 3, 4, dtype=dtype)
        text = jax.jit(lambda x, w: call("MatMul", x, w)).lower(x, x[0].T).as_text()
        return next(line for line in text.splitlines() if "dot_general" in line)

    assert "HIGHEST" in products(np.float32)
    assert products(ml_dtypes.bfloat16).endswith("(tensor<2x3x4xbf16>, tensor<4x3xbf16>) -> tensor<2x3x3xf32>")


def test_a_constant_fill_is_not_stored_in_the_program():
    def padded(x):
        return call("Concat", call("ConstantOfShape", A([1 << 18]), value=A([7])), x, axis=0)

    assert len(jax.jit(padded).lower(np.arange(2)).as_text()) < 4000


@pytest.mark.parametrize(
    ("op", "inputs", "opset", "attributes"),
    [
        ("Softmax", [normal(2, 3, 4)], 11, {}),
        ("ReduceMean", [normal(2, 3, 4)], 13, {"axes": [-1, 0]}),
        ("ReduceMean", [A([[-7, 2], [7, 4]], np.int32)], 13, {"axes": [1]}),
        ("Unsqueeze", [normal(2, 3)], 11, {"axes": [0, -1]}),
        ("Div", [A([-7, 7, -7]), A([2, -2, -2])], 13, {}),
        ("Pow", [normal(4), A(2, np.float32)], 13, {}),
        ("Cast", [A([-1.7, 0.2, 2.9], np.float32)], 13, {"to": 7}),
        ("Slice", [normal(5), A([-9]), A([-20]), A([0]), A([-1])], 13, {}),
        ("Slice", [normal(5), A([3]), A([INT64.min]), A([0]), A([-INT64.max])], 13, {}),
        ("Slice", [normal(0, 2), A([-1]), A([INT64.min]), A([0]), A([-1])], 13, {}),
        ("Reshape", [normal(1, 6, 0, 4), A([2, -1, 0, 4])], 14, {"allowzero": 1}),
        ("Concat", [normal(2, 0), normal(2, 3)], 13, {"axis": 1}),
        ("Gather", [normal(0, 3), np.zeros(0, np.int64)], 13, {}),
        ("GatherElements", [normal(3, 4), A([[2], [-1]])], 13, {"axis": 1}),
        ("ArgMax", [A([[1, 3, 3]], np.int32)], 13, {"axis": 1}),
        ("MatMul", [normal(2, 1, 3, 4), normal(5, 4, 2)], 13, {}),
        ("GroupNormalization", [normal(2, 4, 3), normal(4), normal(4, seed=1)], 21, {"num_groups": 2}),
        ("Conv", [normal(1, 3, 8, 8), normal(4, 3, 4, 4), normal(4)], 17, {"strides": [4, 4]}),
        ("Conv", [normal(2, 4, 9), normal(4, 1, 3)], 17, {"group": 4, "pads": [2, 0], "dilations": [2]}),
        ("Conv", [normal(1, 3, 2, 4, 4), normal(2, 3, 2, 2, 2)], 17, {"strides": [2, 2, 2]}),
        ("Resize", [normal(1, 2, 7, 5), None, None, A([1, 2, 16, 3])], 13, {"mode": "cubic"}),
        ("Resize", [normal(1, 2, 9, 7), None, None, A([1, 2, 4, 9])], 18, {"mode": "linear", "antialias": 1}),
        (
            "Resize",
            [normal(1, 1, 14, 6), None, None, A([1, 1, 46, 74])],
            13,
            {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        ),
    ],
)
def test_corners_that_the_node_tests_leave_out(op, inputs, opset, attributes):
    model, feed = one_node(op, {f"x{i}": x for i, x in enumerate(inputs)}, opset=opset, **attributes)
    graph, expected = graph_from_model(model), run_onnxruntime(model, feed)
    assert_close(evaluate(graph, feed), expected)
    assert_close(
        run_traced(model, feed, [f"x{i}" for i in static_inputs(graph.nodes[0])] + ["x1"] * (op == "Pow")), expected
    )
