"""Weights are those that were loaded, or the call stops clearly, whatever happens to the model's files meanwhile."""

import os
import shutil

import jax
import numpy as np
import pytest

import accel
from accel import LLM, PackageError, SamplingParams, Workflow
from accel.api import loading
from accel.api.inspection import inspect_package
from accel.convert import convert
from accel.options import EngineOptions
from accel.package import find_decoder, onnx_file, stored
from accel.package.identity import check_same_model, model_fingerprint, model_identity
from tests.conftest import TINY_OPTIONS
from tests.model import graphs
from tests.model.test_faults import WITH_ALIBI
from tests.tiny_models import Reference, reference_generate, reference_logits, save

PROMPT = [5, 6, 7, 8]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
CHANGED = r"model.onnx.data changed after the model was opened"


def overwrite(path):
    """Other bytes in place, with the file's times put back."""
    status = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


def replace_by_rename(path):
    path.with_name("new").write_bytes(bytes(path.stat().st_size))
    path.with_name("new").replace(path)


@pytest.fixture
def data(tiny, tmp_path):
    """The data file of a copy of the tiny package."""
    return shutil.copytree(tiny, tmp_path / "copy") / "model.onnx.data"


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a data file."""
    sizes, read = [], stored.DataFile.read
    monkeypatch.setattr(stored.DataFile, "read", lambda file, at, size: sizes.append(size) or read(file, at, size))
    return sizes


def test_a_job_keeps_its_loaded_weights_and_a_second_load_stops(tiny, data):
    llm = LLM(data.parent, **TINY_OPTIONS)
    results = llm.stream([PROMPT] * 40, GREEDY)
    found = [next(results)]
    overwrite(data)
    found += [next(results) for _ in range(20)]
    truncate(data)
    found += results
    assert [result.outputs[0].token_ids for result in found] == [reference_generate(tiny, PROMPT, 6)] * 40
    with pytest.raises(PackageError, match=CHANGED):
        model_fingerprint(llm._package)
    if llm._engine.model.backend == "native":  # elsewhere it shares the loaded weights
        with pytest.raises(PackageError, match=CHANGED):
            accel.functional(llm)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_change_before_the_first_load_stops_it(data, change):
    llm = LLM(data.parent, **TINY_OPTIONS)
    change(data)
    with pytest.raises(PackageError, match=CHANGED):
        _ = llm._engine.weights


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_change_in_the_middle_of_a_read_stops_it(data, monkeypatch, change):
    fill = stored.DataFile._fill
    monkeypatch.setattr(stored.DataFile, "_fill", lambda *arguments: change(data) or fill(*arguments))
    with pytest.raises(PackageError, match=CHANGED):
        accel.trace(data.with_name("model.onnx"))


@pytest.mark.parametrize("change", [replace_by_rename, os.remove])
def test_a_file_that_is_replaced_or_deleted_still_gives_the_weights_that_were_opened(tiny, data, change):
    package = LLM(data.parent, **TINY_OPTIONS)._package
    change(data)
    assert model_fingerprint(package) == model_fingerprint(loading.open_model(tiny))


@pytest.mark.parametrize("path", ["served", "dense"])
def test_weights_that_need_no_packing_are_copies_too(tmp_path, path):
    graph = graphs.decoder(WITH_ALIBI) if path == "dense" else graphs.decoder()
    head = next(tensor for tensor in graph.graph.initializer if tensor.name == "head")
    package = loading.open_model(save(graph, tmp_path / "model.onnx", external=True))
    options = EngineOptions(backend="xla", max_model_len=32)
    model = loading.plan(package, find_decoder(package), options)
    weights = model.load_weights()
    overwrite(tmp_path / "model.onnx_data")
    assert (model.path, np.asarray(weights["head"]).tobytes()) == (path, head.raw_data)
    with pytest.raises(PackageError, match=CHANGED):
        model.load_weights()


def test_a_traced_model_keeps_its_weights(tiny, data):
    expected = accel.trace(tiny / "model.onnx")[1]
    forward, weights = accel.trace(data.with_name("model.onnx"))
    overwrite(data)
    assert all(np.array_equal(weights[name], array) for name, array in expected.items())
    truncate(data)
    logits = jax.jit(forward)(weights, Reference(tiny).feeds(PROMPT))["logits"][0]
    np.testing.assert_allclose(logits, reference_logits(tiny, PROMPT), atol=1e-4)


def test_a_literal_workflow_keeps_its_weights_or_stops(tiny, data):
    running, waiting = Workflow(data.parent), Workflow(data.parent)
    running({"request.input_ids": [PROMPT]})
    overwrite(data)
    logits = running({"request.input_ids": [PROMPT]})["logits"][0]
    np.testing.assert_allclose(logits, reference_logits(tiny, PROMPT), atol=1e-4)
    with pytest.raises(PackageError, match=CHANGED):
        waiting({"request.input_ids": [PROMPT]})


def test_a_graph_that_changes_while_it_is_opened_is_refused(data, monkeypatch):
    read = onnx_file.read_model
    monkeypatch.setattr(onnx_file, "read_model", lambda path: (read(path), overwrite(path))[0])
    with pytest.raises(PackageError, match=r"model.onnx changed after"):
        loading.open_model(data.parent).graph("decoder")


def test_a_model_is_checked_against_what_the_job_saw(tiny, data, reads):
    identity, again = model_identity(loading.open_model(data.parent)), LLM(data.parent, **TINY_OPTIONS)._package
    reads.clear()
    check_same_model(again, identity)
    assert not reads
    check_same_model(loading.open_model(tiny), identity)  # the same weights in other files, as on another machine
    overwrite(data)
    with pytest.raises(PackageError, match="weights changed while the job was starting"):
        check_same_model(loading.open_model(data.parent), identity)


def test_inspecting_reads_only_the_start_of_a_matrix(tmp_path, reads, monkeypatch):
    monkeypatch.setattr("accel.model.passes.precision.SCANNED", 256)
    package = loading.open_model(convert("tiny", tmp_path / "tiny", dtype="float32"))
    assert inspect_package(package, EngineOptions())["path"] == "served"
    assert max(reads) <= 4 * 1024
