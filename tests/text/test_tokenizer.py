import json
from datetime import datetime

import numpy as np
import pytest

from accel.errors import PackageError, RequestError, UnsupportedError
from accel.package.source import locate_tokenizer
from accel.text import Detokenizer, load_tokenizer

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b "}]


def test_encoding_adds_bos_and_ignores_stored_truncation_and_padding(pieces):
    a, b = pieces.convert_tokens_to_ids(["▁a", "▁b"])
    assert pieces.encode("a b a b") == [1, a, b, a, b]
    assert pieces.encode_batch(["a", "b a"], add_special_tokens=False) == [[a], [b, a]]
    assert pieces("a") == {"input_ids": [1, a], "attention_mask": [1, 1]}
    assert pieces(["a", "b"], padding=False).input_ids == [[1, a], [1, b]]
    assert pieces.batch_decode(np.array([[1, a], [b, 2]]), skip_special_tokens=True) == ["a", "b"]
    assert pieces.decode([a, b, 2]) == "a b</s>"
    assert pieces.convert_ids_to_tokens([a, 2]) == ["▁a", "</s>"]


def test_special_tokens(pieces):
    assert (pieces.bos_token, pieces.bos_token_id, pieces.eos_token, pieces.eos_token_id) == ("<s>", 1, "</s>", 2)
    assert pieces.pad_token_id is None
    assert pieces.convert_tokens_to_ids("no such token") == 0


def test_the_generated_tokenizer_round_trips_any_text(byte_level):
    text = "".join(map(chr, range(300))) + " the rain in 日本 🙂"
    assert byte_level.decode(byte_level.encode(text)) == text
    assert len(byte_level) == 320 and byte_level.encode("A\n") == [3 + 65, 3 + 10]
    assert byte_level.decode([3 + 65, 150_000]) == byte_level.decode(np.int32(3 + 65)) == "A"
    prompt = byte_level.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True)
    assert prompt == "<s>user\na</s>\n<s>assistant\n"


def test_a_token_has_the_bytes_that_it_adds_to_running_text(pieces, byte_level):
    ids = pieces.convert_tokens_to_ids(["▁a", "▁", "b", "<0xE6>", "<0x20>", "</s>"])
    assert [pieces.token_bytes(i) for i in [*ids, 150_000]] == [b" a", b" ", b"b", b"\xe6", b" ", b"</s>", b""]
    text = " a é日本🙂\ufffd\n b"
    for tokenizer in (pieces, byte_level):
        ids = tokenizer.encode("b" + text)[len(tokenizer.encode("b")) :]
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


def test_bad_text_and_ids_are_refused(pieces):
    with pytest.raises(RequestError, match="text 1 must be a string"):
        pieces.encode_batch(["a", None])
    with pytest.raises(RequestError, match="character 1 is a lone surrogate"):
        pieces.encode("a\ud800")
    with pytest.raises(RequestError, match="non-negative"):
        pieces.decode([-1])
    with pytest.raises(UnsupportedError, match="return_tensors"):
        pieces("a", return_tensors="pt")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(piece_folder, name):
    (piece_folder / name).write_text('{"cut')
    with pytest.raises(PackageError, match=name):
        load_tokenizer(piece_folder)


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(PackageError, match=r"tokenizer\.json: no such file"):
        load_tokenizer(tmp_path)


def test_template_files_in_order_of_precedence(piece_folder):
    def rendered(**options):
        return load_tokenizer(piece_folder / "tokenizer.json").apply_chat_template(CHAT, tokenize=False, **options)

    with pytest.raises(RequestError, match="has no chat template"):
        rendered()
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools[0].name }}"}]
    (piece_folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert (rendered(), rendered(tools=[{"name": "f"}])) == ("plain", "f")
    assert rendered(tools=[{"name": "f"}], chat_template="default") == "plain"
    (piece_folder / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert rendered() == "json"
    (piece_folder / "chat_template.jinja").write_text("jinja")
    assert rendered() == "jinja"


def test_a_chat_has_one_bos(pieces):
    pieces.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    a, b = pieces.convert_tokens_to_ids(["▁a", "▁b"])
    assert pieces.apply_chat_template(CHAT) == [1, a]
    assert pieces.apply_chat_template([CHAT, [{"role": "user", "content": [{"text": "b"}]}]]) == [[1, a], [1, b]]


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        ("  {% for m in messages %}\n{{ m.role }}\n  {% break %}\n{% endfor %}\n", {}, "user\n"),
        ("{{ tools | tojson }}", {"tools": [{"z": "<é>", "a": 1}]}, '[{"z": "<é>", "a": 1}]'),
        ("{{ tools is none }} {{ enable_thinking }}", {"enable_thinking": False}, "True False"),
        ("<{% generation %}{{ messages[1].content }}{% endgeneration %}>", {}, "<b >"),
        ("{{ strftime_now('%Y')[:2] }}", {}, str(datetime.now().year)[:2]),
        ("{% for m in messages %}[{{ m.content }}] b {% endfor %}", {"continue_final_message": True}, "[a] b [b "),
        ("{% for m in messages %}[{{ m.content | trim }}]{% endfor %}", {"continue_final_message": True}, "[a][b"),
    ],
)
def test_rendering(pieces, template, options, expected):
    assert pieces.apply_chat_template(CHAT, tokenize=False, chat_template=template, **options) == expected


@pytest.mark.parametrize(
    ("messages", "template", "options", "error", "message"),
    [
        (CHAT, "{{ raise_exception('roles must alternate') }}", {}, RequestError, "roles must alternate"),
        (CHAT, "\n{% if %}", {}, PackageError, "line 2"),
        (CHAT, "{{ messages.__class__.__name__ }}", {}, RequestError, "unsafe"),
        (CHAT, "{{ messages.pop() }}", {}, RequestError, "unsafe"),
        (CHAT, "", {"continue_final_message": True}, RequestError, "does not write out"),
        (CHAT, "", {"continue_final_message": True, "add_generation_prompt": True}, RequestError, "set one"),
        ([], "", {}, RequestError, "non-empty list"),
        (["hello"], "", {}, RequestError, "message 0: expected a dict"),
        ([{"role": "user"}], "", {}, RequestError, "message 0: has no content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "", {}, RequestError, "not text"),
    ],
)
def test_a_bad_chat_is_refused(pieces, messages, template, options, error, message):
    with pytest.raises(error, match=message):
        pieces.apply_chat_template(messages, chat_template=template, **options)


@pytest.mark.hub
def test_a_real_tokenizer_matches_transformers(shared):
    golden = json.loads((shared / "exports/smollm2-135m-instruct.json").read_text())
    tokenizer = load_tokenizer(locate_tokenizer(golden["model"]))
    assert tokenizer.eos_token_id == golden["eos_token_id"]
    for case in golden["generations"]:
        if "messages" in case:
            assert tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True) == case["prompt_ids"]
        else:
            assert tokenizer.encode(case["prompt"]) == case["prompt_ids"]
        detokenizer = Detokenizer(tokenizer, case["prompt_ids"], stop=case["text"], include_stop=True)
        assert detokenizer.extend(case["new_ids"]) == len(case["new_ids"]) - (case["finish"] == "eos")
        assert detokenizer.text == case["text"]
