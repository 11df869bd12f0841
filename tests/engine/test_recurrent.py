"""Models with a recurrent state through the whole engine, against onnxruntime's pass over the same tokens."""

import json

import numpy as np
import pytest

from accel import LLM, SamplingParams, advance
from accel.convert import convert
from accel.errors import RequestError
from tests.convert.checkpoints import onnxruntime_logits
from tests.engine.checks import greedy, random_prompts

SHAPE = {"model_type": "qwen3_5_text", "vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "head_dim": 32}
SHAPE |= {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128}
SHAPE |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
HYBRID = SHAPE | {"full_attention_interval": 2}
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "page_size": 4, "num_pages": 24, "max_model_len": 64}


def converted(folder, shape):
    (folder / "shape.json").write_text(json.dumps(shape))
    return convert(folder / "shape.json", folder / "model")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("hybrid"), HYBRID)


@pytest.fixture(scope="module")
def shared_llm(folder):
    return LLM(folder, **SIZES)


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    return shared_llm


def logprobs(folder, tokens):
    logits = onnxruntime_logits(folder, tokens, decoded=0)
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def assert_right(folder, results):
    """The log-probability of every token, which any slip in a state would move."""
    for result in results:
        for output in result.outputs:
            rows = logprobs(folder, result.prompt_token_ids + output.token_ids[:-1])[-len(output.token_ids) :]
            found = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
            np.testing.assert_allclose(found, rows[np.arange(len(rows)), output.token_ids], atol=3e-4)


def test_a_crowded_batch_with_preemption(folder, llm):
    results = llm.generate(random_prompts(0, [1, 30, 9, 17, 2, 25, 12]), greedy(24, logprobs=0))
    assert llm._engine.model.path == "served" and llm.stats.preemptions > 0
    assert_right(folder, results)


def test_a_shared_prefix_is_computed_once(folder, llm):
    (shared,) = random_prompts(1, [24])
    prompts = [shared + own for own in random_prompts(2, [5, 1, 3, 6, 2, 4, 7, 1])]
    assert_right(folder, llm.generate(prompts, greedy(3, logprobs=0)))
    assert llm.stats.prefix_hit_tokens == 24 * 7
    assert_right(folder, llm.generate([[*shared, 5], [*shared[:22], 1, 2, 3]], greedy(3, logprobs=0)))
    assert llm.stats.prefix_hit_tokens == 24


def test_several_samples_of_a_prompt(folder, llm):
    params = SamplingParams(n=5, seed=3, max_tokens=5, ignore_eos=True, logprobs=0, temperature=2)
    (result,) = results = llm.generate(random_prompts(3, [18]), params)
    assert len({tuple(output.token_ids) for output in result.outputs}) > 1 and llm.stats.prefix_hit_tokens == 16 * 4
    assert_right(folder, results)


def test_scoring(folder, llm):
    context, other, *endings = random_prompts(4, [19, 3, 4, 1, 11])
    pairs = [*((context, ending) for ending in endings), (other, context), (context[:10], other)]
    for (first, second), scored in zip(pairs, llm.score(pairs), strict=True):
        rows = logprobs(folder, first + second[:-1])[-len(second) :]
        np.testing.assert_allclose(scored.token_logprobs, rows[np.arange(len(rows)), second], atol=3e-4)


def test_sequences_fork_rewind_and_reload(folder, llm, tmp_path):
    def assert_at(sequence, tokens):
        found = sequence.logits - np.logaddexp.reduce(sequence.logits)
        np.testing.assert_allclose(found, logprobs(folder, tokens)[-1], atol=3e-4)

    (tokens,) = random_prompts(6, [14])
    with llm.sequence(tokens) as parent, parent.fork() as child:
        advance(llm, {parent: [1, 2], child: [3]})
        assert_right(folder, llm.generate(random_prompts(7, [9] * 5), greedy(3, logprobs=0)))
        advance(llm, {parent: [4], child: [5]})
        assert_at(parent, [*tokens, 1, 2, 4])
        assert_at(child, [*tokens, 3, 5])
        parent.rewind(6)
        assert_at(parent, tokens[:-3])
        child.save(tmp_path / "state")
    with llm.sequence(load=tmp_path / "state") as loaded:
        loaded.append([6, 7])
        assert_at(loaded, [*tokens, 3, 5, 6, 7])


def test_speculation_is_refused_by_name(folder):
    with pytest.raises(RequestError, match="recurrent"):
        LLM(folder, **SIZES, speculative_config={"method": "ngram", "num_speculative_tokens": 2})


@pytest.mark.slow
def test_a_model_with_no_attention_at_all(tmp_path):
    folder = converted(tmp_path, SHAPE | {"num_hidden_layers": 2, "full_attention_interval": 9})
    llm = LLM(folder, **SIZES)
    assert llm._engine.model.path == "served"
    assert_right(folder, llm.generate(random_prompts(5, [1, 14, 9, 20, 3]), greedy(8, logprobs=0)))
