"""Tables are walked with NumPy. What they write is judged by jsonschema and `re`, and read by the tokenizer itself."""

import datetime
import itertools
import json
import re
import uuid
from typing import Literal

import jsonschema
import numpy as np
import pytest

from accel import RequestError, UnsupportedError
from accel import StructuredOutputsParams as Params
from accel.text import building, load_tokenizer, structured, token_table
from accel.text.structured import ConstraintCompiler
from tests.tiny_models import save_tokenizer

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag}, tag: INTEGER}, "required": ["kind"]}


class Harness:
    def __init__(self, tokenizer):
        self.tokenizer, self.eos = tokenizer, tokenizer.eos_token_id
        self.compile = ConstraintCompiler(tokenizer, len(tokenizer) + 5, [self.eos]).compile  # a padded vocabulary

    def accepts(self, constraint, text):
        state = 0
        for token in [*self.tokenizer.encode(text, add_special_tokens=False), self.eos]:
            if (state := constraint.next_state[state, constraint.token_class[token]]) < 0:
                return False
        return True

    def samples(self, params, count=100):
        """Random walks that take each class of tokens alike, so meet the rare ones: escapes, parts of characters."""
        constraint, random, texts = self.compile(params), np.random.default_rng(0), []
        assert (constraint.next_state >= 0).any(1).all(), "a state allows no token"
        context = self.tokenizer.encode("a")
        for _ in range(count):
            state, tokens = 0, []
            while len(tokens) < 1500 and self.eos not in tokens[-1:]:
                kind = random.choice(np.flatnonzero(constraint.next_state[state] >= 0))
                tokens.append(int(random.choice(np.flatnonzero(constraint.token_class == kind))))
                state = constraint.next_state[state, kind]
            if tokens[-1] == self.eos:
                texts.append(self.tokenizer.decode(context + tokens[:-1]).removeprefix(self.tokenizer.decode(context)))
        assert len(texts) > count / 2
        return texts


@pytest.fixture(scope="module")
def harness(byte_level):
    return Harness(byte_level)


@pytest.mark.parametrize(
    ("schema", "instances"),
    [
        ({"type": ["null", "boolean", "number"]}, [None, True, -0.5, 1e-7, 12]),
        ({"type": "string", "minLength": 2, "maxLength": 4}, ["é\n", '"\\\x01😀']),
        ({"type": "string", "pattern": r'^a|[^b]{2}\d$|"\\.'}, ["a", '\n"7', '"\\é']),
        ({"enum": ['a"b', "a.", 1, 10, 1.5, None, {"k": [1]}]}, ['a"b', 1, 10, 1.5, None, {"k": [1]}]),
        ({"type": "integer", "enum": [1, "1", True]}, [1]),
        ({"properties": {'q"(.': INTEGER, "b": INTEGER, "é": STRING}}, [{}, {"b": 1}, {'q"(.': 1, "é": ""}]),
        ({"properties": dict.fromkeys("abcd", INTEGER), "required": ["d", "b"]}, [{"b": 1, "d": 2}]),
        ({"required": ["x"], "additionalProperties": INTEGER}, [{"x": 1}]),
        ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a": 1, "b": 2}]),
        ({"type": "object", "additionalProperties": False}, [{}]),
        ({"items": INTEGER, "minItems": 2, "maxItems": 3, "uniqueItems": False}, [[1, 2], [1, 2, 3]]),
        ({"type": "array", "maxItems": 0}, [[]]),
        ({"prefixItems": [STRING], "items": INTEGER, "minItems": 3, "maxItems": 4}, [["", 1, 2], ["", 1, 2, 3]]),
        ({"prefixItems": [STRING, INTEGER], "maxItems": 1}, [["a"]]),
        ({"anyOf": [INTEGER, {"type": "number"}, {"allOf": [STRING]}], "title": "t", "x-own": 1}, [1, 1.5, "a"]),
        ({"oneOf": [tagged("a"), {"$ref": "#/$defs/a~1b"}, STRING], "$defs": {"a/b": tagged("b")}}, [{"kind": "b"}]),
        ({"properties": {"minimum": {}}}, [{"minimum": [{"a": [1, None]}]}]),
    ],
)
def test_whatever_a_table_allows_is_valid(harness, schema, instances):
    validator = jsonschema.Draft202012Validator(schema)
    for text in harness.samples(Params(json=schema)):
        validator.validate(json.loads(text))
    for instance in instances:
        text = json.dumps(instance, ensure_ascii=False, separators=(",", ":"))
        assert harness.accepts(harness.compile(Params(json=schema)), text), text


def test_strings_hold_only_whole_characters_and_valid_escapes(harness):
    texts = harness.samples(Params(json={"type": "string", "minLength": 6, "maxLength": 6}), 300)
    assert all(len(json.loads(text).encode().decode()) == 6 for text in texts)
    assert not any("\ufffd" in text for text in texts)
    assert {len(character.encode()) for text in texts for character in text} == {1, 2, 3, 4}
    assert any("\\u" in text for text in texts)


@pytest.mark.parametrize(
    ("name", "parse", "example"),
    [
        ("date", datetime.date.fromisoformat, "2024-02-29"),
        ("time", datetime.time.fromisoformat, "23:59:01.5+01:00"),
        ("date-time", datetime.datetime.fromisoformat, "2000-02-29T00:00:00Z"),
        ("uuid", uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
        ("ipv4", str, "10.0.255.1"),
        ("email", str, "a.b+c@example.org"),
        ("uri", str, "https://example.org:80/a%20b?c=1"),
    ],
)
def test_formats(harness, name, parse, example):
    params = Params(json={"type": "string", "format": name})
    for value in map(json.loads, harness.samples(params)):
        parse(value)
        jsonschema.Draft202012Validator.FORMAT_CHECKER.check(value, name)
    assert harness.accepts(harness.compile(params), f'"{example}"')
    assert not harness.accepts(harness.compile(params), '"2100-02-29"')


@pytest.mark.parametrize(
    "pattern",
    ["a|ab", "^a*?b?$", r"(?P<x>a|b){,2}\.", "[^a]1", r"\d\W|\w", "[]a[&&]+", "a{b}|", r"\x61\N{DIGIT ONE}.", "(a*)*é"],
)
def test_a_regex_allows_what_python_matches(harness, pattern):
    constraint = harness.compile(Params(regex=pattern))
    for length in range(4):
        for text in map("".join, itertools.product("ab1.]&{\n" + "é" * ("\\w" not in pattern), repeat=length)):
            assert harness.accepts(constraint, text) == bool(re.fullmatch(pattern, text)), text
    assert all(re.fullmatch(pattern, text) for text in harness.samples(Params(regex=pattern), 30))


def test_choices_are_literal_and_may_begin_one_another(harness):
    choices = ["yes", "yes sir", "a.b|(c", "ü😀", ""]
    assert set(harness.samples(Params(choice=choices))) == set(choices)


def test_json_object(harness):
    params = Params(json_object=True)
    assert all(isinstance(json.loads(text), dict) for text in harness.samples(params, 20))
    assert harness.accepts(harness.compile(params), '{"a": [{"b": [1, "c"]}], "d": null}')


def test_a_pydantic_class(harness):
    pydantic = pytest.importorskip("pydantic")

    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        born: datetime.date | None = None

    class Owner(pydantic.BaseModel):
        pets: list[Pet]
        place: tuple[int, bool]

    owners = list(map(Owner.model_validate_json, harness.samples(Params(json=Owner))))
    assert any(owner.pets for owner in owners)
    assert harness.compile(Params(json=Owner)) is harness.compile(Params(json=Owner.model_json_schema()))


def test_whitespace_and_additional_properties(harness):
    texts = '{"a":[1,2]}', '{"a": [1, 2]}', '{\n  "a": [1, 2]\n}'
    schema = {"properties": {"a": {"items": INTEGER}}}
    for options, count in (({"disable_any_whitespace": True}, 1), ({}, 2), ({"whitespace_pattern": r"\s*"}, 3)):
        constraint = harness.compile(Params(json=schema, **options))
        assert [text for text in texts if harness.accepts(constraint, text)] == list(texts[:count])
    closed = Params(json={"type": "object"}, disable_additional_properties=True, disable_any_whitespace=True)
    assert set(harness.samples(closed, 5)) == {"{}"}


def test_sentencepiece_spaces_and_fallback_bytes(pieces):
    harness = Harness(pieces)
    assert set(harness.samples(Params(choice=[" a b", "DEFG", "é▁"]))) == {" a b", "DEFG", "é▁"}
    constraint = harness.compile(Params(regex="(?:.|\n)*"))
    allowed = constraint.next_state[0, constraint.token_class] >= 0
    assert allowed[pieces.convert_tokens_to_ids(["▁a", "<0xC3>", "</s>"])].all()
    assert not allowed[[*pieces.convert_tokens_to_ids(["<s>", "<unk>", "<0x80>"]), len(pieces)]].any()


def test_dead_ends_are_removed_and_equal_tokens_merged():
    by_byte = np.full((4, 256), -1)  # "ab" or "cd"
    by_byte[[0, 1, 0, 2], list(b"abcd")] = 1, 3, 2, 3
    accepts, tokens = np.arange(4) == 3, [b"", b"a", b"c", b"b", b"b", b"x", b"ab"]
    constraint = token_table.TokenTables(tokens, [0]).build(by_byte, accepts)
    assert (constraint.next_state[0, constraint.token_class] >= 0).tolist() == [0, 1, 0, 0, 0, 0, 1]  # no "d" follows
    assert constraint.next_state.shape == (4, 5)
    with pytest.raises(RequestError, match="no text that it allows can be written"):
        token_table.TokenTables(tokens[:3], [0]).build(by_byte, accepts)


def test_the_cache_is_bounded_and_follows_changes(byte_level, monkeypatch):
    compile_, params = Harness(byte_level).compile, Params(json={"enum": [1]})
    first = compile_(params)
    assert compile_(Params(json='{ "enum": [1] }')) is first
    params.json["enum"].append(2)
    assert compile_(params) is not first
    monkeypatch.setattr(structured, "CACHE_BYTES", 8000)
    for index in range(10):
        compile_(Params(choice=[str(index)]))
    assert compile_(Params(json={"enum": [1]})) is not first


def nested(depth, wrap):
    schema = INTEGER
    for _ in range(depth):
        schema = wrap(schema)
    return schema


DOUBLING = {f"d{n}": {"prefixItems": [{"$ref": f"#/$defs/d{n + 1}"}] * 9} for n in range(12)} | {"d12": STRING}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one .* has none"),
        ({"regex": "a", "json_object": True}, "has regex and json_object"),
        ({"grammar": "root ::= 'a'"}, "no option grammar"),
        ({"choice": "ab"}, "a list of one or more strings"),
        ({"choice": []}, "a list of one or more strings"),
        ({"choice": ["\ud800"]}, "lone surrogate"),
        ({"choice": ["a" * 70_000]}, "70,001 bytes"),
        ({"json": int}, "a schema as a dict"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[]"}, "must be an object"),
        ({"json": {"const": float("nan")}}, "not a finite number"),
        ({"json": {"enum": {1}}}, "not JSON"),
        ({"json": {"type": "str"}}, "'type' must name JSON types"),
        ({"json": {"enum": []}}, "leave no value"),
        ({"json": {"minItems": 3, "maxItems": 2}}, r"'minItems' \(3\) and 'maxItems' \(2\)"),
        ({"json": {"maxLength": "3"}}, "'maxLength' must be of type integer"),
        ({"json": {"required": ["a"], "additionalProperties": False}}, "'a' is required"),
        ({"json": {"format": "colour"}}, "'format' at #: 'colour' is not a known format"),
        ({"json": {"pattern": "a{5}", "maxLength": 3}}, "at # allows no string"),
        ({"json": {"enum": ["abc"], "maxLength": 1}}, "leave no value"),
        ({"json": {"anyOf": [STRING], "type": "null"}}, "allows no value"),
        ({"json": {"properties": {"a": {"minimum": 2, "maximum": 1}}}}, "#/properties/a: no number has 'minimum' 2"),
        ({"json": {"type": "integer", "minimum": 0.1, "maximum": 0.9}}, "no integer has"),
        ({"json": {"minimum": "1"}}, "'minimum' must be a number"),
        ({"json": {"maximum": 10**400}}, "past the range of a float"),
        ({"json": {"multipleOf": 0}}, "must be above 0"),
        ({"json": {"items": {"enum": [1]}, "uniqueItems": True, "minItems": 2}}, "only 1 different items"),
        ({"json": {"anyOf": [{"minimum": n} for n in range(1001)]}}, "1,001 different ranges"),
        ({"json": STRING, "ignore_keywords": "not"}, "a list of keywords"),
        ({"json": STRING, "max_recursion": 17}, "from 0 to 16"),
        ({"json": {"oneOf": [INTEGER, {"type": "number"}]}}, "'oneOf' at #: it needs"),
        ({"json": {"oneOf": [tagged("a"), tagged("a")]}}, "'oneOf' at #: it needs"),
        ({"json": {"items": {"$ref": "#"}, "minItems": 1}}, "#/items: every value needs more than 3 levels"),
        ({"json": {"$ref": "#/$defs/a"}}, "does not exist"),
        ({"json": {"$ref": "other.json#/a"}}, "must point into this schema"),
        ({"json": {"$ref": "#/$defs/d0", "$defs": DOUBLING}}, "too large: it expands to .* the most is 2,000,000"),
        ({"json": nested(25, lambda inner: {"items": inner})}, "too large"),
        ({"json": nested(40, lambda inner: {"allOf": [inner]})}, "more than 32 deep"),
        ({"json": "[" * 100_000}, "more than 32 deep"),
        ({"json": {"title": "a" * 10**6}}, "1,000,013 characters"),
        ({"json": STRING, "whitespace_pattern": "x"}, "whitespace_pattern: 'x' at character 0"),
        ({"json": {"anyOf": [{"pattern": "".join(f"[a{n}]" for n in range(k))} for k in (1, 201)]}}, "201 different"),
        ({"regex": "("}, "not a regular expression"),
        ({"regex": "a(?=b)"}, r"'\(\?=' at character 1 is not supported"),
        ({"regex": r"(a)\1"}, "not supported"),
        ({"regex": "(?i)a"}, "not supported"),
        ({"regex": "a^b"}, "not supported"),
        ({"regex": "a*+a"}, "not supported"),
        ({"regex": "a{99999}"}, "more than 10,000 times"),
        ({"regex": "[ab]*a[ab]{16}"}, "has 131,07. states, and the most is 65,534"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_say_why(harness, options, message):
    with pytest.raises((RequestError, UnsupportedError), match=message):
        harness.compile(Params(**options))


def test_an_exponential_automaton_is_stopped_once(harness, monkeypatch):
    monkeypatch.setattr(building, "COMPILE_SECONDS", 1)
    for _ in range(2):
        with pytest.raises(RequestError, match="takes over 1 s or 1,024 MiB"):
            harness.compile(Params(regex="[ab]*a[ab]{40}"))
        monkeypatch.setattr(building, "_in_subprocess", None)


@pytest.mark.parametrize("limit", ["MAX_TABLE_ENTRIES", "MAX_WORKING_ENTRIES"])
def test_a_large_table_is_refused_with_its_size(byte_level, monkeypatch, limit):
    monkeypatch.setattr(token_table, limit, 1000)
    with pytest.raises(RequestError, match=r"its table has \d+ states x (over )?\d+ classes of tokens"):
        Harness(byte_level).compile(Params(json={"maxLength": 20}))


def test_a_vocabulary_of_words_is_refused(tmp_path):
    save_tokenizer(tmp_path)
    with pytest.raises(UnsupportedError, match="byte-level or SentencePiece"):
        ConstraintCompiler(load_tokenizer(tmp_path), 64, [1])
