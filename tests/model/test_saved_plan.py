"""A plan is plain data: it holds no weight, and can be saved and loaded."""

import pickle

import pytest

from accel.api import loading
from accel.errors import PackageError
from accel.options import EngineOptions
from accel.package import find_decoder
from tests.model.graphs import assert_matches, decoder, grouped
from tests.tiny_models import save


def saved_plan(folder, graph):
    package = loading.open_model(save(graph, folder / "model.onnx", external=True))
    return pickle.dumps(loading.plan(package, find_decoder(package), EngineOptions(), dense=False))


def test_a_loaded_plan_gives_onnxruntimes_logits(tmp_path):
    graph = decoder(grouped, layers=3)
    (head,) = [tensor.raw_data for tensor in graph.graph.initializer if tensor.name == "head"]
    saved = saved_plan(tmp_path, graph)
    assert head[:64] not in saved
    assert_matches(pickle.loads(saved), decoder(grouped, layers=3))


def test_a_plan_is_not_loaded_over_other_weights(tmp_path):
    saved = saved_plan(tmp_path, decoder(grouped))
    (data,) = [path for path in tmp_path.iterdir() if path.name != "model.onnx"]
    data.write_bytes(data.read_bytes()[::-1])
    with pytest.raises(PackageError, match="changed after the model was opened"):
        pickle.loads(saved)
