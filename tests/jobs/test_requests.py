import json
import random
import re
import shutil

import pytest

from accel import AccelError, RequestError, SamplingParams, StructuredOutputsParams
from accel.jobs import prompts
from accel.jobs.rows import prompt_columns
from accel.reader import open_source
from accel.text import load_tokenizer
from tests.jobs.helpers import request

USER = [{"role": "user", "content": "Hi there"}]
GREEDY = SamplingParams(temperature=0, max_tokens=4)


def texts(results):
    return [result["generated_text"] for result in results]


def answers(results):
    return [result.outputs[0].text for result in results]


def test_plain_rows_equal_direct_calls_and_keep_their_fields(run, tiny_llm):
    own = {"temperature": 0.9, "seed": 5, "max_tokens": 7}
    rows = [
        {"id": [1, {"a": None}], "prompt": "one", "error": "mine", "input_error": 0},
        {"messages": USER},
        {"Prompt": "three", "skip_special_tokens": 1, **own},
        {"prompt": "three", "sampling_params": own},
        {"prompt_token_ids": [5, 6]},
    ]
    results = run(rows)
    sampled = answers(tiny_llm.generate("three", SamplingParams(**own)))
    expected = answers(tiny_llm.generate("one", GREEDY)) + answers(tiny_llm.chat(USER, GREEDY)) + 2 * sampled
    assert texts(results)[:4] == expected
    assert results[0] == {
        "row": 1,
        "id": [1, {"a": None}],
        "prompt": "one",
        "input_input_error": "mine",
        "input_error": 0,
        "generated_text": expected[0],
        "finish_reason": "length",
        "prompt_tokens": len(tiny_llm.get_tokenizer().encode("one")),
        "completion_tokens": 4,
        "error": None,
    }
    assert results[4]["outputs"][0]["token_ids"] == tiny_llm.generate([5, 6], GREEDY)[0].outputs[0].token_ids


def test_a_template_and_a_system_message_over_a_table(run, tiny_llm, tmp_path):
    (tmp_path / "a.csv").write_text("City;Temperature;Max Tokens;system\nOslo;-3;;\nRome;31;2.0;Shout\n")
    results = run(tmp_path / "a.csv", template="{{{city}}} at {temperature}", system="Be brief")
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": content}]
        for system, content in (("Be brief", "{Oslo} at -3"), ("Shout", "{Rome} at 31"))
    ]
    assert texts(results) == answers(tiny_llm.chat(chats, [GREEDY, SamplingParams(temperature=0, max_tokens=2)]))


def test_a_column_may_hold_text_messages_or_ids(run, tiny_llm):
    results = run([{"x": "one", "prompt": "no"}, {"x": USER}, {"x": [5, 6]}], column="x")
    one, ids = answers(tiny_llm.generate(["one", [5, 6]], GREEDY))
    assert texts(results) == [one, *answers(tiny_llm.chat(USER, GREEDY)), ids]


def test_messages_reach_the_template_as_they_do_from_python(run, tiny_llm, monkeypatch):
    monkeypatch.setattr(tiny_llm.get_tokenizer(), "chat_template", "{{ messages | tojson }}")
    messages = [*USER, {"role": "assistant", "content": "Looking"}, {"role": "tool", "content": {"tide": "high"}}]
    assert texts(run([{"messages": messages}])) == answers(tiny_llm.chat(messages, GREEDY))


def test_an_empty_prompt_is_one_error_and_the_others_finish(run, tiny_llm):
    first, empty, last = run(['"a"', '""', '"b"'])
    assert empty["error"] == {"code": "invalid_request", "message": "line 2: the prompt is empty", "line": 2}
    assert texts([first, last]) == answers(tiny_llm.generate(["a", "b"], GREEDY))
    assert run.tally == (3, 1)


def test_a_long_run_of_bad_rows(run):
    results = run(['"a"', *["{"] * 2500, '"a"'])
    assert run.tally == (2502, 2500) and results[0]["generated_text"] == results[-1]["generated_text"] is not None


def test_unseeded_rows_draw_from_the_job_and_the_row(run):
    rows, sampling = ['"same"'] * 6, {"temperature": 1.0, "max_tokens": 12}
    first = texts(run(rows, "a.jsonl", sampling=sampling))
    assert len(set(first)) == 6
    assert texts(run(rows, "b.jsonl", sampling=sampling)) == first
    assert not set(texts(run(rows, "c.jsonl", sampling=sampling | {"seed": 1}))) & set(first)
    assert texts(run(rows, "d.jsonl", sampling=sampling, shard=(1, 4))) == first[1::4]


def test_rows_with_one_prefix_run_together(run, sent):
    run([{"prompt": [10 + i % 3] * 8 + [20 + i]} for i in range(9)])
    assert [ids[0] for ids, _ in sent] == [10] * 3 + [11] * 3 + [12] * 3


def test_results_are_what_the_openai_package_expects(run, tiny_llm):
    types = pytest.importorskip("openai.types")
    from openai.types.chat import ChatCompletion

    rows = [
        request("chat", messages=USER, max_completion_tokens=4, logprobs=True, top_logprobs=2, temperature=0),
        request("text", prompt="one", n=2, temperature=1, logprobs=1, echo=False),
        "{broken",
        request("chat", prompt="again"),
    ]
    chat, text, broken, repeated = run(rows)
    assert [line["custom_id"] for line in (chat, text, broken, repeated)] == ["chat", "text", None, "chat"]
    assert chat["error"] is None and chat["response"]["status_code"] == 200

    reply = ChatCompletion.model_validate(chat["response"]["body"], strict=True)
    (direct,) = tiny_llm.chat(USER, SamplingParams(temperature=0, max_tokens=4, logprobs=2))
    assert reply.choices[0].message.content == direct.outputs[0].text
    assert reply.usage.total_tokens == len(direct.prompt_token_ids) + 4
    for step, expected in zip(reply.choices[0].logprobs.content, direct.outputs[0].logprobs, strict=True):
        values = [logprob.logprob for logprob in expected.values()]
        assert [step.logprob, *(top.logprob for top in step.top_logprobs)] == [values[0], *values]

    completion = types.Completion.model_validate(text["response"]["body"], strict=True)
    assert [choice.index for choice in completion.choices] == [0, 1]
    assert completion.usage.completion_tokens == sum(len(choice.logprobs.tokens) for choice in completion.choices)
    errors = [types.BatchError.model_validate(line["error"], strict=True) for line in (broken, repeated)]
    assert [error.line for error in errors] == [3, 4] and "already that of line 1" in errors[1].message


def test_structured_output_in_each_spelling(run):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
    rows = [
        {"prompt": "a", "response_format": response_format},
        {"prompt": "a", "guided_json": json.dumps(schema)},
        {"prompt": "a", "guided_regex": "[0-9]{3}"},
        {"prompt": "a", "structured_outputs": {"choice": ["red", "blue"]}},
        {"prompt": "a"},
        {"prompt": "a", "response_format": {"type": "json_object"}, "max_tokens": 3},
        {"prompt": "a", "response_format": {"type": "text"}},
        {"prompt": "a", "guided_regex": "("},
    ]
    sampling = {"max_tokens": 30, "structured_outputs": StructuredOutputsParams(choice=["default"])}
    results = run(rows, sampling=sampling)
    first, second, digits, colour, default, anything, free, _ = texts(results)
    assert all(json.loads(text) in ({"ok": True}, {"ok": False}) for text in (first, second))
    assert re.fullmatch("[0-9]{3}", digits) and colour in ("red", "blue") and default == "default" != free
    assert anything.startswith("{") and run.tally.failed == 1 and run(rows, sampling=sampling) == results


def test_what_is_not_implemented_or_wrong_is_that_rows_error(run):
    cases = [
        (request("a", messages=USER, tools=[{"type": "function"}]), "tool 0 needs a function"),
        (request("b", prompt="a", echo=True), "echo is not implemented"),
        (request("c", prompt="a", temprature=0), "temprature is not implemented"),
        (request("d", prompt=["a", "b"]), "several prompts"),
        (request("e", prompt="a") | {"url": "/v1/embeddings"}, "url must be"),
        (request("f", messages=USER, top_logprobs=2), "needs logprobs"),
        (request("g", messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "takes only text"),
        (request("h", messages=USER, response_format={"type": "yaml"}), "response_format must be"),
        (request("i", prompt="a", structured_outputs={"grammar": "x"}), "grammar"),
        (request(7, prompt="a"), "custom_id must be a string"),
        ({"prompt": "a", "best_of": 3}, "best_of is not implemented"),
        ({"prompt": "a", "sampling_params": {"nonsense": 1}}, "nonsense is not implemented"),
        ({"prompt": "a", "messages": USER}, "both prompt and messages"),
        ({"messages": [{"role": "User", "content": "a"}]}, "lower-case"),
        ({"prompt": "a", "temperature": "0,5"}, "temperature must be written"),
        ({"prompt": "a", "temperature": -1}, "temperature must be"),
        ({"prompt": "a", "n": 10**6}, "n must be at most"),
        ({"prompt": [10**6]}, "outside the vocabulary"),
        ({"prompt": "x" * 5000}, "--truncate"),
        ({"prompt": "a" * 500_000}, "characters"),
    ]
    for line, ((_, cause), result) in enumerate(zip(cases, run([row for row, _ in cases]), strict=True), 1):
        assert re.match(f"line {line}: .*{cause}", result["error"]["message"])


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([], {}, "has no rows"),
        ([{"text": "a"}], {}, "no row has prompt or messages; line 1 has text"),
        (['"a"'], {"template": "{text}"}, "no row has text"),
        (['"a"'], {"template": 'As {"a": 1}: {prompt}'}, "a brace as"),
        (['"a"'], {"template": "constant"}, "uses no field"),
        (['"a"'], {"sampling": {"logprobs": 99}}, "99 logprobs"),
        (['"a"'], {"output": "out.xlsx"}, "JSON Lines"),
    ],
)
def test_a_wrong_flag_or_file_fails_the_job_and_leaves_no_output(run, tmp_path, rows, flags, cause):
    with pytest.raises(RequestError, match=cause):
        run(rows, **flags)
    assert not list(tmp_path.glob("out*"))


def test_truncation_shortens_the_long_field_and_keeps_the_instructions(run, tiny_llm):
    rows = [{"title": "T", "text": "x" * 500_000}, {"title": "T", "text": "xxxxx"}]
    flags = {"template": "{title}: {text} Sum up.", "system": "Be brief", "truncate": True}
    long, short = run(rows, sampling={"max_tokens": 1948, "stop": list(map(chr, range(32, 127)))}, **flags)
    assert (long["truncated"], long["prompt_tokens"]) == (True, 2048 - 1948) and "truncated" not in short

    kept = 100 - (short["prompt_tokens"] - 5)  # each x is a token
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": f"T: {'x' * kept} Sum up."}]
    (direct,) = tiny_llm.chat(chat, SamplingParams(temperature=0, max_tokens=long["completion_tokens"]))
    assert len(direct.prompt_token_ids) == 100 and direct.outputs[0].text.startswith(long["generated_text"])


def test_truncation_spares_the_system_message_or_says_why_not(tiny):
    tokenizer = load_tokenizer(tiny)
    prompt = prompts.Prompt(prompts.conversation([{"role": "user", "content": "abcdefghij"}], "S" * 40))
    whole, _ = prompts.fit(prompt, tokenizer, 2048, None)
    ids, cap = prompts.fit(prompt, tokenizer, 2048, len(whole) - 7)
    assert cap == 3 and tokenizer.decode(ids) == tokenizer.decode(whole).replace("defghij", "")
    with pytest.raises(RequestError, match="the instructions alone"):
        prompts.fit(prompt, tokenizer, 2048, 40)


def test_a_chat_has_only_the_bos_that_its_template_writes(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    description = json.loads((folder / "tokenizer.json").read_text())
    bos = load_tokenizer(tiny).bos_token_id
    first, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    pair = [first, text, {"Sequence": {"id": "B", "type_id": 1}}]
    description["post_processor"] = {"type": "TemplateProcessing", "single": [first, text], "pair": pair}
    description["post_processor"]["special_tokens"] = {"<s>": {"id": "<s>", "ids": [bos], "tokens": ["<s>"]}}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    for make in (lambda cap: "text", lambda cap: USER):
        ids, _ = prompts.fit(prompts.Prompt(make), load_tokenizer(folder), 2048, None)
        assert ids[0] == bos != ids[1]


ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 3, 0.5, 1e-300, 1e300, -1e300, 2**31, 2**64, -(2**70), 10**400, float("nan")),
    *("", "a", "1", "\0", "[", "null", "{}", "é" * 50, [], [[]], [None], [1, "a"], [2**70], [-1], ["a"], [True]),
    *({}, {"a": 1}, {"1": 1e300}, {"type": None}, {"type": []}, {"regex": 1}, {"self": 1}, {"padding": 1}, [{}], USER),
]
FIELDS = [
    *("prompt", "messages", "prompt_token_ids", "system", "sampling_params", "n", "temperature", "top_p", "top_k"),
    *("min_p", "seed", "max_tokens", "min_tokens", "max_completion_tokens", "stop", "stop_token_ids", "logit_bias"),
    *("logprobs", "top_logprobs", "repetition_penalty", "presence_penalty", "ignore_eos", "skip_special_tokens"),
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "tools", "stream"),
    *("chat_template_kwargs", "continue_final_message", "add_special_tokens", "role", "content", "url", "body"),
    *("custom_id", "method", "error", "row"),
]


def mutated_line(generator, index):
    message = {"role": "user", "content": "a"}
    body = {"max_tokens": 2, "temperature": 1} | generator.choice([{"prompt": "a"}, {"messages": [message]}])
    row = generator.choice([body, request(str(index), **body)])
    for _ in range(generator.randint(1, 2)):
        target = generator.choice([row, row.get("body"), row.get("body"), body, message])
        if isinstance(target, dict):
            name, value = generator.choice(FIELDS), generator.choice(ODD_VALUES)
            if not (name == "max_tokens" and value == "null"):  # valid, and runs to the end of the context
                target[name] = json.loads(json.dumps(value))
    line = bytearray(json.dumps(row).encode())
    if generator.random() < 0.2:
        start = generator.randrange(1, len(line))
        line[start : start + generator.randrange(4)] = generator.choices(b'{}[]",:\\\x00\xff\xe9 ', k=2)
    return bytes(line)


def test_fuzzed_lines_each_give_a_result_or_an_error(run, tmp_path):
    generator = random.Random(0)
    (tmp_path / "fuzz.jsonl").write_bytes(b"\n".join(mutated_line(generator, index) for index in range(4000)))
    results = run(tmp_path / "fuzz.jsonl")
    assert len(results) == 4000 and 500 < run.tally.failed < 3500


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl", "a.txt", "a"])
def test_fuzzed_files_give_rows_or_one_clear_error(tmp_path, name):
    generator, readable = random.Random(name), 0
    pieces = [b"prompt", b"id,prompt\n", b'{"prompt": "a"}', b"\xff\xfe", b"\x1f\x8b", b"PAR1", b"\xef\xbb\xbf"]
    pieces += [bytes([byte]) for byte in b'{}[]",,;\t\n\n\r\\\x00\xe9 a1']
    for _ in range(400):
        (tmp_path / name).write_bytes(b"".join(generator.choices(pieces, k=generator.randrange(12))))
        try:
            with open_source(str(tmp_path / name), None, None, prompt_columns(())) as source:
                readable += bool(list(source))
        except AccelError as error:
            assert str(error).startswith(str(tmp_path / name))
    assert readable
