"""Writes a table as Parquet. The columns of a Parquet input are copied as Arrow has them."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from accel.errors import RequestError
from accel.jobs.table import kinds
from accel.jobs.table.entries import Entry
from accel.jobs.table.kinds import Kind
from accel.jobs.table.layout import Column
from accel.reader import Source, Sources
from accel.reader.arrow import UNNAMED_INDEX, range_index, read_pandas_metadata

log = logging.getLogger(__name__)

CHUNK_ROWS, CHUNK_BYTES = 256, 1 << 22  # held as Python objects
GROUP_ROWS, GROUP_BYTES = 1 << 15, 1 << 25  # of a row group


def write_parquet(
    file: IO[bytes], columns: Sequence[Column], entries: Iterator[Entry], source: Source | Sources, numbers: range
) -> None:
    """`entries` are those of the input's rows that have these `numbers`."""
    given = _input_schema(source)
    inputs = {column.key: column.name for column in columns if column.part == "input"}
    fields = [
        given.field(column.key).with_name(column.name).with_nullable(True)
        if _is_copied(column, given)
        else pyarrow.field(column.name, _arrow_type(column.kind))
        for column in columns
    ]
    schema = pyarrow.schema(fields, _pandas_metadata(given, inputs))
    chunks = _chunks(entries) if given is None else _beside(entries, source.arrow_batches(), numbers)
    tables = (_table(schema, columns, chunk, batch) for chunk, batch in chunks)
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _row_groups(tables):
            writer.write_table(pyarrow.concat_tables(group))


def _input_schema(source: Source | Sources) -> Any:
    """One for all the input's files, if they are Parquet."""
    if source.formats != {"parquet"}:
        return None
    try:
        return pyarrow.unify_schemas(source.arrow_schemas(), promote_options="permissive")
    except pyarrow.ArrowException as error:
        log.warning("%s: each column gets the type of its values as JSON, since %s", source.name, error)
        return None


def _is_copied(column: Column, schema: Any) -> bool:
    return schema is not None and column.part == "input" and column.key in schema.names


def _pandas_metadata(given: Any, inputs: dict[str, str]) -> dict[str, str] | None:
    """What tells pandas of the input's index and of its own types, such as Int64, under the columns' new names."""
    if given is None or (metadata := read_pandas_metadata(given)) is None:
        return None
    described = [column for column in metadata["columns"] if column.get("field_name") in inputs]
    for column in described:
        if (name := inputs[column["field_name"]]) != column["field_name"]:
            column.update(name=name, field_name=name)
    index = [inputs[name] for name in metadata["index_columns"] if isinstance(name, str) and name in inputs]
    if (evenly_spaced := range_index(given)) and evenly_spaced.name in inputs:  # it has become a column
        name = inputs[evenly_spaced.name]
        index = [name]
        types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
        described.append({"name": None if name == UNNAMED_INDEX else name, "field_name": name, **types})
    return {"pandas": json.dumps(metadata | {"columns": described, "index_columns": index, "column_indexes": []})}


def _chunks(entries: Iterable[Entry]) -> Iterator[tuple[list[Entry], None]]:
    chunk, size = [], 0
    for entry in entries:
        chunk.append(entry)
        size += entry.size
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_BYTES:
            yield chunk, None
            chunk, size = [], 0
    if chunk:
        yield chunk, None


def _beside(entries: Iterator[Entry], batches: Iterable[Any], numbers: range) -> Iterator[tuple[list[Entry], Any]]:
    """Some entries at a time, each time with their rows of the input."""
    first = 1
    for batch in batches:
        if first >= numbers.stop:
            return
        chosen = [index for index in range(len(batch)) if first + index in numbers]
        first += len(batch)
        if len(chosen) == len(batch):
            yield list(islice(entries, len(chosen))), batch
        elif chosen:  # not `take`, which some types lack
            rows = pyarrow.Table.from_batches([batch.slice(index, 1) for index in chosen])
            yield list(islice(entries, len(chosen))), rows.combine_chunks()


def _table(schema: Any, columns: Sequence[Column], entries: list[Entry], batch: Any) -> Any:
    arrays = []
    for column, field in zip(columns, schema, strict=True):
        if batch is not None and _is_copied(column, batch.schema):
            arrays.append(_widened(batch.column(column.key), field))
            continue
        values = [_stored(column, entry) for entry in entries]
        if any(value is not None for value in values):
            arrays.append(pyarrow.array(values, field.type))
        else:  # of any type, even one that `array` cannot build
            arrays.append(pyarrow.nulls(len(entries), field.type))
    return pyarrow.table(arrays, schema=schema)


def _widened(array: Any, field: Any) -> Any:
    try:
        return array.cast(field.type)
    except pyarrow.ArrowException as error:
        raise RequestError(f"the input's files differ in the type of {field.name}: {error}") from None


def _stored(column: Column, entry: Entry) -> Any:
    value = column.value(entry)
    if column.part == "input" and entry.row.is_delimited and value is not None and column.kind != kinds.TEXT:
        value = kinds.from_text(value)
    return kinds.stored(column.kind, value)


def _row_groups(tables: Iterable[Any]) -> Iterator[list[Any]]:
    group, rows, size = [], 0, 0
    for table in tables:
        group.append(table)
        rows += len(table)
        size += table.nbytes
        if rows >= GROUP_ROWS or size >= GROUP_BYTES:
            yield group
            group, rows, size = [], 0, 0
    if group:
        yield group


def _arrow_type(kind: Kind) -> Any:
    if not kind:
        return pyarrow.string()
    if isinstance(kind, list):
        return pyarrow.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pyarrow.struct([(name, _arrow_type(inner)) for name, inner in kind.items()])
    if kind == kinds.INSTANT:
        return pyarrow.timestamp("us", "UTC")
    return pyarrow.type_for_alias(kinds.INT if kind == kinds.LONG else kind)
