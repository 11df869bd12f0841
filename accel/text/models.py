"""The JSON schema of a Pydantic class, with the rules that Pydantic checks but leaves out of its own schema.

Pydantic is not imported: a class brings its schema generator along.
"""

from __future__ import annotations

import inspect
import re
from typing import Any

from accel.errors import RequestError
from accel.text.keywords import Schema

_DECIMAL_PATTERN = r"^(?!^[-+.]*$)[+-]?0*"  # how some releases begin the pattern of a Decimal's string
_SHORT_EMAIL = r"^[\w.+-]{1,64}@(?:[a-z0-9-]{1,40}\.){1,4}[a-z]{2,24}$"  # within 254 characters
_KEY_PATTERNS = {
    "int": "^(?:0|-?[1-9][0-9]*)$",
    **dict.fromkeys(["float", "decimal"], r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?$"),
    "bool": "^(?:true|false)$",
}


def model_schema(model: Any) -> Schema:
    """Raises `RequestError` for a class that has none."""
    try:
        parameter = inspect.signature(model.model_json_schema).parameters.get("schema_generator")
        if parameter is None:  # a class of the caller's own
            return model.model_json_schema()
        return model.model_json_schema(schema_generator=_stricter(parameter.default))
    except Exception as error:  # Pydantic's own, as for a field that is a callable
        raise RequestError(f"{model.__name__} gives no JSON schema: {error!s:.300}") from None


def _stricter(generator: Any) -> type:
    class Stricter(generator):
        def generate_inner(self, schema: Schema) -> Schema:
            own = super().generate_inner(schema)
            return {"pattern": _SHORT_EMAIL} | own if own.get("format") == "email" else own

        def decimal_schema(self, schema: Schema) -> Schema:
            """Only a number, since the other spelling is a string with no rules."""
            own = super().decimal_schema(schema)
            number = next((member for member in own.get("anyOf", ()) if member.get("type") == "number"), None)
            return _decimal(number, schema.get("max_digits"), schema.get("decimal_places")) if number else own

        def datetime_schema(self, schema: Schema) -> Schema:
            own = super().datetime_schema(schema)
            return own | {"format": "date-time-local"} if schema.get("tz_constraint") == "naive" else own

        def dict_schema(self, schema: Schema) -> Schema:
            """JSON writes a key that is a number or a boolean as a string."""
            own = super().dict_schema(schema)
            keys = schema.get("keys_schema", {})
            if keys.get("type") in _KEY_PATTERNS:
                return own | {"propertyNames": {"pattern": _KEY_PATTERNS[keys["type"]]}}
            names = self.resolve_ref_schema(own.get("propertyNames", {}))
            if names.get("type") == "integer" and "enum" in names:
                return own | {"propertyNames": {"enum": list(map(str, names["enum"]))}}
            return own

    return Stricter


def as_decimal(schema: Schema) -> Schema:
    """The schema of a Decimal as a number, where its digits are given by a string's pattern with lookaheads."""
    match schema.get("anyOf"):
        case [{"type": "number"} as number, {"pattern": str(pattern)}, *others] if pattern.startswith(_DECIMAL_PATTERN):
            whole = re.search(r"\(\?:\\d\{0,(\d{1,2})\}", pattern)
            fraction = re.search(r"\\\.\??\\d\{0,(\d{1,2})\}", pattern)
            places = int(fraction[1]) if fraction else None
            digits = int(whole[1]) + (places or 0) if whole else None
            return schema | {"anyOf": [_decimal(number, digits, places), *others]}
    return schema


def _decimal(number: Schema, digits: int | None, places: int | None) -> Schema:
    """The numbers with at most so many digits in all, and so many after the point."""

    def limits(places: int) -> Schema:
        step = {"multipleOf": float(f"1e-{places}")}
        if digits is None:
            return step
        bound = 10 ** max(digits - places, 0)
        return step | {"exclusiveMinimum": -bound, "exclusiveMaximum": bound}

    if places is not None:
        return number | {"allOf": [limits(places)]}
    return number if digits is None else number | {"anyOf": [limits(places) for places in range(digits + 1)]}
