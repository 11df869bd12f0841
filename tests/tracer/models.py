"""Small models for tests, and their comparison with onnxruntime."""

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from accel.package.graph import Node
from accel.package.onnx_file import graph_from_model
from accel.tracer import apply, check_supported, evaluate

MICROSOFT = "com.microsoft"


def parse(text, opset=21):
    """A model from a graph in ONNX's text syntax."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "{MICROSOFT}": 1]> {text}')


def one_node(op, inputs, outputs=("y",), domain="", opset=21, **attributes):
    """A model of one node and its feed. `inputs` maps names to arrays, in order; None omits an input."""
    feed = {name: value for name, value in inputs.items() if value is not None}
    node = helper.make_node(op, [name * (name in feed) for name in inputs], outputs, domain=domain, **attributes)
    ports = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feed.items()
    ]
    graph = helper.make_graph(
        [node], op, ports, [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    )
    if op == "MultiHeadAttention" and len(outputs) > 3:  # onnxruntime cannot infer the type of the scores
        graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feed


def call(op, *inputs, outputs=1, domain="", **attributes):
    """`apply` on a node made for the occasion; one result, or a list of them."""
    names = tuple("" if value is None else f"in{i}" for i, value in enumerate(inputs))
    results = apply(Node(op, names, tuple(f"out{i}" for i in range(outputs)), attributes, domain, name="it"), inputs)
    return results[0] if outputs == 1 else results


def run_onnxruntime(model, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model if isinstance(model, str) else model.SerializeToString(), options)
    return dict(zip((port.name for port in session.get_outputs()), session.run(None, feed), strict=True))


def quick_jit(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def run_traced(model, feed, fixed=()):
    """The outputs under `jit`, where only the inputs named in `fixed` are known while tracing."""
    graph = graph_from_model(model)
    check_supported(graph)
    arguments = {name: value for name, value in feed.items() if name not in fixed}
    return jax.device_get(quick_jit(lambda given: evaluate(graph, feed | given))(arguments))


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert isinstance(actual[name], list) == isinstance(expected[name], list)
        for ours, theirs in zip(jax.tree.leaves(actual[name]), jax.tree.leaves(expected[name]), strict=True):
            assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind), name
            assert ours.dtype.kind != "f" or ours.dtype == theirs.dtype, name
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_matches_onnxruntime(model, feed, fixed=(), tolerance=1e-5):
    assert_close(run_traced(model, feed, fixed), run_onnxruntime(model, feed), tolerance)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def primitives(function, *arguments):
    """The names of the top-level primitives that `function` traces to."""
    return [equation.primitive.name for equation in jax.make_jaxpr(function)(*arguments).eqns]
