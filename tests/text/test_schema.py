"""Patterns, lengths, sets, merges and recursion, on the automaton over bytes. jsonschema and `re` are the judges."""

import itertools
import json
import random
import re

import jsonschema
import pytest

from accel import RequestError, StructuredOutputsParams, UnsupportedError
from accel.text import token_table
from accel.text.building import Builder
from accel.text.patterns import literal
from accel.text.structured import ConstraintCompiler, expression, json_schema
from tests.text.walks import allows, allows_value, automaton_of, walks

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def test_random_patterns_with_lengths():
    """They share one automaton, each under a key of its own, so that one process compiles them all."""
    rng, schemas = random.Random(0), {}
    texts = ["".join(text) for length in range(5) for text in itertools.product('ab"é', repeat=length)]
    while len(schemas) < 40:
        atoms = (rng.choice(["a", "b", '"', "[aé]", "[^a]", "(?:ab|é)"]) for _ in range(rng.randint(1, 2)))
        body = "".join(atom + rng.choice(["", "", "?", "+", "*", "{2}"]) for atom in atoms)
        pattern = rng.choice(["^{}", "{}$", "^{}$", "{}"]).format(body)
        least = rng.randint(0, 3)
        lengths = rng.choice([{}, {"minLength": least}, {"minLength": least, "maxLength": least + rng.randint(0, 2)}])
        judge = jsonschema.Draft202012Validator({"pattern": f"^{body}$" if pattern == body else pattern, **lengths})
        if any(map(judge.is_valid, texts)):
            schemas[f"k{len(schemas)}"] = {"pattern": pattern, **lengths}, judge
    automaton = automaton_of({"anyOf": [record([key], **{key: schema}) for key, (schema, _) in schemas.items()]})
    for key, (schema, judge) in schemas.items():
        allowed = [text for text in texts if allows_value(automaton, {key: text})]
        assert allowed == list(filter(judge.is_valid, texts)), schema
    for text in walks(automaton, 400):
        ((key, value),) = json.loads(text).items()
        schemas[key][1].validate(value)


PETS = [record(kind={"const": kind, "default": kind}, age=DIGIT) for kind in ("cat", "dog")]
MANY = list("abcdefgh")


@pytest.mark.parametrize(
    ("schema", "inside", "outside"),
    [
        ({"pattern": "^SKU-"}, ["SKU-", 'SKU-1\n"é'], ["SKU", "xSKU-"]),
        ({"pattern": r"^a|b$|c"}, ["ax", "xb", "c"], ["xa", "bx", "cc"]),
        (
            {"format": "email", "pattern": r"@acme\.org$", "maxLength": 12},
            ["abc@acme.org"],
            ["abcd@acme.org", "a@b.org"],
        ),
        ({"format": "uri", "maxLength": 2083}, ["http://a.bc/" + "d" * 2071], ["http://a.bc/" + "d" * 2072, "a.bc"]),
        (
            {"format": "ipv6"},
            ["::", "::1", "1::", "1:2:3:4:5:6:7:8", "1:2:3::5:6:7:8"],
            ["1::2::3", "1:2:3:4::5:6:7:8"],
        ),
        ({"format": "duration"}, ["P1D", "PT1H30S", "P1Y2M3DT4H5M6.5S", "P2W"], ["P", "PT", "P1H", "P1DT"]),
        (
            {"anyOf": [{"maxLength": 2}, {"minLength": 4, "maxLength": 5}, {"const": "abc"}]},
            ["é", "abc", "abcde"],
            ["abd"],
        ),
        ({"items": {"enum": [1, 12, "a,", True]}, "uniqueItems": True}, [[], [12, True, 1, "a,"]], [[1, 12, 1]]),
        ({"items": {"enum": MANY}, "uniqueItems": True, "minItems": 2}, [MANY, ["a", "h"]], [["a"], ["b", "b"]]),
        ({"items": DIGIT, "uniqueItems": True, "maxItems": 2}, [[0, 9]], [[1, 1], [1, 2, 3], [10]]),
        ({"items": STRING, "uniqueItems": True, "maxItems": 1}, [["a"]], [["a", "b"]]),
        ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": DIGIT}, [{}, {"a": 1, "b": 2}], [{"c": 1}]),
        ({"propertyNames": {"maxLength": 1}, "minProperties": 1, "maxProperties": 1}, [{"a": 1}], [{}, {"ab": 1}]),
        ({"patternProperties": {"^x": DIGIT}}, [{"x1": 1, "x2": 2}], [{"x": 10}]),
        ({**record(a=DIGIT, b=DIGIT, c=False), "minProperties": 1}, [{"b": 1}], [{}, {"c": 1}]),
        ({"oneOf": PETS}, [{"kind": "dog", "age": 1}], [{"age": 1}, {}]),
        ({"oneOf": [{"oneOf": PETS}, record(kind={"enum": ["ox"]})]}, [{"kind": "cat"}, {"kind": "ox"}], [{}]),
        (
            {"allOf": [record("a", a=INTEGER), record("b", a=DIGIT, b=STRING)]},
            [{"a": 1, "b": ""}],
            [{"a": 10, "b": ""}],
        ),
        ({"allOf": [{**record(a=DIGIT), "additionalProperties": False}, record(b=DIGIT)]}, [{"a": 1}], [{"b": 1}]),
        ({"$ref": "#/$defs/d", "minimum": 5, "$defs": {"d": DIGIT}}, [5, 9], [4, 10]),
        ({"anyOf": [STRING, {"type": "null"}], "maxLength": 1}, ["a", None], ["ab"]),
        ({**record(a=DIGIT, b=DIGIT), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{}]),
    ],
)
def test_the_edges_can_be_written_and_all_that_is_written_is_valid(schema, inside, outside):
    automaton = automaton_of(schema)
    assert [value for value in inside + outside if allows_value(automaton, value)] == inside
    judge = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    for value in [*inside, *map(json.loads, walks(automaton))]:
        judge.validate(value)


def test_a_long_string_is_counted_exactly():
    automaton = automaton_of({"minLength": 1500, "maxLength": 2000})
    for character in "a", "\n", "😀":
        assert [allows_value(automaton, character * n) for n in (1499, 1500, 2000, 2001)] == [False, True, True, False]


def test_a_rough_count_is_never_too_low():
    automaton, rng = automaton_of({"minLength": 10, "maxLength": 100}, exact=32), random.Random(0)
    for length in range(120):
        assert allows_value(automaton, "a" * length) == (10 <= length <= 100)
        mixed = "".join(rng.choices("a\né😀", [20, 1, 1, 1], k=length))
        if not 32 < length <= 100:
            assert allows_value(automaton, mixed) == (10 <= length <= 32)
    assert allows_value(automaton, "é" * 32 + "a" * 68)
    assert allows_value(automaton, "a" * 50 + "é" + "a" * 34)


def test_a_table_with_no_room_counts_roughly_and_says_so(byte_level, monkeypatch, caplog):
    monkeypatch.setattr(token_table, "MAX_TABLE_ENTRIES", 60_000)
    eos = byte_level.eos_token_id
    compiler = ConstraintCompiler(byte_level, len(byte_level), [eos])
    constraint = compiler.compile(StructuredOutputsParams(json={"maxLength": 500}))
    assert "too large to count every 'maxLength' exactly" in caplog.text
    quote, letter = (constraint.token_class[byte_level.encode(text, False)[0]] for text in '"a')
    state, length = constraint.next_state[0, quote], 0
    while (state := constraint.next_state[state, letter]) >= 0:
        length += 1
    assert length == 500


@pytest.mark.parametrize("depth", [0, 3, 6])
def test_recursion_goes_to_the_stated_depth(depth):
    node = record(["next", "all"], next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}, all={"const": []})
    chain = {"$ref": "#/$defs/node", "$defs": {"node": node}}
    for schema, value, wrap in (
        (chain, {"next": None, "all": []}, lambda inner: {"next": inner, "all": []}),
        ({"type": "array", "items": {"$ref": "#"}}, [], lambda inner: [inner]),
        (record(a={"$ref": "#"}), {}, lambda inner: {"a": inner}),
    ):
        automaton = automaton_of(schema, max_recursion=depth)
        for level in range(depth + 2):
            assert allows_value(automaton, value) == (level <= depth)
            value = wrap(value)


def test_keywords_that_assert_nothing_are_ignored():
    void = {"$id": "a.json", "$anchor": "a", "example": 1, "nullable": True, "unit": "kg", "format": "int32"}
    void |= {"contentMediaType": "text/plain", "maxLength": 1, "if": STRING, "additionalItems": False, "minContains": 1}
    with_them, without = (StructuredOutputsParams(json=record(a=schema)) for schema in (INTEGER | void, INTEGER))
    assert expression(with_them) == expression(without)


def test_one_message_lists_all_that_cannot_be_enforced():
    schema = record(
        tags={"items": STRING, "uniqueItems": True, "contains": STRING},
        code={"type": "string", "pattern": "^(?!a)", "format": "colour", "maxlength": 3},
        day={"format": "date", "not": {"const": "2000-01-01"}},
        size={"type": "integer", "multipleOf": 1009, "minimum": 1},
    )
    with pytest.raises(UnsupportedError) as refusal:
        automaton_of(schema)
    listed = re.findall(r"^  '(\w+)' at #/properties/(\w+): \S.{10,}$", str(refusal.value), re.MULTILINE)
    assert sorted(listed) == [
        *(("contains", "tags"), ("format", "code"), ("maxlength", "code"), ("multipleOf", "size")),
        *(("not", "day"), ("pattern", "code"), ("uniqueItems", "tags")),
    ]

    names = json.loads(str(refusal.value).rpartition("ignore_keywords=")[2])
    with pytest.raises(UnsupportedError, match=r"enforced:\n  'contains' at [^\n]*\nOr"):
        automaton_of(schema, ignore_keywords=names[1:])
    automaton = automaton_of(schema, ignore_keywords=names)
    assert allows_value(automaton, {"tags": ["a", "a"], "code": "apple", "day": "2000-01-01", "size": 1})
    assert not any(allows_value(automaton, value) for value in ({"day": "today"}, {"size": 0}))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"if": STRING, "then": STRING}, "if"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"type": "object", "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"items": {"$id": "b.json", "$ref": "#"}}, "$id"),
        ({"max_length": 3}, "max_length"),
        ({"minProperties": 2}, "minProperties"),
        ({**record(a=STRING, b=STRING), "maxProperties": 1}, "maxProperties"),
        ({**record(ab=STRING), "propertyNames": {"maxLength": 1}}, "propertyNames"),
        ({**record(a=STRING), "patternProperties": {"a": INTEGER}}, "patternProperties"),
        ({"enum": ["a"], "pattern": "b"}, "pattern"),
        ({"allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, "pattern"),
        ({"oneOf": [{"anyOf": [STRING, INTEGER]}, DIGIT]}, "oneOf"),
    ],
)
def test_a_keyword_that_is_not_enforced_is_named(schema, keyword):
    with pytest.raises(UnsupportedError, match=re.escape(f"'{keyword}' at #")):
        automaton_of(schema)
    assert expression(StructuredOutputsParams(json=schema, ignore_keywords=[keyword]))


def test_references_that_multiply_with_no_value_are_refused_in_time(monkeypatch):
    monkeypatch.setattr("accel.text.schema.MAX_VISITS", 1000)
    with pytest.raises(RequestError, match=r"over 1,000 schemas \(the schema is recursive, and max_recursion is 16\)"):
        automaton_of({"anyOf": [{"$ref": "#"}] * 9}, max_recursion=16)


def test_an_expression_can_be_wrapped_in_text():
    inner = expression(StructuredOutputsParams(json=DIGIT))
    automaton = Builder(f"(?:{literal('<n>')}{inner}{literal('</n>')})+").automaton()
    assert [allows(automaton, text) for text in ("<n>0</n><n>9</n>", "<n>10</n>", "<n>\x010;</n>")] == [
        True,
        False,
        False,
    ]


def test_the_plain_schema():
    assert json_schema(DIGIT) == json_schema("\ufeff" + json.dumps(DIGIT)) == DIGIT
