"""Requests that share a long prefix attend to it together, and get the tokens that onnxruntime gives each alone."""

import jax
import pytest

import accel_kernels
from accel import LLM, RequestError, Workflow
from tests.engine.checks import assert_greedy, greedy, random_prompts
from tests.tiny_models import Reference, tiny_model

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU's backends")


def with_shared_prefix(requests, seed=0):
    prefix, *endings = random_prompts(seed, [260, *range(1, requests + 1)])
    return [prefix + ending for ending in endings]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), window=(None, 20), eos=0, max_positions=320)


def test_a_cpu_forms_groups_by_default(folder, monkeypatch):
    seen, share = [], accel_kernels.share_prefixes

    def watched(batch):
        batch = share(batch)
        if batch.shared is not None:
            jax.debug.callback(lambda keys: seen.append(int((keys == 256).sum())), batch.shared.keys)
        return batch

    monkeypatch.setattr(accel_kernels, "share_prefixes", watched)
    prompts = with_shared_prefix(9) + with_shared_prefix(8, seed=1) + random_prompts(2, [300, 5])
    assert_greedy(Reference(folder), LLM(folder).generate(prompts, greedy(12)))
    assert max(seen) == 17


@pytest.mark.parametrize(
    ("options", "cause"), [({"deterministic": True}, "deterministic"), ({"backend": "xla"}, "the xla backend")]
)
def test_it_is_refused_where_it_cannot_run(folder, options, cause):
    with pytest.raises(RequestError, match=f"cascade_attention is not possible: .*{cause}"):
        LLM(folder, cascade_attention=True, **options)


def test_a_workflow_refuses_it_too_and_does_not_take_the_literal_path(shared):
    with pytest.raises(RequestError, match="cascade_attention is not possible"):
        Workflow(shared / "conformance" / "decoder-gqa", cascade_attention=True, deterministic=True)


def test_a_word_is_not_a_flag(folder):
    with pytest.raises(RequestError, match="cascade_attention must be True, False or None, not 'false'"):
        LLM(folder, cascade_attention="false")
