"""Encoders of audio and images against onnxruntime, and what is kept for a warm start and compiled for a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import TensorProto

from accel.bench import offline
from accel.cache.keys import key_of
from accel.engine import encoding
from accel.engine.compile import compiler_options
from accel.engine.encoding import EncoderRunner
from accel.errors import RequestError
from accel.model.encoder import plan as planning
from accel.model.encoder import plan_encoder
from accel.package.onnx_file import load_graph
from accel_kernels import compile_for
from tests.model import encoders as e
from tests.model.encoders import HIDDEN, assert_matches, media_model, plan, text_model, texts
from tests.offline_gpu import needs_cuda_plugin
from tests.tiny_models import save


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def frames(g):
    x = e.spelled_gelu(g, g.Conv("x", g.weight("one", HIDDEN, 5, 3), g.weight("one.bias", HIDDEN), pads=[1, 1]))
    x = g.Gelu(g.Conv(x, g.weight("two", HIDDEN, HIDDEN, 3), pads=[1, 1], strides=[2]))
    return g.Add(g.Transpose(x, perm=[0, 2, 1]), g.weight("positions", 20, HIDDEN))


def patches(g, x="x"):
    x = g.Conv(x, g.weight("patch", HIDDEN, 3, 4, 2), strides=[4, 2])
    return g.Transpose(g.Reshape(x, [0, HIDDEN, -1]), perm=[0, 2, 1])


def test_frames_whose_length_only_the_output_states():
    model = media_model(frames, {"x": (["b", 5, "frames"],)}, output=["b", 20, HIDDEN])
    planned = plan(model)
    assert planned.path == "packed"
    assert planned.backend != "native" or not e.operators(planned) & {"Conv", "Gelu", "Softmax"}
    assert_matches(model, planned, [{"x": x} for x in normal(5, 1, 5, 40)])


def test_tiles_with_a_head_that_joins_patches():
    model = media_model(patches, {"x": (["tiles", 3, 9, 8],)}, head=lambda g, x: g.Reshape(x, [0, -1, 2 * HIDDEN]))
    planned = plan(model)
    assert (planned.path, planned.widths) == ("packed", {"y": 2 * HIDDEN})
    assert_matches(model, planned, [{"x": normal(1, 3, 9, 8)}, {"x": normal(3, 3, 9, 8)}])
    with pytest.raises(RequestError, match=r"takes the shape \['tiles', 3, 9, 8\], not \[1, 3, 8, 8\]"):
        list(EncoderRunner(planned).run([{"x": normal(1, 3, 8, 8)}]))


def test_a_mask_that_hides_something_is_obeyed_and_logged(caplog):
    def attention(g, x):
        return e.spelled(g, x, lambda g, scores: g.Where("patch_mask", scores, -1e9))

    model = media_model(patches, {"x": ([1, 3, 8, 4],), "patch_mask": ([1, 4], bool)}, attention)
    planned = plan(model)
    assert planned.path == "packed"
    masks = np.array([[[1, 1, 1, 1]], [[1, 0, 1, 0]]], bool)
    assert_matches(model, planned, [{"x": normal(1, 3, 8, 4), "patch_mask": mask} for mask in masks])
    assert "an item runs as written" in caplog.text


def test_shapes_that_come_from_values_share_one_copy_of_the_weights(monkeypatch):
    def stem(g):
        kept = g.Compress("x", g.Cast(g.ReduceMax(g.Abs("x"), [1, 2, 3], keepdims=0), to=TensorProto.BOOL), axis=0)
        return g.Slice(patches(g, kept), [0], "count", [1])

    model = media_model(stem, {"x": (["n", 3, 8, 8],), "count": ([1], np.int64)}, output=["n", "m", HIDDEN])
    planned = plan(model)
    assert planned.path == "as written"
    monkeypatch.setattr(encoding, "KEPT_FORMS", 2)
    images = normal(2, 3, 8, 8)
    items = [{"x": images, "count": np.array([3])}, {"x": np.stack([0 * images[0], images[1]]), "count": np.array([8])}]
    runner = EncoderRunner(planned)
    assert_matches(model, planned, [*items, items[0] | {"count": np.array([5])}], runner=runner)
    first, second = (loaded.weights for loaded in runner._forms.values())
    assert all(first[name] is second[name] for name in first)


def test_a_warm_start_neither_plans_nor_traces(tmp_path, monkeypatch):
    path = save(text_model(), tmp_path / "model.onnx", external=True)
    monkeypatch.setattr("accel.cache.keys.key_of", key_of)

    def start():
        planned = plan_encoder(load_graph(path), {"y": 1}, max_len=32, backend="auto", identity=str(path))
        assert_matches(path, planned, texts(3, 8))

    start()
    start()  # a program that came from JAX's own cache is kept by the next start
    monkeypatch.delattr(planning, "run_probe")
    monkeypatch.delattr(encoding, "lower_call")
    start()


@needs_cuda_plugin
@pytest.mark.lowering
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_packed_program_compiles_for_an_h100(dtype):
    with compile_for(90):
        planned = plan(text_model(), dtype=jnp.dtype(dtype))
        (call,) = planned.calls(texts(*[40] * 10), lambda: False)

    def encode(weights, arrays):
        return planned.forward(planned.program(None), call.size, weights, arrays)

    arguments = planned.weight_shapes(), jax.eval_shape(lambda: call.arrays)
    compiled, listing = offline.compile_for_h100(encode, arguments, options=compiler_options(planned))
    assert (planned.backend, call.size) == ("triton", 2048)
    assert compiled.as_text().count('"triton_kernel_call_ffi"') == 1
    assert not {"kWhile", "kConditional"} & set(offline.thunk_kinds(listing))


SHARED = {
    "bert-rerank-optimum/model.onnx": (None, texts(1, 9, 20)),
    "t5-optimum/encoder_model.onnx": (1, texts(1, 9, 50)),
    "whisper-builder/encoder.onnx": (-2, [{"audio_features": normal(1, 80, 3000)}]),
    "gemma3-vision-mobius/vision_encoder/model.onnx": (0, [{"pixel_values": normal(1, 3, 48, 48)}]),
    "qwen2.5-vl-mobius/vision_encoder/model.onnx": (
        0,
        [{"pixel_values": normal(80, 96), "image_grid_thw": np.array([[1, 10, 8]])}],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARED)
def test_exported_graphs(shared, name):
    path, (axis, items) = shared / "encoders" / name, SHARED[name]
    graph = load_graph(path)
    planned = plan_encoder(graph, {port.name: axis for port in graph.outputs}, max_len=64, backend="auto")
    assert planned.path == ("as written" if "qwen" in name else "packed")
    assert_matches(path, planned, items)
