"""`LLM.close`, and the `with` block."""

import threading
import weakref

import jax
import pytest

from accel import LLM, RequestError, SamplingParams
from tests.conftest import TINY_OPTIONS

GREEDY = SamplingParams(temperature=0, max_tokens=3)


def test_closing_frees_everything_though_handles_remain(tiny):
    threads_before = set(threading.enumerate())
    with LLM(tiny, **TINY_OPTIONS) as llm:
        sequence = llm.sequence([5, 6, 7])
        stream = llm.stream(([5, 6, n] for n in range(3, 300)), GREEDY)
        next(stream)
        engine = llm.runtime.engine
        arrays = [weakref.ref(x) for x in jax.tree.leaves((engine.weights, engine.state.cache))]
        assert set(threading.enumerate()) - threads_before
    assert [x() for x in arrays] == [None] * len(arrays)
    assert not set(threading.enumerate()) - threads_before

    calls = [
        lambda: llm.generate("a"),
        lambda: llm.chat([{"role": "user", "content": "a"}]),
        lambda: llm.score([("a", "b")]),
        lambda: llm.embed("a"),
        llm.sequence,
        llm.get_tokenizer,
        lambda: sequence.append(5),
        lambda: next(stream),
    ]
    for call in calls:
        with pytest.raises(RequestError, match="this LLM is closed"):
            call()
    assert sequence.closed
    sequence.close()
    llm.close()


def test_a_stream_whose_source_closes_the_model(tiny):
    llm = LLM(tiny, **TINY_OPTIONS)

    def prompts():
        llm.close()
        yield [5, 6]

    with pytest.raises(RequestError, match="this LLM is closed"):
        list(llm.stream(prompts(), GREEDY))
