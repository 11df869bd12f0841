"""A thinking model: its markers, its budget, and a constraint that binds after them."""

import random
import re

import pytest

from accel import LLM, SamplingParams, UnsupportedError
from accel.text import Detokenizer
from accel.text.reasoning import Markers, ReasoningDetokenizer, find_markers
from accel.text.reasoning_gate import ReasoningGate
from tests.conftest import TINY_OPTIONS
from tests.text.templates import CALLS, MAY_THINK, OPENS_THINKING, PASS_THROUGH, replying

QUESTION = [{"role": "user", "content": "Is <think> a tag?"}]
DIGITS = {"regex": "[0-9]{3}"}
OFF = {"chat_template_kwargs": {"enable_thinking": False}}


def chat(llm, template=OPENS_THINKING, options=None, **params):
    params = SamplingParams(**{"max_tokens": 40, "seed": 0} | params)
    return llm.chat(QUESTION, params, False, chat_template=template, **options or {})[0].outputs[0]


def token(llm, spelling):
    return llm.get_tokenizer().convert_tokens_to_ids(spelling)


@pytest.fixture(params=["tiny_llm", "marked_llm"])
def llm(request):
    """Whose markers are several tokens, and one."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (MAY_THINK, ("<think>", "</think>")),
        (OPENS_THINKING, ("<think>", "</think>")),
        (replying("", "[THINK]{{ m.thinking }}[/THINK]"), ("[THINK]", "[/THINK]")),
        (replying("", "<c>thought\n{{ m.reasoning }}<e><c>final\n"), ("<c>thought", "<e><c>final")),
        (replying("", "", "<think>"), ("<think>", "</think>")),
        (replying("[THINK]{{ m.reasoning }}[/THINK]<call>"), ("[THINK]", "[/THINK]")),
        (CALLS["tags"], None),
        (PASS_THROUGH, None),
    ],
    ids=range(8),
)
def test_markers_come_from_the_template(tiny_llm, caplog, template, expected):
    markers = find_markers(tiny_llm.get_tokenizer(), template)
    assert (markers and (markers.start, markers.end)) == expected
    assert not caplog.messages


def test_markers_come_from_the_tokenizer(marked_llm):
    assert find_markers(marked_llm.get_tokenizer(), PASS_THROUGH).end == "</think>"


@pytest.mark.parametrize(
    ("prompt", "phase"),
    [
        ("Is <think> a tag?<bot>", "opening"),
        ("a<bot><think>b</think>c<user>d<bot>", "opening"),
        ("a<bot><think>\n", "thinking"),
        ("a<bot><think>\nSo far", "thinking"),
        ("a<bot><think>\n\n</think>\n\n", "answer"),
    ],
)
def test_the_prompt_says_whether_the_model_is_thinking(prompt, phase):
    assert Markers("<think>", "</think>", "<bot>").phase_after(prompt) == phase


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_budget_ends_the_reasoning_and_then_the_constraint_binds(llm, budget):
    tokenizer = llm.get_tokenizer()
    end = tokenizer.encode("</think>")
    free = chat(llm).token_ids
    for form in (None, DIGITS):
        output = chat(llm, thinking_token_budget=budget, structured_outputs=form)
        assert output.token_ids[: budget + len(end)] == free[:budget] + end
        assert output.reasoning == tokenizer.decode(free[:budget]).strip("\n")
        assert output.text == tokenizer.decode(output.token_ids[budget + len(end) :], True).lstrip("\n")
    assert re.fullmatch("[0-9]{3}", output.text) and output.finish_reason == "stop"


def test_the_model_may_open_its_reasoning_or_answer_at_once(marked_llm):
    start, end = token(marked_llm, "<think>"), token(marked_llm, "</think>")
    settings = {"thinking_token_budget": 3, "structured_outputs": DIGITS, "temperature": 0}
    thought = chat(marked_llm, MAY_THINK, logit_bias={start: 50}, **settings)
    assert thought.token_ids[:5] == [start] * 4 + [end]
    assert thought.reasoning == "<think>" * 3 and re.fullmatch("[0-9]{3}", thought.text)
    direct = chat(marked_llm, MAY_THINK, logit_bias={token(marked_llm, "7"): 50}, **settings)
    assert (direct.reasoning, direct.text) == (None, "777")


def test_with_thinking_off_the_constraint_binds_at_once(llm):
    output = chat(llm, options=OFF, thinking_token_budget=5, structured_outputs=DIGITS)
    assert output.token_ids == chat(llm, options=OFF, structured_outputs=DIGITS).token_ids
    assert output.reasoning is None and re.fullmatch("[0-9]{3}", output.text)


def test_without_asking_the_text_stays_whole(tiny_llm, caplog):
    text = "\nHm.\n</think>\n\nYes"
    tiny_llm.runtime.maker.replies._warn.cache_clear()
    output = chat(tiny_llm, structured_outputs={"choice": [text]})
    assert (output.text, output.reasoning) == (text, "Hm.")
    assert "reasoning_parser" in caplog.text
    assert chat(tiny_llm, structured_outputs=DIGITS).reasoning is None


def test_reasoning_parser_lets_the_model_end_its_own_reasoning(tiny, marked):
    llm = LLM(tiny, tokenizer=marked, reasoning_parser="qwen3", **TINY_OPTIONS)
    end, eos = token(llm, "</think>"), llm.get_tokenizer().eos_token_id
    params = SamplingParams(n=6, seed=0, max_tokens=200, structured_outputs=DIGITS, logit_bias={end: 4, eos: 9})
    outputs = llm.chat(QUESTION, params)[0].outputs
    assert all(re.fullmatch("[0-9]{3}", output.text) for output in outputs)
    assert len({output.token_ids.index(end) for output in outputs}) > 1
    cut = chat(llm, max_tokens=3, structured_outputs=DIGITS)
    assert (cut.text, cut.finish_reason) == ("", "length") and cut.reasoning


def test_a_stop_string_ends_only_the_answer(marked_llm):
    bias = {token(marked_llm, "7"): 50}
    output = chat(marked_llm, thinking_token_budget=4, stop="77", logit_bias=bias, logprobs=0)
    assert (output.reasoning, output.text, output.stop_reason) == ("7777", "", "77")
    assert len(output.token_ids) == len(output.logprobs) == 7


def test_a_budget_is_refused_for_a_model_that_does_not_think(tiny_llm):
    with pytest.raises(UnsupportedError, match="thinking_token_budget is for a thinking model"):
        tiny_llm.generate("a", SamplingParams(thinking_token_budget=3))


@pytest.mark.parametrize("choices", [["<t>", "<think"], ["\nx", "y"]])
def test_any_path_through_the_gate_has_an_answer_that_the_constraint_allows(llm, choices):
    tokenizer, markers = llm.get_tokenizer(), Markers("<think>", "</think>")
    answer = llm.runtime.maker.replies.constraint(SamplingParams(structured_outputs={"choice": choices}))
    gated = ReasoningGate(tokenizer, 320, [tokenizer.eos_token_id], markers).before(answer)
    table, draws, thoughts = gated.constraint.next_state, random.Random(0), set()
    for _ in range(200):
        state, ids, wanted = gated.opening_state, [], []
        while tokenizer.eos_token_id not in ids:
            allowed = (table[state, gated.constraint.token_class] >= 0).nonzero()[0].tolist()
            wanted = wanted or tokenizer.encode(draws.choice(["</think>", "</", "<", "think>", "\n", "a"]))
            liked = wanted.pop(0)
            ids.append(liked if liked in allowed else draws.choice(allowed))
            state = table[state, gated.constraint.token_class[ids[-1]]]
        reader = ReasoningDetokenizer(tokenizer, markers, "opening", lambda earlier: Detokenizer(tokenizer, earlier))
        reader.extend(ids[:-1])
        assert reader.text in choices
        thoughts.add(reader.reasoning)
    assert None in thoughts and len(thoughts) > 10


def test_guessing_and_preemption_change_nothing(tiny, marked, marked_llm):
    guessing = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 8, "page_size": 4, "num_pages": 22}
    llm = LLM(tiny, tokenizer=marked, speculative_config=guessing, **sizes)
    common = {"max_tokens": 40, "seed": 3, "logit_bias": {token(llm, "7"): 11}}
    params = [
        *(
            SamplingParams(thinking_token_budget=budget, structured_outputs=DIGITS, **common)
            for budget in range(20, 25)
        ),
        SamplingParams(thinking_token_budget=9, n=2, bad_words=["777"], **common),
    ]
    prompts = [[{"role": "user", "content": str(index)}] for index in range(len(params))]
    found, expected = ([result.outputs for result in own.chat(prompts, params)] for own in (llm, marked_llm))
    assert found == expected
    assert llm.stats.accepted_tokens > 20 and llm.stats.preemptions
