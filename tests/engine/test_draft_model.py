"""A draft model's guesses leave the tokens those of plain decoding, and are right as often as it agrees."""
# ruff: noqa: F811

import json
import shutil

import pytest

from accel import LLM, AccelError, RequestError, Workflow
from accel.api import inspection, loading
from accel.cli.inspect import _lines
from accel.jobs.worker import engine_arguments
from accel.options import EngineOptions
from accel.speculation import read_speculation
from tests.engine.checks import assert_greedy, greedy, ids, random_prompts, watching
from tests.engine.test_speculation import PARAMS, PROMPTS, SIZES, assert_same, folder, plain  # noqa: F401
from tests.tiny_models import VOCAB, Reference, tiny_model


def drafted_by(model, guesses=3):
    return {"model": model, "num_speculative_tokens": guesses}


@pytest.fixture(scope="module")
def by_itself(folder):
    """Its draft is always right, so any guess that fails shows a fault in the draft's cache or draws."""
    return LLM(folder, speculative_config=drafted_by(folder), **SIZES)


def test_a_draft_that_equals_the_model_is_always_right(by_itself, plain):
    with watching(by_itself, 3):
        assert_same(by_itself.generate(PROMPTS, PARAMS), plain)
    assert by_itself.stats.preemptions
    assert by_itself.stats.accepted_tokens == by_itself.stats.guessed_tokens > 40


def test_a_cached_prefix_that_the_draft_never_saw(by_itself, folder):
    prompts = random_prompts(7, [13, 13, 13])
    by_itself.generate(prompts, greedy(1))
    assert not by_itself.stats.guessed_tokens
    assert_greedy(Reference(folder), by_itself.generate(prompts[:1], greedy(24)))
    stats = by_itself.stats
    assert stats.prefix_hit_tokens and stats.accepted_tokens == stats.guessed_tokens >= 14


def test_a_full_batch_guesses_nothing(by_itself):
    by_itself.generate([[1], [2], [3]], greedy(8))
    assert not by_itself.stats.guessed_tokens


@pytest.mark.parametrize("vocab", [VOCAB - 16, pytest.param(VOCAB + 16, marks=pytest.mark.slow)])
def test_an_unlike_draft(folder, plain, tmp_path, vocab):
    draft = tiny_model(tmp_path, "attention", layers=1, kv_heads=1, head_size=32, vocab=vocab, seed=1)
    llm = LLM(folder, speculative_config=json.dumps(drafted_by(str(draft), 2)), **SIZES)
    assert_same(llm.generate(PROMPTS, PARAMS), plain)
    assert llm.stats.accepted_tokens < llm.stats.guessed_tokens / 2


@pytest.mark.slow
def test_a_model_with_only_windows(tmp_path):
    model = tiny_model(tmp_path, window=6, layers=1)  # with one layer, no key depends on what has left the window
    llm = LLM(model, speculative_config=drafted_by(model), **SIZES)
    assert_greedy(Reference(model), llm.generate(random_prompts(1, [40, 3, 25]), [greedy(n) for n in (40, 9, 20)]))
    assert llm.stats.accepted_tokens == llm.stats.guessed_tokens > 20


def test_the_drafts_memory_is_counted(folder):
    package = loading.open_model(folder)
    alone, both = (
        inspection.inspect_package(package, EngineOptions(speculative_config=config, **SIZES))["memory"]
        for config in (None, drafted_by(folder))
    )
    assert both == {name: 2 * size for name, size in alone.items()}


def with_proposer(folder, model, **section):
    """A package of two copies of `model`, whose manifest says that one may draft for the other."""
    roles = {"roles": {"input_ids": "token_ids", "logits": "logits"}}
    components = {}
    for name in ("small", "large"):
        shutil.copy(model / "model.onnx", folder / f"{name}.onnx")
        components[name] = {"implementation": {"kind": "onnx", "artifact": f"{name}.onnx"}, "ports": roles}
    speculative = {"proposer": "small", "target": "large", "vocabulary": {"kind": "identical"}, "max_proposal_width": 3}
    manifest = {"pipeline": {"workflow": {"components": components, "steps": []}}, "speculative": speculative | section}
    (folder / "inference_metadata.yaml").write_text(json.dumps(manifest))
    return folder


@pytest.mark.slow
def test_a_manifests_proposer(folder, plain, tmp_path):
    llm = LLM(with_proposer(tmp_path, folder), speculative_config={"num_speculative_tokens": 3}, **SIZES)
    assert ids(llm.generate(PROMPTS[:1], greedy(40))) == ids(plain[:1])
    assert llm.stats.accepted_tokens == llm.stats.guessed_tokens > 20


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"max_proposal_width": 2}, "max_proposal_width is 2"),
        ({"vocabulary": {"kind": "mapped", "artifact": "ids.i64"}}, "'mapped'"),
        ({"port_bindings": {"target_hidden_context": "hidden"}}, "port_bindings"),
    ],
)
def test_a_proposer_that_is_refused(folder, tmp_path, section, message):
    with pytest.raises(AccelError, match=f"^speculative_config.*inference_metadata.yaml.*{message}"):
        LLM(with_proposer(tmp_path, folder, **section), speculative_config={"num_speculative_tokens": 3})


@pytest.mark.parametrize(
    ("target", "draft", "message"),
    [
        ({}, {"max_positions": 64}, "max_model_len is 256, but the limit is 64"),
        ({}, {"form": "primitives", "quirk": "alibi"}, "cannot be paged"),
        ({"window": 8}, {}, "further back than the 8 tokens"),
    ],
)
def test_a_draft_that_is_refused(tmp_path, target, draft, message):
    config = drafted_by(tiny_model(tmp_path / "draft", **draft))
    with pytest.raises(AccelError, match=f"^speculative_config: the draft model.*{message}"):
        LLM(tiny_model(tmp_path / "target", **target), speculative_config=config)


def test_settings_that_are_refused(folder, tiny):
    with pytest.raises(AccelError, match=r"its tokenizer in .* is not the model's"):
        LLM(folder, speculative_config=drafted_by(tiny))
    with pytest.raises(AccelError, match="no `speculative` section"):
        LLM(folder, speculative_config={"num_speculative_tokens": 3})
    with pytest.raises(AccelError, match="max_num_batched_tokens of at least 4, not 2"):
        LLM(folder, speculative_config=drafted_by(folder), max_num_batched_tokens=2)


def test_inspect_reports_it_and_int8_applies_to_it_with_no_warning(tmp_path, caplog):
    folder = tiny_model(tmp_path, quantised=True)
    config = {"model": str(folder), "num_speculative_tokens": 3}
    options = EngineOptions(speculative_config=config, activation_dtype="int8")
    report = inspection.inspect_package(loading.open_model(folder), options)
    assert report["speculation"] == {"method": "draft_model", "guesses": 3, "most_requests": 2, "model": str(folder)}
    assert report["activation_dtype"] == "int8" and "in float32" not in caplog.text
    assert f"most requests 2, model {folder}" in "\n".join(_lines(report)), "a path keeps its underscores"


def test_workers_elsewhere_get_its_whole_path(tmp_path, monkeypatch):
    (tmp_path / "small").mkdir()
    monkeypatch.chdir(tmp_path)
    sent = engine_arguments("hub/id", {"speculative_config": '{"model": "small", "num_speculative_tokens": 2}'})
    assert (sent["model"], read_speculation(sent["speculative_config"]).model) == ("hub/id", str(tmp_path / "small"))


def test_the_literal_path_refuses_to_speculate(shared):
    with pytest.raises(RequestError, match="speculative_config needs the served path"):
        Workflow(shared / "conformance" / "speculative", speculative_config={"num_speculative_tokens": 2})
