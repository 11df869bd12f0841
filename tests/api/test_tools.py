"""Calls of tools: their format, their parsing, and their enforcement."""

import json
import re

import jsonschema
import pytest

from accel import RequestError, SamplingParams, UnsupportedError
from accel.text.tools_format import find_format, parse_calls
from tests.text.templates import CALLS, OPENS_THINKING, PASS_THROUGH, PYTHON_CALLS

TIDE = {
    "type": "object",
    "properties": {"port": {"type": "string", "maxLength": 4}, "day": {"type": "integer", "minimum": 1, "maximum": 31}},
    "required": ["port", "day"],
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": TIDE}},
    {"type": "function", "function": {"name": "time"}},
]
NAMED = {"type": "function", "function": {"name": "tide"}}
QUESTION = [{"role": "user", "content": "When?"}]
CALL = '{"name": "tide", "arguments": {"port": "Ayr"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
AYR = ("tide", {"port": "Ayr"})


def chat(llm, params, template, **options):
    return llm.chat(QUESTION, params, False, chat_template=template, **{"tools": TOOLS} | options)[0].outputs


def saying(text, **options):
    return SamplingParams(max_tokens=200, structured_outputs={"choice": [text]}, **options)


def unthinking(llm, bias):
    """A bias by spelling, for a model that is to answer at once."""
    spelled = {"<think>": -100, "\n": -100} | bias
    return {llm.get_tokenizer().encode(text)[0]: value for text, value in spelled.items()}


def called(output):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in output.tool_calls]


@pytest.mark.parametrize(
    ("style", "text", "calls", "rest"),
    [
        ("tags", f"Wait. {TAGGED}\n{TAGGED} Done", [AYR, AYR], "Wait. Done"),
        ("tags", '<tool_call>{"arguments":{"port":"Ayr"},"name":"tide"}</tool_call>', [AYR], ""),
        ("tags", TAGGED.replace("Ayr", "</tool_call>"), [("tide", {"port": "</tool_call>"})], ""),
        ("tags", f"{TAGGED}<tool_call>{CALL[:-3]}", [AYR], f"<tool_call>{CALL[:-3]}"),
        ("tags", f"<tool_call>oops</tool_call>{TAGGED}", [AYR], "<tool_call>oops</tool_call>"),
        ("bare", f" {CALL}\n", [AYR], ""),
        ("bare", CALL.replace("arguments", "parameters"), [AYR], ""),
        ("list", f'[TOOL_CALLS] [{CALL},{{"name": "time", "arguments": {{}}, "id": "x"}}]', [AYR, ("time", {})], ""),
        ("headed", 'So[TOOL_CALLS]time[ARGS]{}[TOOL_CALLS]tide[ARGS]{"port": "Ayr"}', [("time", {}), AYR], "So"),
    ],
)
def test_calls_are_parsed_in_the_templates_format(tiny_llm, style, text, calls, rest):
    tokenizer = tiny_llm.get_tokenizer()
    form = find_format(tokenizer, CALLS[style], None, [tokenizer.eos_token_id])
    found, left = parse_calls(text, form, ["tide", "time"], parallel=True)
    assert ([(name, json.loads(arguments)) for name, arguments in found], left.strip()) == (calls, rest)


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("tags", CALL),
        ("tags", TAGGED[:-3]),
        ("tags", TAGGED.replace("tide", "moon")),
        ("tags", TAGGED.replace('"Ayr"', "NaN")),
        ("tags", TAGGED.replace('"tide"', '["tide"]')),
        ("tags", TAGGED.replace('{"port": "Ayr"}', "[1]")),
        ("tags", "<tool_call>" + '{"a":' * 5000),
        ("bare", f"Write {CALL}"),
        ("bare", f"{CALL} is how"),
        ("bare", '{"name": "tide"}'),
        ("list", f"[TOOL_CALLS][{CALL}, 3]"),
        ("headed", "[TOOL_CALLS]tide[ARGS]soon"),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_valid_call_stays_text(tiny_llm, style, text):
    tokenizer = tiny_llm.get_tokenizer()
    form = find_format(tokenizer, CALLS[style], None, [tokenizer.eos_token_id])
    assert parse_calls(text, form, ["tide"], parallel=True) == ([], text)


def test_the_text_keeps_its_calls_unless_a_choice_is_given(tiny_llm):
    text = f"Wait.\n{TAGGED}"
    plain, auto, none = (
        chat(tiny_llm, saying(text, seed=0), CALLS["tags"], tool_choice=choice)[0] for choice in (None, "auto", "none")
    )
    assert [(output.text, called(output)) for output in (plain, auto, none)] == [
        (text, [AYR]),
        ("Wait.", [AYR]),
        (text, []),
    ]
    (call,) = auto.tool_calls
    assert call == plain.tool_calls[0] and call["type"] == "function" and re.fullmatch(r"\w{9}", call["id"])
    again = [*QUESTION, {"role": "assistant", "content": auto.text, "tool_calls": auto.tool_calls}]
    assert TAGGED in tiny_llm.get_tokenizer().apply_chat_template(again, tokenize=False, chat_template=CALLS["tags"])


def test_a_stop_string_may_be_the_closing_tag(tiny_llm):
    (output,) = chat(tiny_llm, saying(f"A{TAGGED}B", stop="</tool_call>"), CALLS["tags"], tool_choice="auto")
    assert (called(output), output.stop_reason, output.text.removesuffix("B")) == ([AYR], "</tool_call>", "A")


def test_a_call_in_the_reasoning_is_not_made(tiny_llm):
    (output,) = chat(tiny_llm, saying(f"{TAGGED}</think>No."), OPENS_THINKING)
    assert (output.tool_calls, output.reasoning) == ([], TAGGED)


@pytest.mark.parametrize("style", CALLS)
@pytest.mark.parametrize("choice", [NAMED, "required"], ids=["named", "required"])
def test_a_forced_call_follows_its_schema(marked_llm, style, choice):
    params = SamplingParams(n=4, seed=1, max_tokens=400, logit_bias=unthinking(marked_llm, {"</s>": 4, "]": 9}))
    for output in chat(marked_llm, params, CALLS[style], tool_choice=choice):
        assert (output.text, output.finish_reason) == ("", "stop")
        assert len({call["id"] for call in output.tool_calls}) == len(output.tool_calls) > 0
        if choice == NAMED:
            assert [name for name, _ in called(output)] == ["tide"]
        for name, arguments in called(output):
            jsonschema.validate(arguments, {"tide": TIDE, "time": {"const": {}}}[name])
        if style != "bare":  # a tag that is a token is written with that token
            first = marked_llm.get_tokenizer().convert_ids_to_tokens(output.token_ids[0])
            assert first == ("<tool_call>" if style == "tags" else "[TOOL_CALLS]")


def test_several_calls_are_forced_only_if_they_are_allowed(marked_llm):
    params = SamplingParams(max_tokens=90, seed=0, logit_bias=unthinking(marked_llm, {"</s>": -100}))
    many, one = (
        chat(marked_llm, params, CALLS["headed"], tool_choice="required", parallel_tool_calls=parallel)[0]
        for parallel in (None, False)
    )
    assert len(many.tool_calls) > 1 and len(one.tool_calls) == 1


def test_a_thinking_model_thinks_before_a_forced_call(marked_llm):
    (output,) = chat(marked_llm, SamplingParams(max_tokens=200, thinking_token_budget=5), None, tool_choice=NAMED)
    assert output.reasoning and output.text == ""
    jsonschema.validate(called(output)[0][1], TIDE)


@pytest.mark.parametrize(
    ("template", "cause"), [(PYTHON_CALLS, "look_up(word='tide')"), (PASS_THROUGH, "does not show")], ids=["a", "b"]
)
def test_a_format_that_cannot_be_parsed_is_named(tiny_llm, caplog, template, cause):
    with pytest.raises(UnsupportedError, match=re.escape(cause)):
        chat(tiny_llm, None, template, tool_choice="auto")
    (output,) = chat(tiny_llm, saying(TAGGED), template)
    assert (output.text, output.tool_calls) == (TAGGED, [])
    assert any("tool_calls stays empty" in line and cause in line for line in caplog.messages)
    (output,) = chat(tiny_llm, SamplingParams(max_tokens=200), template, tool_choice=NAMED)
    jsonschema.validate(called(output)[0][1], TIDE)
    assert any("written as plain JSON" in line for line in caplog.messages)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required", "tools": None}, "there are no tools"),
        ({"tool_choice": NAMED, "tools": TOOLS[1:]}, "names 'tide'; the tools are time"),
        ({"tool_choice": "auto", "tools": TOOLS * 2}, "two tools are named"),
        ({"tool_choice": "auto", "tools": [{"function": {"title": "a"}}]}, "tool 0 needs"),
        ({"tool_choice": "required", "tools": [{"function": {"name": "a", "parameters": 3}}]}, "tool 'a'"),
        ({"tool_choice": NAMED}, "both constrain"),
        ({"parallel_tool_calls": "no"}, "true or false"),
    ],
)
def test_bad_tools_are_refused(tiny_llm, options, message):
    with pytest.raises(RequestError, match=message):
        chat(tiny_llm, saying("a") if message == "both constrain" else None, CALLS["tags"], **options)


def test_a_refused_schema_gets_no_advice_that_a_tool_cannot_take(tiny_llm):
    tools = [{"type": "function", "function": {"name": "tide", "parameters": {"not": {}}}}]
    with pytest.raises(UnsupportedError, match=r"(?s)tool 'tide'.*'not' at #.*take them out of the parameters$"):
        chat(tiny_llm, SamplingParams(), CALLS["tags"], tools=tools, tool_choice="required")
