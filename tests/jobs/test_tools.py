"""Tools, reasoning, token filters and the prompt's log-probabilities, as fields of a request."""

import json

import pytest

from accel import SamplingParams
from accel.jobs import ray_data, worker
from accel.jobs.recipe import Recipe
from accel.jobs.work import Work
from tests.jobs.helpers import assert_errors, bodies, request
from tests.text.templates import CALLS, OPENS_THINKING

USER = [{"role": "user", "content": "When?"}]
TIDE = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": TIDE}}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"high": true}}\n</tool_call>'


def test_calls_come_back_in_openais_shape(run, use_template, sent, tiny_llm):
    use_template(CALLS["tags"])
    asked = {"messages": USER, "tools": TOOLS, "max_tokens": 120}
    rows = [
        request("auto", **asked, guided_choice=[CALL]),
        request("required", **asked, tool_choice="required", parallel_tool_calls=False),
        request("named", **asked, tool_choice={"type": "function", "function": {"name": "tide"}}),
        request("none", **asked, tool_choice="none", guided_choice=[CALL]),
        asked | {"guided_choice": [CALL], "tool_calls": "mine"},
    ]
    *lines, plain = run(rows)
    *calling, none = choices = [body["choices"][0] for body in bodies(lines)]
    assert [choice["finish_reason"] for choice in choices] == ["tool_calls", "tool_calls", "stop", "stop"]
    for choice in calling:
        (call,) = choice["message"]["tool_calls"]
        assert choice["message"]["content"] is None and call["function"]["name"] == "tide"
        assert isinstance(json.loads(call["function"]["arguments"])["high"], bool)
    assert none["message"] == {"role": "assistant", "content": CALL, "refusal": None}
    assert (plain["tool_calls"], plain["output_tool_calls"]) == ("mine", calling[0]["message"]["tool_calls"])
    prompt = tiny_llm.chat(USER, SamplingParams(max_tokens=1), False, tools=TOOLS)[0].prompt_token_ids
    assert [ids for ids, _ in sent] == [prompt] * 5
    for body in bodies(lines):
        pytest.importorskip("openai.types.chat").ChatCompletion.model_validate(body)


def test_reasoning_has_a_field_of_its_own(run, use_template, tiny_llm):
    use_template(OPENS_THINKING)
    settings = {"max_tokens": 40, "seed": 1, "temperature": 1, "thinking_token_budget": 5}
    settings["structured_outputs"] = {"regex": "[0-9]{3}"}
    expected = tiny_llm.chat(USER, SamplingParams(**settings), False)[0].outputs[0]
    asked = {"messages": USER, **settings}
    *lines, plain = run([request("a", **asked), request("b", **asked, include_reasoning=False), asked])
    shown, hidden = [body["choices"][0]["message"] for body in bodies(lines)]
    assert expected.reasoning and shown == hidden | {"reasoning": expected.reasoning} and "reasoning" not in hidden
    assert (plain["reasoning"], plain["generated_text"]) == (expected.reasoning, shown["content"])
    assert shown["content"].isdigit()


def test_filters_truncation_and_prompt_logprobs(run, tiny_llm):
    encode = tiny_llm.get_tokenizer().encode
    long = "xyz " * tiny_llm.max_model_len + "the end"
    rows = [
        request("filtered", prompt="a", allowed_token_ids=encode("7") + encode("8"), bad_words=["8"]),
        request("cut", prompt=long, truncate_prompt_tokens=3, prompt_logprobs=0),
        request("chat", messages=USER, prompt_logprobs=2),
    ]
    lines = run(rows)
    filtered, cut, chat = bodies(lines)
    assert filtered["choices"][0]["text"] == "7777" and lines[1]["truncated"]
    ids = encode(long)[-3:]
    first, *steps = cut["choices"][0]["prompt_logprobs"]
    total = sum(step[str(token)]["logprob"] for step, token in zip(steps, ids[1:], strict=True))
    assert first is None and total == pytest.approx(tiny_llm.score([(ids[:1], ids[1:])])[0].loglikelihood, abs=1e-4)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_what_cannot_be_done_is_that_rows_error(run):
    cases = [
        (request("a", prompt="a", tools=TOOLS), "tools is for messages"),
        (request("b", messages=USER, tool_choice="required"), "no tools"),
        (request("c", messages=USER, tools="tide"), "tools"),
        (request("d", messages=USER, thinking_token_budget=3), "thinking model"),
        (request("e", messages=USER, include_reasoning="no"), "true or false"),
    ]
    assert_errors(run, cases)


def test_a_dataset_gets_the_columns_that_its_rows_ask_for(tiny_llm, monkeypatch):
    pyarrow = pytest.importorskip("pyarrow")
    monkeypatch.setattr(worker, "LLM", lambda: tiny_llm)
    stage = ray_data._ColumnStage(Work({}, {"max_tokens": 1}, Recipe(), False, "model", 0))
    assert "prompt_logprobs" not in stage(pyarrow.table({"prompt": ["abc"]})).column_names
    asking, plain = stage(pyarrow.table({"prompt": ["abc", "d"], "prompt_logprobs": [1, None]})).to_pylist()
    assert len(json.loads(asking["output_prompt_logprobs"])) == asking["prompt_tokens"]
    assert plain["output_prompt_logprobs"] is None
