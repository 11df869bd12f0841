import random

import pytest

from accel.errors import RequestError
from accel.text import Detokenizer


def run(tokenizer, tokens, prompt=("▁a",), **options):
    detokenizer = Detokenizer(tokenizer, tokenizer.convert_tokens_to_ids(prompt), **options)
    return detokenizer.extend(tokenizer.convert_tokens_to_ids(tokens)), detokenizer.text, detokenizer.stop_reason


def as_bytes(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": ["DE"]}, (1, "", "DE")),
        ({"stop": ["FGH"]}, (3, "DE", "FGH")),
        ({"stop": "FGH", "include_stop": True}, (3, "DEFGH", "FGH")),
        ({"stop": ["DEF", "E"]}, (1, "D", "E")),
        ({"stop": ["aD"]}, (None, "DEFGHIJ", None)),  # the prompt is no part of the output
        ({"stop": ["G", "J"], "min_tokens": 2}, (4, "DEFGHI", "J")),
        ({"stop": ["GH"], "min_tokens": 2}, (3, "DEF", "GH")),
    ],
)
def test_stop_strings_that_end_inside_a_token_or_span_several(pieces, options, expected):
    assert run(pieces, ["DEF", "G", "HI", "J"], **options) == expected


@pytest.mark.parametrize("stop", [(), ["never"]])
def test_leading_spaces_and_special_tokens(pieces, stop):
    assert run(pieces, ["▁b", "</s>", "▁", "▁a"], stop=stop)[1] == " b  a"
    assert run(pieces, ["▁b"], prompt=["▁a", "</s>"], stop=stop)[1] == " b"
    assert run(pieces, ["▁b", "</s>"], stop=stop, skip_special_tokens=False)[1] == " b</s>"
    assert run(pieces, ["▁b"], prompt=[], stop=stop)[1] == "b"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": ["<s>"]}, (3, "G", "<s>")),
        ({"stop": ["<s>"], "include_stop": True}, (3, "G<s>", "<s>")),
        ({"stop": ["<s>"], "skip_special_tokens": False}, (3, "G</s>", "<s>")),
        ({"stop": ["<s>"], "min_tokens": 3}, (None, "GHIJ", None)),
        ({"stop": ["<s>H"]}, (4, "G", "<s>H")),
        ({"stop": ["</s><s>"]}, (3, "G", "</s><s>")),
        ({"stop": ["<s>J", "s", "J"]}, (5, "GHI", "J")),  # a piece of a skipped token's spelling is no match
        ({"stop": ["GH"]}, (4, "", "GH")),
    ],
)
def test_stop_strings_that_spell_a_special_token(pieces, options, expected):
    assert run(pieces, ["G", "</s>", "<s>", "HI", "J"], **options) == expected


def test_ordinary_tokens_can_spell_a_special_stop_string(pieces):
    assert run(pieces, ["G", *as_bytes("<s>"), "J"], stop=["<s>"]) == (4, "G", "<s>")


def test_characters_split_across_the_end_of_the_prompt(pieces):
    assert run(pieces, as_bytes("本"), prompt=as_bytes("日" * 9))[1] == "本"
    tokens = ["▁a", *as_bytes("🙂b")]
    assert run(pieces, tokens[3:], prompt=tokens[:3])[1] == "🙂b"
    assert run(pieces, tokens[3:], prompt=tokens[:3], stop="b") == (3, "🙂", "b")


@pytest.mark.parametrize("name", ["pieces", "byte_level"])
def test_any_text_in_any_steps_stops_where_a_plain_search_does(request, name):
    tokenizer, rng = request.getfixturevalue(name), random.Random(0)
    for _ in range(200):
        text, stop = ("".join(rng.choices("ab  e\né日🙂", k=length)) for length in (40, 2))
        prompt = tokenizer.encode("x🙂")
        ids = tokenizer.encode("x🙂" + text)[len(prompt) :]
        detokenizer, fed, taken = Detokenizer(tokenizer, prompt, stop=[stop]), 0, None
        while taken is None and fed < len(ids):
            step = rng.randint(1, 16)
            taken = detokenizer.extend(ids[fed : fed + step])
            fed += step if taken is None else taken
        assert detokenizer.text == text.split(stop)[0]
        assert detokenizer.stop_reason == (stop if stop in text else None)
        if stop in text:
            assert fed == next(
                n for n in range(len(ids) + 1) if stop in tokenizer.decode(prompt + ids[:n]).partition("x🙂")[2]
            )
            assert detokenizer.extend(ids) == 0


def test_without_stop_strings_nothing_is_decoded_until_the_end(pieces, monkeypatch):
    detokenizer = Detokenizer(pieces, pieces.encode("a"))
    with monkeypatch.context() as patch:
        patch.setattr(pieces, "decode", None)
        assert detokenizer.extend(pieces.encode("b a", add_special_tokens=False)) is None
    assert detokenizer.text == " b a"


def test_an_empty_stop_string_is_refused(pieces):
    with pytest.raises(RequestError, match="non-empty"):
        Detokenizer(pieces, [1], stop=["a", ""])
