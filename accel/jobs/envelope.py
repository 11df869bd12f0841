"""Opens an OpenAI batch request: checks its envelope, and that the model serves its URL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from accel.errors import RequestError, UnsupportedError
from accel.jobs.protocol import URLS
from accel.jobs.recipe import Recipe, from_cell
from accel.jobs.rows import Row
from accel.reader import is_null

_ENVELOPE = {"custom_id", "method", "url", "body"}


def open_request(row: Row, recipe: Recipe, served: Sequence[str], model: str) -> tuple[str, dict[str, Any]]:
    """The URL, and the body without its nulls. `model` says in words what kind of model has the `served` URLs."""
    fields = {name: value for name, value in row.content.items() if value is not None}
    if unknown := fields.keys() - _ENVELOPE:
        raise UnsupportedError(f"a batch request has no field {', '.join(sorted(unknown)):.200}")
    if not isinstance(fields.get("custom_id"), str):
        raise RequestError(f"custom_id must be a string, not {fields.get('custom_id')!r:.60}")
    if fields.get("method", "POST") != "POST":
        raise RequestError(f"method must be POST, not {fields['method']!r:.60}")
    url = fields.get("url", "")
    if url not in served:
        reason = f"; the model is {model}" if url in URLS else ""
        raise UnsupportedError(f"url must be {' or '.join(served)}, not {fields.get('url')!r:.60}{reason}")
    body = from_cell("body", fields.get("body"))
    if not isinstance(body, dict):
        raise RequestError(f"body must be an object, not {body!r:.60}")
    if recipe.columns:
        flags = "--template and --column are" if recipe.prompt_columns else "--media-column and --query-column are"
        raise RequestError(f"{flags} for plain rows, and this is an OpenAI batch request")
    return url, {name: value for name, value in body.items() if not is_null(value)}


def take_field(body: dict[str, Any], url: str, *spellings: str) -> Any:
    """Removes from a body the field that it must have, under one of these names."""
    found = [name for name in spellings if name in body]
    if not found:
        raise RequestError(f"the body of a request to {url} needs {spellings[0]}")
    if len(found) > 1:
        raise RequestError(f"{found[0]} and {found[1]} are one field; give one")
    return body.pop(found[0])
