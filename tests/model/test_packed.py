"""Matrices laid out for the native kernels give onnxruntime's logits, in the fewest bits that lose nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import numpy_helper

from accel.model.nodes import is_repeat
from tests.model.graphs import HIDDEN, POSITIONS, assert_matches, decoder, grouped, plan

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the native backend is a CPU's")


def with_weights(graph, change):
    for tensor in graph.graph.initializer:
        if len(tensor.dims) == 2 and tensor.data_type == tensor.FLOAT:
            values = change(tensor.name, numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
    return graph


def held_types(model):
    return {name: x.dtype.name for name, x in model.load_weights().items() if name.endswith("/panels")}


@pytest.mark.parametrize(
    ("trained", "held"), [(np.float32, "float32"), (np.float16, "float16"), (jnp.bfloat16, "uint16")]
)
def test_a_float32_export_is_held_in_the_type_that_it_was_trained_in(tmp_path, trained, held):
    graph = with_weights(decoder(grouped, layers=3), lambda _, values: values.astype(trained))
    model = plan(tmp_path, graph)
    assert set(held_types(model).values()) == {held}
    assert {x.dtype.name for x in model.without_panels().weight_shapes().values()} == {"float32", "int32"}
    assert_matches(model, graph)


@pytest.mark.parametrize("trained", [np.float16, jnp.bfloat16])
def test_one_weight_that_needs_32_bits_keeps_its_matrix_wide(tmp_path, monkeypatch, trained):
    def change(name, values):
        values = values.astype(trained).astype(np.float32)
        values[-1, -1] = 1 + 2**-23 if name in ("head", "0.v") else values[-1, -1]
        return values

    monkeypatch.setattr("accel.model.passes.precision.SCANNED", 100)
    graph = with_weights(decoder(grouped), change)
    model = plan(tmp_path, graph)
    wide = {name for name, held in held_types(model).items() if held == "float32"}
    assert wide == {"head/panels", "0.q+0.k+0.v/panels"}
    assert_matches(model, graph)


def test_biases_too_large_to_stack_and_several_rows_a_token(tmp_path):
    def after(g, layer, history):
        halves = g.Reshape(history[-1], [0, 0, 2, HIDDEN // 2])
        wide = g.MatMul(halves, g.weight(f"{layer}.up", HIDDEN // 2, 16_400))
        wide = g.Tanh(g.Add(wide, g.weight(f"{layer}.bias", 16_400, scale=1)))
        return g.Reshape(g.MatMul(wide, g.weight(f"{layer}.down", 16_400, HIDDEN // 2)), [0, 0, HIDDEN])

    graph = decoder(grouped, after=after, layers=3)
    model = plan(tmp_path, graph)
    assert any(map(is_repeat, model.program.nodes))
    assert_matches(model, graph)


def test_a_matrix_that_another_operator_reads_too(tmp_path):
    def before(g, x):
        table = g.weight("table", POSITIONS, HIDDEN)
        return g.Add(g.Gather(table, "position_ids"), g.MatMul(g.MatMul(x, g.Transpose(table)), table))

    graph = decoder(grouped, before=before)
    assert_matches(plan(tmp_path, graph), graph)


@pytest.mark.parametrize("zero_points", [False, True])
def test_quantised_layers_with_a_bias_roll_into_a_loop(tmp_path, zero_points):
    def after(g, layer, history):
        random = np.random.default_rng(layer)
        codes, zeros = (random.integers(0, 256, shape, np.uint8) for shape in ((HIDDEN, 2, 8), (HIDDEN, 1)))
        scales, bias = g.weight(f"{layer}.scales", HIDDEN, 2, scale=0.03), g.weight(f"{layer}.bias", HIDDEN)
        sizes = {"K": HIDDEN, "N": HIDDEN, "block_size": 16, "domain": "com.microsoft"}
        return g.MatMulNBits(history[-1], codes, scales, zeros if zero_points else "", "", bias, **sizes)

    graph = decoder(grouped, after=after, layers=3)
    model = plan(tmp_path, graph)
    assert "uint32" in held_types(model).values()
    assert any(map(is_repeat, model.program.nodes))
    assert_matches(model, graph)
