"""OpenAI requests get the protocol's defaults, special values and log-probabilities."""

import pytest

from accel import CompletionOutput, Logprob, SamplingParams
from accel.jobs.logprobs import LogprobWriter
from accel.text import load_tokenizer
from tests.jobs.helpers import as_released, request
from tests.text.conftest import PIECES, piece_folder  # noqa: F401

USER = [{"role": "user", "content": "Hi there"}]


def choices(line):
    assert line["error"] is None, line["error"]
    return line["response"]["body"]["choices"]


def texts(line):
    return [choice["text"] if "text" in choice else choice["message"]["content"] for choice in choices(line)]


def direct(results):
    return [output.text for output in results[0].outputs]


def tokens_made(line):
    return line["response"]["body"]["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("config", "sampling"),
    [
        ({}, {}),
        ({"do_sample": False, "top_k": 1, "temperature": 0.2}, {}),
        ({"do_sample": True, "top_k": 3, "temperature": 2.0}, {"top_k": 3, "temperature": 2.0}),
    ],
)
def test_a_request_samples_as_the_config_does_or_else_at_temperature_one(run, tiny_llm, configure, config, sampling):
    configure(**config)
    chat, completion = run([request("a", messages=USER, n=4, seed=1), request("b", prompt="a", n=4, seed=1)])
    params = SamplingParams(n=4, seed=1, max_tokens=4, **sampling)
    assert texts(chat) == direct(tiny_llm.chat(USER, params)) and len(set(texts(chat))) > 1
    assert texts(completion) == direct(tiny_llm.generate("a", params))


def test_a_chat_runs_to_the_context_limit_and_a_completion_for_sixteen_tokens(run, tiny_llm):
    rows = [request("a", messages=USER, ignore_eos=True), request("b", prompt="a", ignore_eos=True, max_tokens=None)]
    chat, completion, plain = run([*rows, {"prompt": "a", "ignore_eos": True}], max_tokens=None)
    assert chat["response"]["body"]["usage"]["total_tokens"] == tiny_llm.max_model_len
    assert (tokens_made(completion), plain["completion_tokens"]) == (16, 256)


def test_a_default_length_gives_way_to_min_tokens(run):
    (line,) = run([request("a", prompt="a", min_tokens=20)], max_tokens=None)
    assert tokens_made(line) == 20


def test_the_configs_length_and_the_flags_come_before_the_protocols_defaults(run, tiny_llm, configure):
    configure(max_new_tokens=7)
    rows = [request("a", messages=USER, ignore_eos=True)]
    assert tokens_made(run(rows, "a.jsonl", max_tokens=None)[0]) == 7
    (flagged,) = run(rows, "b.jsonl", sampling={"temperature": 0.0})
    assert texts(flagged) == direct(tiny_llm.chat(USER, SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)))


def test_truncation_spares_a_chat_without_a_length_that_fills_most_of_the_context(run):
    rows = [request("a", messages=[{"role": "user", "content": "x" * 1500}], logit_bias={"2": 100})]
    (line,) = run(rows, max_tokens=None, truncate=True)
    assert "truncated" not in line and line["response"]["body"]["usage"]["prompt_tokens"] > 1500


ASKING_NOTHING = [
    {"service_tier": "auto", "store": True, "parallel_tool_calls": False, "tool_choice": "auto"},
    {"tools": [], "tool_choice": "none", "functions": [], "function_call": "auto"},
    {"stream": False, "stream_options": {"include_usage": True}, "modalities": ["text"], "verbosity": "medium"},
    {"prediction": {"type": "content", "content": "Hello"}, "prompt_cache_retention": "24h", "metadata": {"a": "b"}},
    {"priority": 0, "request_id": "x", "documents": [], "spaces_between_special_tokens": True, "echo": False},
    {"stop": "", "logit_bias": {}, "logprobs": False, "top_logprobs": 0, "response_format": {"type": "text"}},
    {"stop": [""], "best_of": 2, "top_k": -1, "top_p": 1, "max_completion_tokens": 4.0},
]


def test_fields_that_ask_for_nothing_change_nothing(run):
    bodies = [{"messages": USER, "n": 2, "seed": 3, **fields} for fields in [{}, *ASKING_NOTHING]]
    plain, *others = run([request(str(index), **body) for index, body in enumerate(bodies)])
    assert [choices(line) for line in others] == [choices(plain)] * len(ASKING_NOTHING)


def test_every_field_of_the_sdk_may_be_null_and_is_taken_or_refused_by_name(run):
    chat = pytest.importorskip("openai.types.chat.completion_create_params").CompletionCreateParamsNonStreaming
    text = pytest.importorskip("openai.types.completion_create_params").CompletionCreateParamsNonStreaming
    nulls = [
        request("chat", **dict.fromkeys(chat.__annotations__) | {"messages": USER}),
        request("text", **dict.fromkeys(text.__annotations__) | {"prompt": "a"}),
    ]
    assert [len(choices(line)) for line in run(nulls, "nulls.jsonl")] == [1, 1]

    asking = {"functions": [{"name": "f"}], "stream": True}
    asking |= {"function_call": {"name": "f"}, "audio": {"voice": "x"}, "modalities": ["audio"], "verbosity": "low"}
    asking |= {"web_search_options": {}, "moderation": {"model": "m"}, "reasoning_effort": "low"}
    asking |= {"echo": True, "suffix": "end", "best_of": 2}
    lines = run([request(name, messages=USER, **{name: value}) for name, value in asking.items()])
    assert all(f"field {line['custom_id']} is not implemented" in line["error"]["message"] for line in lines)


def test_a_plain_rows_column_is_not_taken_for_a_request_field(run):
    data = {"priority": "high", "documents": ["a"], "verbosity": 3, "prediction": "cat", "store": "Oban"}
    with_data, without = run([{"prompt": "a", **data}, {"prompt": "a"}])
    assert with_data["generated_text"] == without["generated_text"] and with_data.items() >= data.items()


def test_special_values(run, tiny_llm):
    any_object = {"type": "json_schema", "json_schema": {"name": "answer"}}
    rows = [
        request("top_p", prompt="a", top_p=0, temperature=2),
        request("no schema", prompt="a", response_format=any_object),
        request("text", prompt="a", response_format={"type": "text"}, guided_choice=["ok"]),
    ]
    likeliest, anything, chosen = run(rows)
    assert texts(likeliest) == direct(tiny_llm.generate("a", SamplingParams(temperature=0, max_tokens=4)))
    assert texts(anything)[0].startswith("{") and texts(chosen) == ["ok"]


def test_bytes_and_offsets_spell_an_output_whose_characters_span_tokens(run):
    text, forced = "é世x", {"guided_choice": ["é世x"], "max_tokens": 12}
    rows = [request("a", messages=USER, logprobs=True, **forced), request("b", prompt="a", logprobs=5, **forced)]
    chat, completion = (choices(line)[0] for line in run(rows))
    *entries, end = chat["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == chat["message"]["content"] == text
    assert (end["token"], end["bytes"]) == ("</s>", None)

    logprobs = completion["logprobs"]
    assert logprobs["tokens"] == [*(f"bytes:\\x{byte:02x}" for byte in "é世".encode()), "x", "</s>"]
    assert logprobs["text_offset"] == [0, 0, 1, 1, 1, 2, 3]
    for token, value, top in zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
        assert top[token] == value and len(top) in (5, 6)


@pytest.mark.parametrize(
    ("pieces", "text", "tokens", "offsets"),
    [
        (["▁a", "▁a", "▁a"], " a a a", [" a", " a", " a"], [0, 2, 4]),
        (["▁a", "▁b", "G"], "a bG", [" a", " b", "G"], [0, 1, 3]),  # after a prompt that is only BOS
        (["▁a", "<s>", "▁b"], " a b", [" a", "<s>", " b"], [0, 2, 2]),
        (["▁a", "DEF", "G", "HI"], " aDE", [" a", "DEF", "G", "HI"], [0, 2, 4, 4]),  # cut by the stop string FGH
        (["<0xE4>", "▁a", "G"], "\ufffd aG", ["bytes:\\xe4", " a", "G"], [0, 1, 3]),
    ],
)
def test_sentencepiece_tokens_keep_their_spaces_and_places(piece_folder, pieces, text, tokens, offsets):  # noqa: F811
    ids = [PIECES.index(piece) for piece in pieces]
    output = CompletionOutput(0, text, ids, logprobs=[{token: Logprob(-1.0)} for token in ids])
    found = LogprobWriter(load_tokenizer(piece_folder)).for_completion(output, SamplingParams(logprobs=0))
    assert (found["tokens"], found["text_offset"]) == (tokens, offsets)


def test_a_job_of_version_one_keeps_its_defaults_and_the_filters_it_was_lent(run, tiny_llm, configure, tmp_path):
    configure(do_sample=False, top_k=2)
    hot = {"temperature": 1.5, "seed": 1, "max_tokens": 9}
    rows = [
        request("fails first", prompt=""),
        request("chat", messages=USER, ignore_eos=True),
        request("text", prompt="a", ignore_eos=True),
        request("hot", prompt="a", **hot),
        {"prompt": "a", **hot},
    ]
    today = run([rows[0], *(row | {"body": row["body"] | {"max_tokens": 2}} for row in rows[1:3]), *rows[3:]])
    assert today[4]["generated_text"] == direct(tiny_llm.generate("a", SamplingParams(**hot)))[0]

    run(rows, "old.jsonl", max_tokens=None)
    as_released(tmp_path / "old.jsonl")
    _, chat, text, hot_request, hot_row = run(rows, "old.jsonl", max_tokens=None, retry_errors=True)
    greedy = SamplingParams(temperature=0, max_tokens=256, ignore_eos=True)
    assert texts(chat) == direct(tiny_llm.chat(USER, greedy))
    assert texts(text) == direct(tiny_llm.generate("a", greedy))
    filtered = direct(tiny_llm.generate("a", SamplingParams(top_k=2, **hot)))
    assert texts(hot_request) == [hot_row["generated_text"]] == filtered != [today[4]["generated_text"]]
    assert '"version":1,' in (tmp_path / "old.jsonl.resume").read_text()
