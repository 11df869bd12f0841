"""A warm start neither probes nor traces, and any change that could matter makes it a cold one."""

import json
import logging
import os
import shutil
from types import SimpleNamespace

import jax
import pytest

from accel import LLM, cache
from accel.cache import keys, plans
from accel.cache.keys import key_of
from accel.engine import Engine, saved_loop
from accel.engine.compile import CACHE_THRESHOLD
from accel.model import plan
from accel_kernels import compile_for, settings
from accel_kernels.backend import on_cpu
from tests.engine.checks import assert_greedy, greedy
from tests.tiny_models import Reference, tiny_model

SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "page_size": 8, "num_pages": 8}


@pytest.fixture
def calls(monkeypatch):
    """Turns the cache of plans on, and counts probes and traces."""
    counts = SimpleNamespace(probes=0, traces=0)

    def counted(name, function):
        def call(*arguments):
            setattr(counts, name, getattr(counts, name) + 1)
            return function(*arguments)

        return call

    monkeypatch.setattr(keys, "key_of", key_of)
    monkeypatch.setattr(plan, "read_tape", counted("probes", plan.read_tape))
    monkeypatch.setattr(Engine, "_lower", counted("traces", Engine._lower))
    return counts


def run(folder, **options):
    llm = LLM(folder, **SIZES | options)
    assert_greedy(Reference(folder), llm.generate([[1, 2, 3]], greedy(5)))
    return llm


def entries_of(llm):
    engine = llm._engine
    with jax.enable_x64(False):
        return [plans._path(key) for key in (engine.model.key, key_of("loop", engine._identity, engine.sizes))]


@pytest.fixture
def jax_keeps_every_program():
    before = jax.config.values[CACHE_THRESHOLD]
    jax.config.update(CACHE_THRESHOLD, 0)
    yield
    jax.config.update(CACHE_THRESHOLD, before)


def test_a_warm_start_and_damaged_entries(tmp_path, calls, caplog, jax_keeps_every_program):
    folder = tiny_model(tmp_path, vocab=101)  # a program that no other test has put in JAX's cache
    paths = entries_of(run(folder))
    run(folder)
    assert (calls.probes, calls.traces) == (1, 1)
    assert set(paths) <= {entry.paths[0] for entry in cache.list_entries(cache.cache_folder())}
    head = (folder / "model.onnx").read_bytes()[-20_000:-19_936]
    assert head not in paths[0].read_bytes(), "weights are not copied into a plan"

    paths[0].write_bytes(paths[0].read_bytes()[:-9] + bytes(9))
    paths[1].write_bytes(paths[1].read_bytes()[:999])
    run(folder)  # JAX's own cache gives the program, on a CPU in a form that cannot be saved
    run(folder)
    run(folder)
    assert (calls.probes, calls.traces) == (2, 3 if on_cpu() else 2)
    assert caplog.text.count("is damaged") == 2


def test_a_loop_that_jax_refuses_is_compiled_again(tmp_path, calls, caplog, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("another driver")

    folder = tiny_model(tmp_path)
    _, loop = entries_of(run(folder))
    monkeypatch.setattr(saved_loop.serialize_executable, "deserialize_and_load", refuse)
    run(folder)
    assert "another driver" in caplog.text and not loop.exists()


def test_other_weights_of_the_same_size_and_time(tmp_path, calls):
    folder = tiny_model(tmp_path)
    run(folder)
    status = (folder / "model.onnx").stat()
    tiny_model(tmp_path, seed=1)
    os.utime(folder / "model.onnx", ns=(status.st_atime_ns, status.st_mtime_ns))
    run(folder)
    assert (calls.probes, calls.traces) == (2, 2)


def loop_key(folder, **options):
    engine = LLM(folder, **SIZES | options)._engine
    return key_of("loop", engine._identity, engine.sizes)


def test_each_option_and_file_is_in_the_key(tmp_path, calls):
    folder = tiny_model(tmp_path / "model", quantised=True)
    drafts = [{"model": tiny_model(tmp_path / name), "num_speculative_tokens": 2} for name in "ab"]
    changes = [
        {},
        {"backend": "xla"},
        {"dtype": "bfloat16"},
        {"max_model_len": 32},
        {"max_num_seqs": 1},
        {"max_num_batched_tokens": 16},
        {"page_size": 4},
        {"num_pages": 9},
        {"deterministic": True},
        {"run_sampler_graph": True},
        {"kv_cache_dtype": "fp8"},
        {"activation_dtype": "int8"},
        {"cascade_attention": False},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        *({"speculative_config": draft} for draft in drafts),
    ]
    found = [loop_key(folder, **change) for change in changes]
    assert loop_key(folder, enable_prefix_caching=False) == found[0]
    tiny_model(tmp_path / "a", seed=1)
    found.append(loop_key(folder, speculative_config=drafts[0]))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 48}))
    found.append(loop_key(folder))
    assert len(set(found)) == len(found)


def test_the_surroundings_are_in_the_key(monkeypatch, tmp_path):
    found = [key_of()]
    assert key_of() == found[0]
    for change in (
        lambda: monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda: monkeypatch.setenv("CXX", "g++ -march=haswell"),
        lambda: monkeypatch.setattr(keys, "IMPORTED_SOURCE", "other"),
        lambda: monkeypatch.setattr(keys, "_processor", lambda: ["other"]),
        lambda: monkeypatch.setattr(keys.metadata, "version", lambda name: "0"),
        lambda: monkeypatch.setenv("ACCEL_KERNEL_SETTINGS", str(settings.save([], tmp_path / "settings.json"))),
    ):
        change()
        found.append(key_of())
    with jax.default_matmul_precision("highest"):
        found.append(key_of())
    with compile_for(90):
        found.append(key_of())
    assert len(set(found)) == len(found)


def test_nothing_is_kept_once_accels_source_has_changed(monkeypatch, tmp_path):
    source = shutil.copytree(keys.SOURCE_FOLDERS[0] / "cache", tmp_path / "source")
    monkeypatch.setattr(keys, "SOURCE_FOLDERS", [source])
    monkeypatch.setattr(keys, "IMPORTED_SOURCE", keys.source_digest())
    before, after = key_of(str(tmp_path), 1), key_of(str(tmp_path), 2)
    plans.keep(before, b"plan", [])
    (source / "keys.py").write_text("")
    plans.keep(after, b"plan", [])
    assert (plans.recall(before), plans.recall(after)) == (b"plan", None)


def test_a_warm_start_repeats_the_warnings(tmp_path, caplog):
    key = key_of(str(tmp_path))
    with plans.noting_warnings() as warnings:
        logging.getLogger("accel_kernels.launch").warning("a slower %s", "tile")
    plans.keep(key, b"", warnings)
    caplog.clear()
    assert plans.recall(key) == b""
    assert caplog.messages == ["a slower tile"]
