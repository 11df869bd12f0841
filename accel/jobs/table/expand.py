"""`--expand`: the fields of a JSON result as columns, with the types that its schema gives them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from accel.errors import RequestError
from accel.jobs.table import kinds
from accel.jobs.table.kinds import Kind
from accel.reader import parse_json

WHOLE = "value"  # the column of a result that is not an object

_SCALARS = {"boolean": kinds.BOOL, "integer": kinds.INT, "number": kinds.FLOAT}
_FORMATS = {"date": kinds.DATE, "date-time": kinds.INSTANT, "date-time-local": kinds.LOCAL_TIME}
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_MAX_DEPTH = 16  # of a schema's parts and references; what lies deeper is JSON text


def expanded(result: Mapping[str, Any], known: Mapping[str, Kind]) -> tuple[dict[str, Any], str | None]:
    """The values of a result's further columns, and why some or all are missing."""
    if "probabilities" in result:
        return {f"probabilities.{label}": value for label, value in result["probabilities"].items()}, None
    if (text := result.get("generated_text")) is None:
        return {}, None
    fenced = _FENCED.fullmatch(text.strip())
    try:
        value = parse_json(fenced[1] if fenced else text)
    except RequestError as error:
        if result.get("finish_reason") == "length":
            return {}, "the JSON was cut off; raise --max-tokens, or bound the schema's strings and lists"
        return {}, f"generated_text is {error}"
    fields = value if isinstance(value, dict) else {WHOLE: value}
    problem = None
    for name in filter(known.__contains__, fields):
        try:
            kinds.stored(known[name], fields[name])
        except kinds.MisfitError as error:
            fields[name], problem = None, problem or f"the field {name}: {error}"
    return fields, problem


def schema_columns(schema: Mapping[str, Any]) -> dict[str, Kind]:
    """The kind of each field. One that the schema does not name gets that of its values."""
    kind = _Reader(schema).kind(schema, (), is_top=True)
    if isinstance(kind, dict):
        return kind
    return {} if kind in (None, kinds.TEXT) else {WHOLE: kind}


class _Reader:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root

    def kind(self, schema: Any, path: tuple[Any, ...], is_top: bool = False) -> Kind:
        """`path` has the references that lead here, and a None for each other step."""
        if not isinstance(schema, dict) or len(path) > _MAX_DEPTH:
            return kinds.TEXT
        if isinstance(reference := schema.get("$ref"), str):
            return kinds.TEXT if reference in path else self.kind(self._find(reference), (*path, reference), is_top)
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            found = kinds.widened(None, values)
            return found[0] if isinstance(found, list) else found
        stated = schema.get("type", "object" if "properties" in schema else [])
        members = [
            self._typed(name, schema, path, is_top) for name in ([stated] if isinstance(stated, str) else stated)
        ]
        if not members:
            parts = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or [True]
            members = [self.kind(part, (*path, None), is_top) for part in parts]
        return _union(members)

    def _typed(self, name: str, schema: Mapping[str, Any], path: tuple[Any, ...], is_top: bool) -> Kind:
        deeper = (*path, None)
        if name == "null":
            return None
        if name == "string":
            return _FORMATS.get(schema.get("format", ""), kinds.TEXT)
        if name == "array":
            if tuple_items := schema.get("prefixItems"):
                items = [*tuple_items, schema["items"]] if schema.get("items") else tuple_items
                return [_union([self.kind(item, deeper) for item in items])]
            return [self.kind(schema.get("items"), deeper)]
        is_open = any(schema.get(keyword) for keyword in ("additionalProperties", "patternProperties"))
        if name == "object" and schema.get("properties") and (is_top or not is_open):
            return {field: self.kind(inner, deeper) for field, inner in schema["properties"].items()}
        return _SCALARS.get(name, kinds.TEXT)

    def _find(self, reference: str) -> Any:
        found: Any = self._root
        for part in reference.split("/")[1:]:
            found = found.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found


def _union(members: list[Kind]) -> Kind:
    members = [member for member in members if member is not None]
    if all(member == members[0] for member in members):
        return members[0] if members else None
    structs = [member for member in members if isinstance(member, dict)]
    if len(structs) == len(members):
        names = dict.fromkeys(name for struct in structs for name in struct)
        return {name: _union([struct.get(name) for struct in structs]) for name in names}
    return kinds.FLOAT if all(member in (kinds.INT, kinds.FLOAT) for member in members) else kinds.TEXT
