"""Every form of the step, executed on a GPU or on the mock driver, against onnxruntime.

On the mock, the waits, launches and copies of each form are also counted. Lower these bounds as they are earned.
"""

import jax
import numpy as np
import pytest

from accel import LLM, BeamSearchParams, SamplingParams, StructuredOutputsParams
from tests import mock_cuda
from tests.api.test_architectures import assert_expected_tokens
from tests.engine.checks import assert_greedy, greedy, ids, output_logits, random_prompts
from tests.engine.encoder_goldens import assert_golden_tokens, golden_cases
from tests.engine.test_cascade import with_shared_prefix
from tests.engine.test_not_finite import BAD, PREFIX, check_a_spoiled_prefix_is_not_reused, with_bad_token
from tests.engine.test_speculation import NGRAM
from tests.tiny_models import Reference, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")]
counted = pytest.mark.skipif(not mock_cuda.active(), reason="only the mock driver counts")

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "num_pages": 24}
# Above 64 rows there are steps for decode tokens alone, and prompts go to the prefill kernel.
LARGE = {"max_num_seqs": 72, "max_num_batched_tokens": 80, "num_pages": 200}
PROMPT = [5, 9, 3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), window=(None, 20), eos=0)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def llm(folder):
    llm = LLM(folder, **LARGE)
    assert llm._engine.model.backend == "triton"
    return llm


@pytest.fixture(scope="module")
def captured(folder):
    return LLM(folder, **SMALL, capture_loop=True)


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize(("requests", "rows"), [(1, 8), (17, 18), (33, 36), (70, 72)])
def test_each_budget_of_decode_tokens(llm, reference, requests, rows):
    assert_greedy(reference, llm.generate(random_prompts(requests, [1] * requests), greedy(2)))
    assert (llm.stats.steps, llm.stats.computed_rows) == (2, 2 * rows)


def test_prompts_in_chunks_beside_decode_tokens_and_past_a_window(llm, reference):
    prompts = random_prompts(0, [3, 70, 40])
    assert_greedy(reference, llm.generate(prompts, greedy(3)))
    assert llm.stats.computed_rows > 80
    assert_greedy(reference, llm.generate([prompts[1] + [7]], greedy(2)))
    assert llm.stats.prefix_hit_tokens == 64


@pytest.mark.parametrize(("length", "rows"), [(1, 8), (75, 80)])
def test_penalties_bias_and_log_probabilities_have_the_small_budgets_too(llm, reference, length, rows):
    params = greedy(2, repetition_penalty=1.5, logit_bias={7: 4.0}, logprobs=2)
    (result,) = llm.generate(random_prompts(1, [length]), params)
    assert llm.stats.computed_rows == rows + 8
    output = result.outputs[0]
    for step, logits in enumerate(output_logits(reference, result)):
        found, expected = output.logprobs[step], log_softmax(logits)
        assert found.keys() == {output.token_ids[step], *np.argsort(-logits)[:2]}
        np.testing.assert_allclose([entry.logprob for entry in found.values()], expected[list(found)], atol=1e-4)
        logits[7] += 4
        seen = np.unique(result.prompt_token_ids + output.token_ids[:step])
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.5, logits[seen] * 1.5)
        assert output.token_ids[step] == logits.argmax()


def test_seeded_samples_are_those_of_the_cpu(llm, folder):
    filters = [{}, {"top_k": 5}, {"top_p": 0.8}, {"top_k": 40, "top_p": 0.9, "min_p": 0.02}]
    params = [SamplingParams(max_tokens=3, temperature=3, seed=seed, **some) for seed, some in enumerate(filters)]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = ids(LLM(folder, backend="xla", **SMALL).generate([PROMPT] * 4, params))
    assert ids(llm.generate([PROMPT] * 4, params)) == expected
    assert len(set(map(tuple, expected))) > 1


def test_a_constraint_alone_and_after_a_thinking_budget(tiny):
    pytest.importorskip("outlines_core")
    params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    llm = LLM(tiny, **SMALL)
    (result,) = llm.generate("Well?", params)
    assert result.outputs[0].text in ("yes", "no")

    params = SamplingParams(temperature=0, thinking_token_budget=2, structured_outputs={"choice": ["y", "n"]})
    template = "{{ messages[0].content }}<think>"
    output = llm.chat([{"role": "user", "content": "Well?"}], params, chat_template=template)[0].outputs[0]
    assert llm.get_tokenizer().decode(output.token_ids[2:]).startswith("</think>")
    assert output.text in ("y", "n")


def test_scoring(llm, reference):
    context, *choices = random_prompts(2, [21, 3, 4])
    for choice, scored in zip(choices, llm.score([(context, choice) for choice in choices]), strict=True):
        expected = log_softmax(reference(context + choice[:-1])[0][len(context) - 1 :])
        np.testing.assert_allclose(scored.token_logprobs, expected[np.arange(len(choice)), choice], atol=1e-4)


def test_labels_and_beams(llm, reference):
    expected = log_softmax(reference(PROMPT)[0])[-1]
    (result,) = llm.label(PROMPT, ["t4", "t7"])
    assert result.probabilities["t4"] == pytest.approx(1 / (1 + np.exp(expected[7] - expected[4])), rel=1e-3)
    (output,) = llm.beam_search(PROMPT, BeamSearchParams(2, 2, ignore_eos=True))
    for beam in output.sequences:
        rows = log_softmax(reference(beam.tokens[:-1])[0])[-2:]
        assert beam.cum_logprob == pytest.approx(rows[[0, 1], beam.tokens[-2:]].sum(), abs=1e-3)
    assert len({tuple(beam.tokens) for beam in output.sequences}) == 2


def test_a_sequence_its_fork_and_its_file(llm, reference, tmp_path):
    with llm.sequence(PROMPT) as sequence, sequence.fork() as fork:
        np.testing.assert_allclose(fork.append(8), reference([*PROMPT, 8])[0][-1], atol=1e-4)
        sequence.save(tmp_path / "saved")
    with llm.sequence(load=tmp_path / "saved") as loaded:
        np.testing.assert_allclose(loaded.append(4), reference([*PROMPT, 4])[0][-1], atol=1e-4)


def test_preemption(folder, reference):
    llm = LLM(folder, **SMALL | {"num_pages": 4}, page_size=4)
    assert_greedy(reference, llm.generate(random_prompts(3, [3, 3]), greedy(9)))
    assert llm.stats.preemptions


def test_a_row_that_is_not_finite_spoils_no_shared_page(tmp_path):
    folder = with_bad_token(tmp_path)
    llm = LLM(folder, **LARGE, page_size=4, deterministic=True)  # this attention takes a prompt in tiles
    check_a_spoiled_prefix_is_not_reused(llm, Reference(folder))
    bad, good = llm.score([(PREFIX, [BAD, 3]), (PREFIX, [1, 2])])
    assert "not finite" in bad.error and good.error is None


def test_a_captured_loop_runs_again_and_again(captured, reference):
    for params in (greedy(3), greedy(3), greedy(3, logprobs=2)):  # XLA runs it once, then records it, then updates it
        assert_greedy(reference, captured.generate(random_prompts(4, [2, 11, 1, 3, 2]), params))


@pytest.mark.parametrize(("dtype", "quantised", "rounding"), [("bfloat16", False, 2**-8), ("float16", True, 2**-11)])
def test_16_bit_products(tmp_path, dtype, quantised, rounding):
    folder = tiny_model(tmp_path, head_size=64, quantised=quantised)
    (result,) = LLM(folder, **SMALL, dtype=dtype).generate([list(range(1, 12))], greedy(3, logprobs=0))
    tokens, logits = result.outputs[0].token_ids, output_logits(Reference(folder), result)
    found = [entry[token].logprob for entry, token in zip(result.outputs[0].logprobs, tokens, strict=True)]
    tolerance = 4 * rounding * np.abs(logits).max()  # a few roundings of the largest logit
    np.testing.assert_allclose(found, log_softmax(logits)[np.arange(3), tokens], atol=tolerance)
    assert (logits.max(-1) - logits[np.arange(3), tokens]).max() < tolerance


@pytest.mark.parametrize("cache", ["fp8", "int8"])
def test_an_eight_bit_cache_gives_what_it_does_on_a_cpu(tmp_path, cache):
    folder, params = tiny_model(tmp_path, head_size=32, layers=1), greedy(3, logprobs=0)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = LLM(folder, backend="xla", kv_cache_dtype=cache, **SMALL).generate([PROMPT], params)[0].outputs[0]
    found = LLM(folder, kv_cache_dtype=cache, **SMALL).generate([PROMPT], params)[0].outputs[0]
    assert found.token_ids == expected.token_ids
    assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-4)


def test_cascade_attention(tmp_path):
    folder = tiny_model(tmp_path, layers=1, max_positions=272)
    llm = LLM(folder, cascade_attention=True, max_num_seqs=8, max_num_batched_tokens=128, num_pages=80)
    assert_greedy(Reference(folder), llm.generate(with_shared_prefix(8), greedy(3)))


@pytest.mark.parametrize("drafts", [False, True], ids=["lookup", "draft"])
def test_speculation(folder, reference, drafts):
    llm = LLM(folder, **SMALL, speculative_config={"model": folder, "num_speculative_tokens": 2} if drafts else NGRAM)
    assert_greedy(reference, llm.generate([PROMPT * 2], greedy(6)))
    assert llm.stats.guessed_tokens
    assert not drafts or llm.stats.accepted_tokens == llm.stats.guessed_tokens

    def waits_beside_steps(tokens):
        mock_cuda.counts()
        llm.generate([PROMPT * 2], greedy(tokens))
        return mock_cuda.counts().host_waits - llm.stats.steps

    if mock_cuda.active():  # one call in three has one wait more, whatever its length and with no guesses too
        assert min(map(waits_beside_steps, (12, 12))) == min(map(waits_beside_steps, (6, 6))), "a step waits once"


def cost(llm, **settings):
    """What the driver is asked for one more step, and for a call of one step, once XLA has recorded its graphs."""

    def run(tokens):
        mock_cuda.counts()
        llm.generate([PROMPT], greedy(tokens, **settings))
        counts = mock_cuda.counts()
        kernels = counts.triton_kernels.total() + counts.xla_kernels.total() + counts.gemms
        launches = counts.host_launches + counts.graph_launches
        copies = counts.copies_to_device + counts.copies_to_host + counts.copies_on_device
        return np.array([counts.host_waits, launches, kernels, copies])

    run(2), run(2)
    short, long = run(2), run(4)
    step = (long - short) / 2
    names = "waits", "launches", "kernels", "copies"
    return dict(zip(names, step.tolist(), strict=True)), dict(zip(names, (short - step).tolist(), strict=True))


def assert_within(found, **most):
    assert all(found[name] <= bound for name, bound in most.items()), found


@counted
def test_the_cost_of_a_plain_step(llm):
    step, call = cost(llm)
    assert_within(step, waits=1, launches=2, kernels=54, copies=9)
    assert_within(call, waits=16, launches=26, kernels=220, copies=70)


@counted
def test_penalties_and_log_probabilities_add_nothing_to_it(llm):
    assert cost(llm, repetition_penalty=1.1, frequency_penalty=0.1, logprobs=20)[0] == cost(llm)[0]


@counted
def test_a_captured_loop_is_one_launch_and_never_waits(captured):
    step, call = cost(captured)
    assert_within(step, waits=0, launches=0)
    assert_within(call, waits=0, launches=1)


@pytest.mark.parametrize("name", ["deepseek3-dynamo", "lora-checkpoint", "qwen35-builder-fp32"])
def test_experts_latents_adapters_and_recurrent_state(shared, name):
    """With fewer slots, the idle threads of XLA's own scatter read past its indices, and the mock reports them."""
    assert_expected_tokens(shared / "architectures" / name, max_num_seqs=8)


@pytest.mark.parametrize("name", ["whisper-builder", "t5-optimum", "qwen2.5-vl-mobius"])
def test_an_encoder_beside_the_loop(shared, name):
    folder = shared / "encoders" / name
    llm = LLM(folder, max_num_seqs=2, max_num_batched_tokens=16, max_model_len=128, num_pages=24, num_memory_pages=200)
    cases = golden_cases(folder)
    assert_golden_tokens(llm, cases[::3] if "audio" in cases[0] else cases[1:4], tokens=3)  # one clip: it is slow here
