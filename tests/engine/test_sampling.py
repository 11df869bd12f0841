"""Per-request settings, against NumPy over onnxruntime's logits."""

import numpy as np
import pytest

from accel import LLM, SamplingParams
from accel.engine import engine as host
from tests.conftest import TINY_OPTIONS, USUAL_GENERATOR
from tests.engine.checks import greedy, ids, output_logits, random_prompts
from tests.tiny_models import Reference

PRODUCTION = {"xla_backend_optimization_level": 3} | USUAL_GENERATOR  # as outside the tests: vectorised and fused


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": -2.0},
        {"frequency_penalty": 1.5, "presence_penalty": -2.0},
        {"logit_bias": {7: 9.0, 11: 8.0}, "repetition_penalty": 0.8, "frequency_penalty": 2.0},
    ],
)
def test_penalties_and_bias(tiny_llm, reference, options):
    prompts = random_prompts(0, [290, 5, 12], vocab=320)  # the first is longer than a block of history
    *results, plain = tiny_llm.generate(prompts, [greedy(40, **options)] * 2 + [greedy(40)])
    assert plain.outputs[0].token_ids == reference.generate(prompts[2], 40)[0]
    changed = False
    for result in results:
        tokens = result.outputs[0].token_ids
        for step, logits in enumerate(output_logits(reference, result)):
            changed |= logits.argmax() != tokens[step]
            for token, bias in options.get("logit_bias", {}).items():
                logits[token] += bias
            seen, penalty = np.unique(result.prompt_token_ids + tokens[:step]), options.get("repetition_penalty", 1)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
            counts = np.bincount(tokens[:step], minlength=len(logits))
            logits -= options.get("frequency_penalty", 0) * counts + options.get("presence_penalty", 0) * (counts > 0)
            assert logits.argmax() == tokens[step]
    assert changed


def test_log_probabilities(tiny_llm, reference):
    params = [SamplingParams(seed=1, temperature=3, logprobs=n, ignore_eos=True, max_tokens=6) for n in (20, 0, None)]
    top, chosen, none = tiny_llm.generate([[4, 5, 6]] * 3, params)
    logits = output_logits(reference, top).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    tokens = top.outputs[0].token_ids
    for row, token, found in zip(expected, tokens, top.outputs[0].logprobs, strict=True):
        order = np.argsort(-row).tolist()
        assert list(found) == list(dict.fromkeys([token, *order[:20]]))
        assert [entry.rank for entry in found.values()] == [order.index(key) + 1 for key in found]
        np.testing.assert_allclose([entry.logprob for entry in found.values()], row[list(found)], atol=1e-4)
    assert top.outputs[0].cumulative_logprob == pytest.approx(expected[np.arange(6), tokens].sum(), abs=1e-3)
    assert [list(entry) for entry in chosen.outputs[0].logprobs] == [[token] for token in tokens]
    assert none.outputs[0].logprobs is None


def test_samples_follow_the_filtered_distribution(tiny_llm, reference):
    logits = reference([9, 8])[0][-1].astype(np.float64) / 4
    best = np.argsort(-logits)[:5]
    expected = np.exp(logits[best]) / np.exp(logits[best]).sum()
    (result,) = tiny_llm.generate([[9, 8]], SamplingParams(n=2000, seed=0, temperature=4, top_k=5, max_tokens=1))
    counts = np.bincount([output.token_ids[0] for output in result.outputs], minlength=320)[best]
    assert counts.sum() == 2000
    assert ((counts - 2000 * expected) ** 2 / (2000 * expected)).sum() < 18.5  # chi-squared, 4 degrees, p = 0.001


@pytest.mark.parametrize("caching", [True, False])
def test_n_samples_differ_repeat_and_share_their_prompt(tiny, tiny_llm, caching):
    llm = tiny_llm if caching else LLM(tiny, enable_prefix_caching=False, **TINY_OPTIONS)
    llm.reset_prefix_cache()
    prompt, params = list(range(3, 36)), SamplingParams(n=4, seed=1, temperature=2, ignore_eos=True)
    (first,) = llm.generate([prompt], params)
    assert llm.stats.prefix_hit_tokens == 3 * 32
    assert len({tuple(output.token_ids) for output in first.outputs}) == 4
    assert llm.generate([prompt], params)[0].outputs == first.outputs
    assert llm.stats.prefix_hit_tokens == (4 if caching else 3) * 32


def test_stop_ids_and_min_tokens(tiny_llm, reference):
    tokens = reference.generate([3, 4], 12)[0]
    stop = next(token for index, token in enumerate(tokens) if index > 2 and token not in tokens[:index])
    end = tokens.index(stop) + 1
    settings = {"stop_token_ids": [stop]}
    results = tiny_llm.generate([[3, 4]] * 2, [greedy(12, **settings), greedy(12, min_tokens=end, **settings)])
    stopped, delayed = (result.outputs[0] for result in results)
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (tokens[:end], "stop", stop)
    assert delayed.token_ids[: end - 1] == tokens[: end - 1]
    assert delayed.token_ids[end - 1] == np.argsort(reference([3, 4, *tokens[: end - 1]])[0][-1])[-2]


def test_eos_ends_a_request_unless_ignored(tiny_llm):
    eos = tiny_llm.get_tokenizer().eos_token_id
    params = [SamplingParams(logit_bias={eos: 100}, max_tokens=3, ignore_eos=ignore) for ignore in (False, True)]
    ended, ignored = (result.outputs[0] for result in tiny_llm.generate([[5]] * 2, params))
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == ([eos], "", "stop", None)
    assert (ignored.token_ids, ignored.finish_reason) == ([eos] * 3, "length")


def test_everything_ends_at_a_stop_string_within_a_device_call(tiny_llm):
    letters = tiny_llm.get_tokenizer().convert_tokens_to_ids(list("abcdef"))
    bias = {token: 100.0 - rank for rank, token in enumerate(letters)}
    settings = {"logit_bias": bias, "frequency_penalty": 2, "logprobs": 0}
    (whole,) = tiny_llm.generate(["x"], greedy(40, **settings))
    text = whole.outputs[0].text
    stop = next(text[end - 2 : end] for end in range(3, 15) if text.find(text[end - 2 : end]) == end - 2)
    end = text.find(stop) + 2
    cut, other = tiny_llm.generate(["x", "x"], [greedy(400, stop=stop, **settings), greedy(40, **settings)])
    output = cut.outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == (text[: end - 2], "stop", stop)
    assert output.token_ids == whole.outputs[0].token_ids[:end]
    assert output.logprobs == whole.outputs[0].logprobs[:end]
    assert other.outputs == whole.outputs
    assert tiny_llm.stats.sampled_rows <= 40 + host.STOP_STRING_STEPS  # the device was told to drop it


def test_deterministic_results_are_bit_identical(tiny):
    tiny_llm = LLM(tiny, **TINY_OPTIONS | {"max_num_batched_tokens": 16, "max_num_seqs": 8})
    tiny_llm._engine.compiler_options |= PRODUCTION
    (stem,) = random_prompts(1, [70], vocab=320)
    prompts = [
        stem[:length] + tail for length, tail in zip(range(0, 70, 7), random_prompts(2, range(1, 11)), strict=True)
    ]
    params = [SamplingParams(seed=seed, max_tokens=9 + seed, logprobs=2, ignore_eos=True) for seed in range(10)]
    alone = []
    for prompt, own in zip(prompts, params, strict=True):
        tiny_llm.reset_prefix_cache()
        alone += tiny_llm.generate([prompt], own)[0].outputs
    assert [result.outputs[0] for result in tiny_llm.generate(prompts, params)] == alone
    assert tiny_llm.stats.prefix_hit_tokens > 0
    assert [result.outputs[0] for result in tiny_llm.generate(prompts[::-1], params[::-1])] == alone[::-1]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_the_model_still_works_after_an_interruption(tiny_llm, failure):
    expected = ids(tiny_llm.generate([[1] * 20], greedy(9)))

    def prompts():
        yield from random_prompts(3, [30] * 3000)
        raise failure

    with pytest.raises(failure):
        list(tiny_llm.stream(prompts(), greedy(1)))
    assert ids(tiny_llm.generate([[1] * 20], greedy(9))) == expected


def test_the_model_still_works_after_a_device_error(tiny_llm, monkeypatch):
    expected, engine = ids(tiny_llm.generate([[1] * 20], greedy(9))), tiny_llm._engine
    compiled = engine._compiled

    def fail(*arguments):
        compiled(*arguments)  # the state is donated, and gone
        raise RuntimeError("device error")

    with monkeypatch.context() as patch:
        patch.setattr(engine, "_compiled", fail)
        with pytest.raises(RuntimeError, match="device error"):
            tiny_llm.generate([[1] * 20], greedy(9))
    assert ids(tiny_llm.generate([[1] * 20], greedy(9))) == expected
