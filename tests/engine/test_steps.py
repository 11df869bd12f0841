"""The engine takes and aborts requests between steps."""

import numpy as np

from tests.engine.checks import greedy
from tests.tiny_models import reference_generate


def request_for(llm, prompt, max_tokens):
    (request,) = llm.runtime.maker.requests(np.array(prompt, np.int32), greedy(max_tokens), max_tokens, seed=0)
    request.owner = []
    return request


def step(engine, caller):
    for update in engine.step(caller):
        update.request.owner += update.tokens.tolist()


def finish(engine, caller):
    while engine.has_unfinished_requests(caller):
        step(engine, caller)


def test_a_request_joins_those_that_are_running(tiny, tiny_llm):
    engine = tiny_llm.runtime.engine
    early, late = request_for(tiny_llm, [5, 9, 3], 100), request_for(tiny_llm, [7, 8], 6)
    with engine.turn:
        caller = engine.new_caller()
        engine.add_request(caller, early)
        step(engine, caller)
        engine.add_request(caller, late)
        step(engine, caller)
        assert late.owner == reference_generate(tiny, [7, 8], 6)
        assert 0 < len(early.owner) < 100
        finish(engine, caller)
    assert early.owner == reference_generate(tiny, [5, 9, 3], 100)


def test_an_aborted_request_gives_up_its_slot_or_its_place_in_the_queue(tiny, tiny_llm):
    engine = tiny_llm.runtime.engine
    requests = [request_for(tiny_llm, [4, 10 + index], 200) for index in range(engine.sizes.slots + 2)]
    running, waiting, last = requests[0], requests[-2], requests[-1]
    with engine.turn:
        caller = engine.new_caller()
        for request in requests:
            engine.add_request(caller, request)
        step(engine, caller)
        before = list(running.owner)
        assert before != []
        assert last.owner == []

        engine.abort_request(running)
        engine.abort_request(waiting)
        step(engine, caller)
        assert last.owner != []
        finish(engine, caller)
    assert (running.owner, waiting.owner) == (before, [])
    assert last.owner == reference_generate(tiny, last.prompt.tolist(), 200)
