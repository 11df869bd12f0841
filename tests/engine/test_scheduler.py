"""Admission, allocation, preemption and the prefix cache, on engines of many sizes."""

import numpy as np
import pytest

from accel import LLM, RequestError, SamplingParams
from tests.engine.checks import assert_greedy, greedy, held_columns, ids, random_prompts, watching
from tests.tiny_models import Reference, tiny_model

LONGEST = 64  # prompt and output together


@pytest.mark.parametrize(
    ("window", "slots", "budget", "page_size", "pages"),
    [
        (None, 1, 1, 1, LONGEST - 1),  # the smallest pool that fits
        (None, 5, 7, 4, LONGEST // 4),  # and again, with requests to preempt
        (None, 6, 12, 2, 70),
        ((6, None), 3, 6, 4, LONGEST // 4),
        (5, 4, 4, 2, 7),  # a sliding group alone, in the smallest pool for any length
    ],
)
def test_any_sizes_give_the_reference_tokens(tmp_path, window, slots, budget, page_size, pages):
    folder = tiny_model(tmp_path, window=window)
    llm = LLM(folder, max_num_seqs=slots, max_num_batched_tokens=budget, page_size=page_size, num_pages=pages)
    reference, hits, preemptions = Reference(folder), 0, 0
    for seed in range(4):
        rng = np.random.default_rng(seed)
        stems = random_prompts(seed // 2, [24] * 3)  # shared within a call, and with the call before
        tails = random_prompts(10 + seed, rng.integers(1, 16, 30))
        prompts = [stems[rng.integers(3)][: rng.integers(25)] + tail for tail in tails]
        lengths = [int(rng.integers(1, LONGEST - len(prompt) + 1)) for prompt in prompts]
        lengths[0] = LONGEST - len(prompts[0])
        with watching(llm, steps=seed * 2 + 1) as states:
            results = llm.generate(prompts, [greedy(length) for length in lengths])
        assert [len(tokens) for tokens in ids(results)] == lengths
        assert_greedy(reference, results)
        assert not states[-1].slots.running.any()
        hits, preemptions = hits + llm.stats.prefix_hit_tokens, preemptions + llm.stats.preemptions
    assert hits > 0
    assert preemptions > 0 or slots == 1 or window == 5


def test_a_sliding_group_holds_a_window_and_two_pages(tmp_path):
    window, page_size = 16, 4
    folder = tiny_model(tmp_path, window=(window, None))
    llm = LLM(folder, max_num_seqs=3, max_num_batched_tokens=6, page_size=page_size)
    with watching(llm, steps=1) as states:
        results = llm.generate(random_prompts(0, [10 * window, 10 * window + 3, 9]), greedy(60))
    assert_greedy(Reference(folder), results)
    sliding = llm._engine.sizes.windows.index(window)
    held = [
        len(held_columns(llm._engine.sizes, state, sliding, slot))
        for state in states
        for slot in np.flatnonzero(state.slots.running & (state.slots.num_tokens == state.slots.cached + 1))
    ]
    assert len(held) > 150
    assert max(held) <= window // page_size + 2


@pytest.fixture(scope="module")
def small_pool(tiny):
    """Four pages of 16 tokens under a limit of 256."""
    options = {"max_num_seqs": 8, "max_num_batched_tokens": 8, "deterministic": True}
    return LLM(tiny, max_model_len=256, page_size=16, num_pages=4, **options)


def test_a_request_larger_than_the_pool_is_refused_by_itself(small_pool):
    with pytest.raises(RequestError, match=r"prompt 0: 100 prompt tokens .* need 7 pages of 16 .* the pool has 4"):
        small_pool.generate([[5] * 100], greedy(1))
    requests = [([5] * 60, greedy(40)), ([5] * 60, greedy(5)), ([5] * 60, greedy(None))]
    results = {result.request_id: result for result in small_pool.stream(requests)}
    assert "need 7 pages" in results["0"].error
    assert [len(results[index].outputs[0].token_ids) for index in "12"] == [5, 5]


def test_preempted_requests_come_back_whole(small_pool):
    prompts = random_prompts(1, [2] * 8)
    params = [SamplingParams(seed=seed, max_tokens=40, ignore_eos=True, logprobs=1) for seed in range(8)]
    together = small_pool.generate(prompts, params)
    assert small_pool.stats.preemptions > 0
    for prompt, own, result in zip(prompts, params, together, strict=True):
        (alone,) = small_pool.generate([prompt], own)
        assert small_pool.stats.preemptions == 0
        assert result.outputs == alone.outputs  # log-probabilities too, to the bit


def test_the_least_recently_used_prefix_is_evicted(small_pool):
    first, second, third, fourth = random_prompts(2, [17] * 4)

    def hit(prompt):
        small_pool.generate([prompt], greedy(1))
        return small_pool.stats.prefix_hit_tokens

    small_pool.reset_prefix_cache()
    assert [hit(first), hit(second), hit(third), hit(first)] == [0, 0, 0, 16]
    assert hit(fourth) == 0  # needs two pages, and only one is without a key
    assert [hit(first), hit(third), hit(second)] == [16, 16, 0]
