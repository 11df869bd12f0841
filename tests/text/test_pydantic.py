"""Everyday Pydantic fields. Pydantic itself judges what is written."""

import datetime
import email.headerregistry
import enum
import ipaddress
import json
import pathlib
import uuid
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from accel import RequestError, SamplingParams, StructuredOutputsParams, UnsupportedError
from tests.text.walks import allows_value, automaton_of, walks


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str = Field(max_length=8)


class Tree(BaseModel):
    label: Colour
    children: list["Tree"] = []


def field(kind, **rules):
    return Annotated[kind, Field(**rules)]


def check_email(text):
    """The lengths of RFC 5321, in place of `EmailStr`, which needs one more package."""
    address = email.headerregistry.Address(addr_spec=text)
    assert len(text) <= 254
    assert len(address.username) <= 64
    assert all(1 <= len(label) <= 63 for label in address.domain.split("."))
    return text


Email = Annotated[str, pydantic.AfterValidator(check_email), pydantic.WithJsonSchema({"format": "email"})]

# Each type, with the JSON of a value that it must be able to write.
FIELDS = {
    "str": (str, "a"),
    "int": (int, -3),
    "float": (float, 1.5),
    "bool": (bool, True),
    "any": (Any, [1]),
    "optional": (str | None, None),
    "literal": (Literal["a", 1], 1),
    "enum": (field(Colour, description="A colour", examples=["red"], json_schema_extra={"unit": "hue"}), "red"),
    "int enum": (Level, 2),
    "rating": (field(int, ge=1, le=5), 5),
    "optional rating": (field(int | None, ge=1, le=5), 1),
    "positive int": (pydantic.PositiveInt, 1),
    "negative float": (pydantic.NegativeFloat, -0.001),
    "probability": (field(float, ge=0, le=1), 1.0),
    "open interval": (field(float, gt=-0.5, lt=2.25), 2.249),
    "bounded union": (field(int | float, ge=1), 1.5),
    "multiple": (field(int, multiple_of=15), 45),
    "half stars": (field(float, ge=0, le=5, multiple_of=0.5), 4.5),
    "decimal": (Decimal, 1.25),
    "money": (field(Decimal, ge=0, max_digits=6, decimal_places=2), 9999.99),
    "three digits": (field(Decimal, max_digits=3), -1.25),
    "short text": (field(str, min_length=1, max_length=20), "é" * 20),
    "long text": (field(str, max_length=2000), "a" * 2000),
    "prefix": (field(str, pattern="^SKU-"), "SKU-12"),
    "code": (field(str, pattern=r"^[A-Z]+\d*$", min_length=3, max_length=6), "AB1234"),
    "http url": (pydantic.HttpUrl, "https://example.org/a?b=1"),
    "any url": (pydantic.AnyUrl, "http://example.org"),
    "email": (Email, "a.b+c@mail.example.org"),
    "uuid": (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
    "uuid4": (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    "date": (datetime.date, "2024-02-29"),
    "datetime": (datetime.datetime, "2024-02-29T12:00:00Z"),
    "naive datetime": (pydantic.NaiveDatetime, "2024-02-29T12:00:00"),
    "time": (datetime.time, "12:00:00Z"),
    "duration": (datetime.timedelta, "P1DT2H0.5S"),
    "ipv4": (ipaddress.IPv4Address, "10.0.0.1"),
    "ipv6": (ipaddress.IPv6Address, "fe80::1"),
    "any ip": (pydantic.IPvAnyAddress, "::1"),
    "interface": (pydantic.IPvAnyInterface, "10.0.0.1/24"),
    "path": (pathlib.Path, "/tmp/a"),
    "secret": (pydantic.SecretStr, "hunter2"),
    "bytes": (field(bytes, max_length=4), "abcd"),
    "base64": (pydantic.Base64Bytes, "YQ=="),
    "list": (field(list[field(int, gt=0)], min_length=1, max_length=3), [1, 2, 3]),
    "tuple": (tuple[field(float, ge=-90, le=90), str], [-90, ""]),
    "long tuple": (tuple[int, ...], [1, 2]),
    "set of enums": (field(set[Colour], min_length=2), ["green", "red"]),
    "set of strings": (set[str], ["a"]),
    "dict": (dict[str, float], {"a": 1.5}),
    "enum keys": (dict[Colour, int], {"red": 1, "green": 2}),
    "int keys": (dict[int, str], {"-1": "a"}),
    "float keys": (dict[float, str], {"-0.5": "a"}),
    "bool keys": (dict[bool, int], {"true": 1}),
    "int enum keys": (dict[Level, str], {"2": "a"}),
    "pattern keys": (dict[field(str, pattern="^x-", max_length=4), int], {"x-ab": 1}),
    "nested": (Cat, {"lives": 9}),
    "union": (Cat | Dog, {"name": "Rex"}),
    "discriminated": (field(Cat | Dog, discriminator="kind"), {"kind": "dog", "name": "Rex"}),
    "recursive": (Tree, {"label": "red", "children": [{"label": "green", "children": [{"label": "red"}]}]}),
}
REFUSED = {"set of strings": "uniqueItems"}


def model_of(*names):
    return pydantic.create_model("Row", **{name.replace(" ", "_") + "_": (FIELDS[name][0], ...) for name in names})


def test_nine_in_ten_types_are_accepted():
    assert len(FIELDS) >= 34
    assert len(REFUSED) <= len(FIELDS) / 10


@pytest.mark.parametrize("name", FIELDS)
def test_all_that_is_written_validates(name):
    model = model_of(name)
    if name in REFUSED:
        with pytest.raises(UnsupportedError, match=REFUSED[name]):
            automaton_of(model)
    automaton = automaton_of(model, ignore_keywords=[REFUSED[name]] if name in REFUSED else None)
    example = dict.fromkeys(model.model_fields, FIELDS[name][1])
    assert allows_value(automaton, example)
    for text in [json.dumps(example), *walks(automaton, 40)]:
        model.model_validate_json(text)


def test_a_decimal_whose_digits_are_in_a_pattern():
    """As Pydantic 2.12 writes `max_digits=5, decimal_places=2`."""
    pattern = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
    automaton = automaton_of({"anyOf": [{"type": "number", "minimum": 0}, {"type": "string", "pattern": pattern}]})
    assert [value for value in (0, 999.99, 1000, 1.234, -1, "a") if allows_value(automaton, value)] == [0, 999.99]


def test_a_pattern_with_a_unicode_property_can_be_ignored():
    model = pydantic.create_model("Row", name=(str, Field(pattern=r"^\p{L}+$")))
    with pytest.raises(UnsupportedError, match="'pattern' at #/properties/name: Unicode properties"):
        automaton_of(model)
    assert allows_value(automaton_of(model, ignore_keywords=["pattern"]), {"name": "Zoë"})


def test_a_class_with_no_schema():
    with pytest.raises(RequestError, match="Row gives no JSON schema"):
        automaton_of(pydantic.create_model("Row", call=(Callable, ...)))


@pytest.mark.slow
def test_a_model_writes_rows_that_validate(tiny_llm):
    names = "rating", "half stars", "money", "code", "uuid4", "duration", "set of enums", "discriminated"
    model = model_of(*names)
    structured = StructuredOutputsParams(json=model, disable_any_whitespace=True)
    params = SamplingParams(n=8, seed=0, max_tokens=None, structured_outputs=structured)
    (result,) = tiny_llm.generate("Go", params, use_tqdm=False)
    finished = [output.text for output in result.outputs if output.finish_reason == "stop"]
    assert len(set(finished)) >= 4
    for text in finished:
        model.model_validate_json(text)
