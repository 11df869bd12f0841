"""The flags that say what a plain row's fields are: its prompt, its media, its settings, or only data."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accel.errors import RequestError
from accel.jobs.prompts import TEMPLATE_ADVICE, Template
from accel.reader import find_field, is_null, parse_json, plain_name

_TEXT_SETTINGS = ("system", "guided_regex", "language", "task", "prompt")


@dataclass(frozen=True)
class Recipe:
    column: str | None = None
    template: Template | None = None
    system: str | None = None
    chat: bool = False
    data_columns: tuple[str, ...] = ()  # never settings or media, whatever their names
    media_columns: tuple[str, ...] = ()
    query_column: str | None = None  # what a reranker scores the prompt against

    @property
    def prompt_columns(self) -> list[str]:
        if self.template is not None:
            return self.template.names
        return [] if self.column is None else [self.column]

    @property
    def columns(self) -> list[str]:
        """The fields that the flags ask every row for."""
        query = [] if self.query_column is None else [self.query_column]
        return list(dict.fromkeys([*self.prompt_columns, *self.media_columns, *query]))

    @property
    def flags(self) -> list[str]:
        """The names of those that were given, but for `data_column`."""
        given = {name: getattr(self, name) for name in ("column", "template", "system", "query_column")}
        given |= {"chat": self.chat or None, "media_column": self.media_columns or None}
        return [name for name, value in given.items() if value is not None]

    def fields_named(self, fields: Mapping[str, Any], names: Collection[str]) -> list[str]:
        """The row's fields that have one of these names. One that a flag names is left out: it has another use."""
        taken = set(map(plain_name, [*self.columns, *self.data_columns]))
        return [key for key in fields if plain_name(key) in names and plain_name(key) not in taken]

    def settings(self, fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        """The values that a row gives to these settings."""
        given: dict[str, Any] = {}
        for key in self.fields_named(fields, names):
            name, value = plain_name(key), fields[key]
            if is_null(value) or value == "":
                continue
            if name in given:
                raise RequestError(f"{name} is given twice")
            given[name] = from_cell(name, value)
        return given

    def media(self, fields: Mapping[str, Any], usual: Collection[str]) -> list[tuple[str, Any]]:
        """Each path or data URL in a row's media columns, or else in its `usual` ones, after its column's name.

        A cell may list several. A row whose cells are all empty has lost its media, unless one is an empty list.
        """
        names = self.media_columns or self.fields_named(fields, usual)
        cells = {}
        for name in names:
            if (key := find_field(fields, name)) is None:
                raise RequestError(f"the row has no field {name!r}; it has {', '.join(fields) or 'none':.200}")
            if not (is_null(fields[key]) or fields[key] == ""):
                cells[name] = _listed(fields[key])
        if names and not cells:
            raise RequestError(f"there is no path or data URL in {', '.join(names)}")
        return [(name, media_source(item)) for name, items in cells.items() for item in items]


def make_recipe(
    column: str | None,
    template: str | None,
    system: str | None,
    chat: bool,
    data_columns: Sequence[str] = (),
    media_columns: Sequence[str] = (),
    query_column: str | None = None,
) -> Recipe:
    if column is not None and template is not None:
        raise RequestError("--column and --template both say what the prompt is; give one")
    parsed = None if template is None else Template.parse(template)
    if parsed is not None and not parsed.names and not media_columns:
        raise RequestError(
            f"--template uses no field of the rows; {TEMPLATE_ADVICE}, or name a field of images with --media-column"
        )
    return Recipe(column, parsed, system, chat, _names(data_columns), _names(media_columns), query_column)


def filled_field(fields: Mapping[str, Any], names: Sequence[str], what: str = "the prompt") -> tuple[str, Any]:
    """The name and the value of the one field of these that is not empty."""
    found = {name: fields[key] for name in names if (key := find_field(fields, name)) is not None}
    if not found:
        raise RequestError(f"the row has no {' or '.join(names[:2])}; it has {', '.join(fields) or 'nothing':.200}")
    filled = [(name, value) for name, value in found.items() if not (is_null(value) or value in ("", []))]
    if len(filled) > 1:
        raise RequestError(f"the row has both {filled[0][0]} and {filled[1][0]}; choose one with --column")
    if not filled:
        raise RequestError(f"{what} is empty")
    return filled[0]


def from_cell(name: str, value: Any) -> Any:
    """A setting's value from a table, which has only text."""
    is_text = name in _TEXT_SETTINGS or (name == "stop" and not str(value).startswith('["'))
    if isinstance(value, str) and not is_text:
        try:
            value = parse_json(value.lower() if value.strip().lower() in ("true", "false") else value)
        except RequestError:
            raise RequestError(f"{name} must be written as in JSON (0.7, true, [1, 2]), not {value!r:.60}") from None
    return value


def media_source(cell: Any) -> Any:
    """A path or a data URL. Hugging Face data sets store {"bytes", "path"}, and a row has those bytes in base64."""
    if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"}:
        return f"data:;base64,{cell['bytes']}" if cell.get("bytes") else cell.get("path")
    return cell


def _listed(cell: Any) -> list[Any]:
    """A table has a list as JSON text."""
    if isinstance(cell, str) and (cell.startswith('["') or cell == "[]"):
        cell = parse_json(cell)
    return cell if isinstance(cell, list) else [cell]


def _names(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
