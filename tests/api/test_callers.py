"""One `LLM` with many callers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from queue import Queue
from threading import Thread

import numpy as np
import pytest

from accel import SamplingParams
from tests.engine.checks import assert_greedy, greedy, ids, random_prompts
from tests.tiny_models import Reference

PATIENCE = 300  # seconds; a deadlock fails the test


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny)


def in_threads(*calls):
    pool = ThreadPoolExecutor(len(calls))
    futures = [pool.submit(call) for call in calls]
    pool.shutdown(wait=False)
    return [future.result(PATIENCE) for future in futures]


def test_threads_that_generate_take_turns(tiny_llm, reference):
    batches = [random_prompts(seed, [3, 9, 20] * 5) for seed in range(3)]
    calls = [lambda prompts=prompts: tiny_llm.generate(prompts, greedy(60)) for prompts in batches]
    for prompts, results in zip(batches, in_threads(*calls), strict=True):
        assert [result.prompt_token_ids for result in results] == prompts
        assert {len(result.outputs[0].token_ids) for result in results} == {60}
        assert_greedy(reference, results)


def test_streams_scoring_and_sequences_all_at_once(tiny_llm, reference):
    def stream(seed):
        return list(tiny_llm.stream((prompt, greedy(len(prompt))) for prompt in random_prompts(seed, range(1, 30))))

    def score():
        return [tiny_llm.score([([4, 5], [6])])[0].loglikelihood for _ in range(10)]

    def step():
        with tiny_llm.sequence([1]) as sequence:
            return [sequence.append(token) for token in range(2, 20)]

    *streams, scores, logits = in_threads(lambda: stream(0), lambda: stream(1), score, step)
    for results in streams:
        assert sorted(len(result.outputs[0].token_ids) for result in results) == list(range(1, 30))
        assert_greedy(reference, results)
    row = reference([4, 5])[0][-1].astype(np.float64)
    np.testing.assert_allclose(scores, row[6] - np.log(np.exp(row).sum()), atol=1e-4)
    np.testing.assert_allclose(logits, reference(list(range(1, 20)))[0][1:], atol=1e-4)


def test_an_open_stream_lets_another_thread_in_and_then_goes_on(tiny_llm):
    """With stop strings, which the host finds only when the stream is read again."""
    prompts = random_prompts(5, [4] * 12)
    whole = tiny_llm.generate(prompts, greedy(70))
    stops = [result.outputs[0].text[5 * index :][:4] for index, result in enumerate(whole)]
    pairs = [(prompt, greedy(70, stop=stop)) for prompt, stop in zip(prompts, stops, strict=True)]
    expected = tiny_llm.generate(*map(list, zip(*pairs, strict=True)))

    stream = tiny_llm.stream(pairs)
    results = list(islice(stream, 1))
    for _ in range(3):
        in_threads(lambda: tiny_llm.generate([[1, 2]], SamplingParams(max_tokens=2)))
        results += islice(stream, 2)
    assert sorted([*results, *stream], key=lambda result: int(result.request_id)) == expected


def test_a_stream_may_wait_for_prompts_that_another_thread_generates(tiny_llm, reference):
    prompts = Queue()

    def produce():
        for prompt in random_prompts(6, [3] * 4):
            prompts.put(ids(tiny_llm.generate([prompt], greedy(5)))[0])
        prompts.put(None)

    results, _ = in_threads(lambda: list(tiny_llm.stream(iter(prompts.get, None), greedy(4))), produce)
    assert len(results) == 4
    assert_greedy(reference, results)


def test_one_stream_may_feed_another(tiny_llm, reference, monkeypatch):
    monkeypatch.setattr("accel.engine.run.READ_SECONDS", 0)  # so that the two take many turns
    first = tiny_llm.stream(random_prompts(7, [3] * 20), greedy(30))
    results = list(tiny_llm.stream((result.outputs[0].token_ids for result in first), greedy(30)))
    assert [len(tokens) for tokens in ids(results)] == [30] * 20
    assert_greedy(reference, results)


def test_a_stream_outlives_the_thread_that_began_it(tiny_llm):
    stream = tiny_llm.stream(random_prompts(8, [3] * 9), greedy(60))
    for call in (lambda: next(stream), lambda: tiny_llm.generate([[1]])):  # the second thread may get the first's id
        thread = Thread(target=call)
        thread.start()
        thread.join(PATIENCE)
    assert len(list(stream)) == 8


FORKING = """
import os, sys
from accel import LLM, AccelError
llm = LLM(sys.argv[1])
for use in (lambda: llm.generate([[1]]), lambda: llm.score([([1], [2])]), llm.sequence, lambda: LLM(sys.argv[1])):
    if not os.fork():
        try:
            use()
        except AccelError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
"""


def test_use_after_a_fork_is_a_clear_error(tiny):
    done = subprocess.run([sys.executable, "-c", FORKING, tiny], capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout.count('multiprocessing.get_context("spawn")') == 4, done.stderr
