"""Continuous batching at the default sizes: 32 slots and several budgets."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from accel import LLM, SamplingParams
from accel.bench.generate import timed_run
from accel.bench.workloads import draw_workload
from accel.cli import build_app
from tests.engine.checks import assert_greedy, counting_compiles, greedy, ids, random_prompts
from tests.tiny_models import VOCAB, Reference, tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), layers=3, max_positions=1024)


@pytest.fixture(scope="module")
def llm(folder):
    llm = LLM(folder)
    assert llm._engine.sizes.slots == 32
    return llm


@pytest.mark.slow
def test_two_thousand_requests_equal_their_solo_runs(llm, folder):
    rng = np.random.default_rng(0)
    prompts = random_prompts(0, rng.integers(1, 90, 2000))
    params = [greedy(int(length)) for length in rng.integers(1, 20, 2000)]
    results = llm.generate(prompts, params)
    assert llm.stats.steps >= 32 * llm.stats.calls
    assert llm.stats.admitted / llm.stats.calls > 2 * 32  # so most start and finish within one call
    assert_greedy(Reference(folder), results)
    assert ids(results) == [ids(llm.generate([prompt], own))[0] for prompt, own in zip(prompts, params, strict=True)]


def test_a_prompt_is_not_changed_by_its_neighbours(llm):
    prompts = random_prompts(3, [1, 7, 33])
    alone = [ids(llm.generate([prompt], greedy(12)))[0] for prompt in prompts]
    assert ids(llm.generate(prompts, greedy(12))) == alone
    assert ids(llm.generate(prompts[::-1], greedy(12))) == alone[::-1]


def test_other_prompts_and_settings_compile_nothing(llm):
    llm.generate([[1, 2, 3]], greedy(2))
    every = SamplingParams(
        n=2, top_k=5, top_p=0.9, min_p=0.1, logprobs=3, repetition_penalty=1.2, logit_bias={3: 1}, min_tokens=2
    )
    with counting_compiles() as compiled:
        llm.generate(random_prompts(4, [700, 1, 40] * 20), greedy(70))
        llm.generate(random_prompts(5, [9]), every)
    assert compiled == []


def test_a_shared_prefix_is_computed_once(llm, folder):
    (prefix,) = random_prompts(6, [512])
    prompts = [prefix + tail for tail in random_prompts(7, [16] * 64)]
    results = llm.generate(prompts, greedy(4))
    assert llm.stats.prefix_hit_tokens == 63 * 512
    assert llm.stats.live_rows == 512 + 64 * (16 + 3)
    assert_greedy(Reference(folder), results[::16])
    llm.generate(prompts[:1], greedy(4))
    assert llm.stats.prefix_hit_tokens == 512


def test_the_ragged_workload_keeps_rows_live(llm):
    workload = draw_workload("ragged", VOCAB, on_cpu=True)
    llm.generate(workload.prompts, [greedy(length) for length in workload.output_lengths])
    assert llm.stats.live_rows >= 0.85 * llm.stats.computed_rows
    assert llm.stats.steps >= 32 * llm.stats.calls


def test_the_gpu_ragged_workload_is_nano_vllms_draw():
    workload = draw_workload("ragged", 151_936, on_cpu=False)
    assert (sum(map(len, workload.prompts)), sum(workload.output_lengths)) == (142_827, 133_966)


def test_an_endless_stream_reads_ahead_a_bounded_amount(llm):
    counter = itertools.count()
    stream = llm.stream(([index % VOCAB, 1] for index in counter), greedy(2))
    results = list(itertools.islice(stream, 5000))
    assert len({result.request_id for result in results}) == 5000
    assert all(result.prompt_token_ids[0] == int(result.request_id) % VOCAB for result in results)
    assert next(counter) <= 5000 + 3 * llm._engine.sizes.queue_length + 32


@pytest.mark.parametrize("name", ["ragged-penalty", "ragged-schema"])
def test_the_workloads_with_processors_do_the_ragged_ones_work(tiny_llm, name):
    workload = draw_workload(name, tiny_llm._engine.model.vocab_size, on_cpu=True)
    first_few = replace(workload, prompts=[prompt[:20] for prompt in workload.prompts[:3]])
    _, plain = timed_run(tiny_llm, replace(first_few, repetition_penalty=1.0, schema=None), [100] * 3)
    _, tokens = timed_run(tiny_llm, first_few, [100] * 3)
    assert list(map(len, tokens)) == [100] * 3 and tokens != plain


def test_bench_generate_reports_speed_and_scheduling(llm, folder, capsys):
    llm._engine.compile()  # the command then finds the program in the cache
    arguments = ["bench", "generate", str(folder), "--workload", "ragged", "--repeats", "1", "--json"]
    build_app()(arguments, standalone_mode=False)
    report = json.loads(capsys.readouterr().out)
    assert report["output_tokens"] == sum(draw_workload("ragged", VOCAB, on_cpu=True).output_lengths)
    assert report["live_row_share"] >= 0.85
    assert report["steps_per_host_return"] >= 32
    assert {"prefill_tokens_per_second", "decode_tokens_per_second", "compile_seconds"} <= report.keys()
