"""Seeded ranges: every value at an edge can be written, and nothing outside. Decimal and jsonschema are the judges."""

import json
import math
import operator
import random
from decimal import Decimal, localcontext

import jsonschema
import pytest

from accel import RequestError
from accel.text import parts
from accel.text.keywords import Problems
from accel.text.scalars import number_part
from tests.text.walks import allows, automaton_of, walks

HOLDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: value % step == 0,
}


def is_valid(schema, text):
    with localcontext(prec=5000):
        return all(holds(Decimal(text), Decimal(str(schema[name]))) for name, holds in HOLDS.items() if name in schema)


def random_range(rng, kind):
    def bound():
        digits = rng.choice([0, 1, 9, 10, 99, 100, 101, rng.randrange(10**3), rng.randrange(10**8)])
        value = rng.choice([-1, 1]) * digits
        return rng.choice([value, value, value / 10, value / 1000])

    low, high = sorted([bound(), bound()])
    schema = {"type": kind}
    sides = rng.choice(["low", "high", "low high", "low high"])
    if "low" in sides:
        schema[rng.choice(["minimum", "exclusiveMinimum"])] = low
    if "high" in sides:
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
    if rng.random() < 0.35:
        schema["multipleOf"] = rng.choice([2, 3, 5, 7, 10, 60, 500, 0.5, 0.25, 0.01, 1.5])
    return schema


def near_the_edges(schema):
    step = Decimal(str(schema.get("multipleOf", 1)))
    edges = [Decimal(0), *(Decimal(str(schema[name])) for name in HOLDS if name in schema)]
    values = {edge * factor for edge in edges for factor in map(Decimal, ("1", "-1", "10", "0.1"))}
    values |= {(edge // step + count) * step for edge in edges for count in range(-3, 4)}
    values |= {edge + sign * Decimal(10) ** power for edge in edges for sign in (-1, 1) for power in range(-6, 3)}
    if schema["type"] == "integer":
        return {str(rounded(value)) for value in values for rounded in (math.floor, math.ceil)}
    texts = {format(value + 0, "f") for value in values}
    return texts | {text + ("00" if "." in text else ".0") for text in texts}


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_random_ranges(kind):
    rng, judged = random.Random(kind), set()
    for _ in range(80):
        schema = random_range(rng, kind)
        expected = {text: is_valid(schema, text) for text in near_the_edges(schema)}
        try:
            part = number_part(schema, kind == "integer", "#", Problems(set()))
        except RequestError:
            assert not any(expected.values()), schema
            continue
        automaton = parts.part_automaton(part, {}, None)
        assert {text: allows(automaton, text) for text in expected} == expected, schema
        judged |= set(expected.values())
        bounds = {name: value for name, value in schema.items() if name != "multipleOf"}  # jsonschema divides floats
        as_floats = jsonschema.Draft202012Validator(bounds)
        for text in walks(automaton, 10):
            assert is_valid(schema, text), (schema, text)
            as_floats.validate(json.loads(text))
    assert judged == {True, False}


@pytest.mark.parametrize(
    ("schema", "inside", "outside"),
    [
        ({"type": "integer", "minimum": 1, "maximum": 5}, ["1", "5"], ["0", "6", "01", "1.0", "1e0", "-1", "", "+1"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [2**63, "-0"]),
        ({"type": "integer", "multipleOf": 25_000}, [0, -75_000, 10**20], [2_500, 25, 30_000]),
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["0.9999999999999999"], ["0." + "9" * 17, "0.0", "0.5e1"]),
        (
            {"exclusiveMinimum": 0},
            ["0." + "0" * 323 + "5", 10**30],
            ["0." + "0" * 400 + "1"],
        ),  # a float reads that as 0
        ({"minimum": 1e-7, "maximum": 1e22}, ["0.0000001", 10**22], ["0.00000009", 10**22 + 1]),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}, [1, 2], [0]),
        ({"anyOf": [{"type": "integer", "maximum": 12}, {"minimum": 12.5, "maximum": 120}]}, [1, 12, 12.5, 120], [1.5]),
        ({"allOf": [{"multipleOf": 4, "minimum": 0}, {"type": "integer", "multipleOf": 6}]}, [0, 12], [4, 6, -12]),
        ({"enum": [1, 2, 3, 4, "a"], "minimum": 2, "multipleOf": 2}, [2, 4, '"a"'], [1, 3]),
    ],
)
def test_ranges_in_schemas(schema, inside, outside):
    automaton = automaton_of(schema)
    assert [text for text in inside + outside if allows(automaton, str(text))] == inside
