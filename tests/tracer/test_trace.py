"""`accel.trace`: the public function."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from accel.api.trace import trace
from accel.errors import PackageError, RequestError, UnsupportedError
from accel.package.onnx_file import load_graph
from accel.tracer import DynamicShapeError
from tests.conftest import SHARED
from tests.tracer.models import assert_close, normal, parse, quick_jit, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("error")

WEIGHT = normal(8, 4)


@pytest.fixture
def traced(tmp_path):
    def build(text, **initializers):
        model = parse(text)
        model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in initializers.items())
        onnx.save(model, tmp_path / "model.onnx")
        return trace(tmp_path / "model.onnx")

    return build


@pytest.fixture
def embedding(traced):
    return traced(
        "g (int64[n] ids, float[4] x) => (float[n] y) { e = Gather(w, ids)  p = MatMul(e, x)  y = Tanh(p) }", w=WEIGHT
    )


def test_jit_vmap_and_grad(embedding):
    fn, weights = embedding
    ids, x = np.array([[1, 5], [7, 0]]), normal(4)
    expected = np.tanh(WEIGHT[ids] @ x)
    np.testing.assert_allclose(fn(weights, {"ids": [1, 5], "x": x})["y"], expected[0], atol=1e-6)
    batched = jax.jit(jax.vmap(fn, (None, {"ids": 0, "x": None})))(weights, {"ids": ids, "x": x})
    np.testing.assert_allclose(batched["y"], expected, atol=1e-6)
    gradient, slopes = jax.grad(lambda w: fn(w, {"ids": ids[0], "x": x})["y"].sum())(weights), np.zeros(8)
    slopes[ids[0]] = 1 - expected[0] ** 2
    np.testing.assert_allclose(gradient["w"], np.outer(slopes, x), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"idz": [1]}, "missing inputs: ids; unknown inputs: idz"),
        ({"ids": [1.5]}, "input 'ids' must be int64, not float64"),
        ({"ids": ["a"]}, "input 'ids' must be int64"),
        ({"ids": [[1], [2, 3]]}, "input 'ids' is not an array"),
        ({"ids": [[1]]}, r"input 'ids' must have the shape \['n'\], but is int64\[1, 1\]"),
        ({"ids": [8]}, "Gather.*index 8 is out of range"),
    ],
)
def test_bad_inputs(embedding, inputs, message):
    fn, weights = embedding
    with pytest.raises(RequestError, match=f"model.onnx: .*{message}"):
        fn(weights, inputs | {"x": normal(4)})


def test_bad_files_and_weights(traced, embedding, tmp_path):
    with pytest.raises(PackageError, match="no such file"):
        trace(tmp_path / "absent.onnx")
    with pytest.raises(UnsupportedError, match="operator Det"):
        traced("g (float[2, 2] x) => (float y) { y = Det(x) }")
    with pytest.raises(RequestError, match="missing weights: w"):
        embedding[0]({}, {"ids": [1], "x": normal(4)})


def test_an_input_that_decides_a_shape(traced):
    fn, weights = traced("g (float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    shape = jnp.array([3, 2])
    assert jax.jit(lambda x: fn(weights, {"x": x, "shape": shape}))(normal(6))["y"].shape == (3, 2)
    with pytest.raises(DynamicShapeError, match="'shape'"):
        jax.jit(fn)(weights, {"x": normal(6), "shape": shape})


def test_a_large_numpy_input_is_not_cut(traced):
    fn, weights = traced("g (int64 a, int64 b) => (int64 y) { y = Add(a, b) }")
    assert fn(weights, {"a": 1 << 40, "b": jnp.array(1)})["y"].item() == (1 << 40) + 1
    assert fn(weights, {"a": 1 << 30, "b": 1 << 30})["y"].item() == 1 << 31


def test_64_bit_graphs_say_when_the_caller_has_cut_an_input(traced, caplog):
    fn, weights = traced("g (int64 seed) => (int64 y) <int64 k = {4294967297}> { y = Mul(seed, k) }")
    assert fn(weights, {"seed": 3})["y"].item() == 3 * 4294967297
    with jax.enable_x64(True):
        assert jax.jit(fn)(weights, {"seed": np.array(3)})["y"].item() == 3 * 4294967297
    assert not caplog.records
    assert jax.jit(fn)(weights, {"seed": np.array(3)})["y"].item() == 3 * 4294967297
    assert "'seed' arrived in 32" in caplog.text


def test_float64_weights_keep_their_bits(traced):
    w = 1 + normal(32, dtype=np.float64) * 1e-12
    fn, weights = traced("g (float x) => (double[32] y) { d = Cast<to = 11>(x)  y = Sub(w, d) }", w=w)
    np.testing.assert_array_equal(jax.jit(fn)(weights, {"x": np.float32(1)})["y"], w - 1)


def test_attention_wired_to_the_wrong_input_is_refused_on_loading(traced):
    with pytest.raises(PackageError, match=r"node 'y' .*GroupQueryAttention.*past_key must have rank 4.*'positions'"):
        traced("""g (float[b, s, 32] x, int64[b, s] positions, float[b, 2, p, 16] keys, int32[b] n) => (float y) {
            y, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(x, x, x, positions, keys, n, n)
        }""")


def decoder_inputs(graph, folder, ids, start, caches):
    """The feed of a shared export for the tokens `ids` at position `start`."""
    config, end = json.loads((folder / "config.json").read_text()), start + len(ids)
    named = {"input_ids": [ids], "attention_mask": np.ones((1, end)), "position_ids": [range(start, end)]}
    named |= {"write_indices": [start], "nonpad_kv_seqlen": [end]}
    feed = {port.name: np.array(named[port.name], port.dtype) for port in graph.inputs if port.name in named}
    ports = [port for port in graph.inputs if port.name not in named]
    if caches is None:
        head = config.get("head_dim") or config.get("hidden_size", 0) // config.get("num_attention_heads", 1)
        sliding = {
            node.inputs[i] for node in graph.nodes if node.attributes.get("sliding_window_cache") for i in (3, 4)
        }
        caches = []
        for port in ports:
            defaults = (1, None, config["sliding_window"] if port.name in sliding else 0, head)
            shape = [
                size if isinstance(size, int) else other for size, other in zip(port.shape, defaults, strict=False)
            ]
            caches.append(np.zeros(shape, port.dtype))
    return feed | {port.name: cache for port, cache in zip(ports, caches, strict=True)}


@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in SHARED.glob("exports/*/expected.json")) or ["none"]
)
def test_exports_match_onnxruntime(shared, name):
    """A prompt longer than the windows, then one more token."""
    folder = shared / "exports" / name
    case = json.loads((folder / "expected.json").read_text())["cases"][2]
    fn, weights = trace(folder / "model.onnx")
    graph, model = load_graph(folder / "model.onnx"), onnx.load(folder / "model.onnx")
    for attribute in (a for node in model.graph.node for a in node.attribute if a.name == "accuracy_level"):
        attribute.i = 0  # or onnxruntime rounds the activations to int8
    start, caches = 0, None
    for ids, token in zip((case["prompt_ids"], case["new_ids"][:1]), case["new_ids"], strict=False):
        feed = decoder_inputs(graph, folder, ids, start, caches)
        actual, expected = jax.device_get(quick_jit(fn)(weights, feed)), run_onnxruntime(model, feed)
        assert_close(actual, expected, 0.05 if actual["logits"].dtype == np.float16 else 2e-4)
        assert actual["logits"][0, -1].argmax() == token
        start, caches = start + len(ids), [actual[port.name] for port in graph.outputs if port.name != "logits"]


@pytest.mark.parametrize("name", ["llama-builder-fp32", "llama-mobius"])
def test_the_gradient_of_a_decoder_equals_a_finite_difference(shared, name):
    folder = shared / "exports" / name
    fn, weights = trace(folder / "model.onnx")
    feed = decoder_inputs(load_graph(folder / "model.onnx"), folder, [5, 6, 7], 0, None)
    direction = {key: normal(*x.shape, seed=i) for i, (key, x) in enumerate(weights.items())}

    @quick_jit
    @jax.value_and_grad
    def along_direction(step):
        return fn(jax.tree.map(lambda w, d: w + step * d, weights, direction), feed)["logits"][0, -1, 9]

    (below, _), (_, slope), (above, _) = (along_direction(step) for step in (-1e-4, 0.0, 1e-4))
    np.testing.assert_allclose(slope, (above - below) / 2e-4, rtol=0.01)
