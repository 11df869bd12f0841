"""Records from Arrow tables: Parquet files, and the batches of a Ray dataset."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import IO, Any, NamedTuple

import msgspec

from accel.errors import RequestError, UnsupportedError
from accel.reader.records import MAX_ROW_CHARS, TOO_LONG, Record, Wanted

BATCH_ROWS = 16  # turned into Python objects at a time; few, since a row may be large
UNNAMED_INDEX = "__index_level_0__"  # pandas' name for its column


class RangeIndex(NamedTuple):
    """An index of evenly spaced integers, which pandas stores in the metadata and not as a column."""

    name: str  # of the column that it becomes
    values: range


def import_pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UnsupportedError('Parquet needs pyarrow: run  pip install ".[parquet]"  in the accel checkout') from None
    return pyarrow


def parquet_records(file: IO[bytes], wanted: Wanted) -> Iterator[Record]:
    with open_parquet(file) as table:
        names = table.schema_arrow.names
        if not wanted.among(names):
            raise wanted.missing(f"it has {', '.join(names)}")
        records = chain.from_iterable(map(arrow_records, parquet_batches(table)))
        index = range_index(table.schema_arrow)
        if index is None or len(index.values) != table.metadata.num_rows:  # pandas, too, ignores one of another length
            yield from records
            return
        for record, value in zip(records, index.values, strict=True):
            record.table_cells = {**(record.table_cells or {}), index.name: value}
            yield record


def read_pandas_metadata(schema: Any) -> Any:
    """What pandas wrote of its index and types, or None. The columns can be read without it."""
    try:
        return schema.pandas_metadata
    except ValueError:
        return None


def range_index(schema: Any) -> RangeIndex | None:
    """The table's range index. None if it has none, or only the default one, which counts the rows."""
    match read_pandas_metadata(schema):
        case {"index_columns": [{"name": name, "start": int(start), "stop": int(stop), "step": int(step)}]}:
            if (name, start, step) != (None, 0, 1):
                column = UNNAMED_INDEX if name is None or name in schema.names else str(name)
                return RangeIndex(column, range(start, stop, step))
    return None


def parquet_batches(table: Any) -> Iterator[Any]:
    return table.iter_batches(batch_size=BATCH_ROWS, use_threads=False)


@contextmanager
def open_parquet(file: IO[bytes]) -> Iterator[Any]:
    pyarrow = import_pyarrow()
    try:
        yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except RequestError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise RequestError(f"not a Parquet file that can be read: {error}") from None


def arrow_records(table: Any) -> Iterator[Record]:
    """The rows of a table or a record batch. Dates, decimals and bytes become the strings that JSON has for them."""
    for start in range(0, len(table), BATCH_ROWS):
        yield from map(_record, table.slice(start, BATCH_ROWS).to_pylist())


def _record(cells: dict[str, Any]) -> Record:
    text = _to_json(cells)
    if len(text) > MAX_ROW_CHARS:
        return Record(None, error=TOO_LONG)
    record = Record(None, msgspec.json.decode(text), size=len(text))
    stated = _to_json({name: _as_stated(value) for name, value in cells.items()})
    if stated != text:
        record.stated = msgspec.json.decode(stated)
    if infinite := {name: value for name, value in cells.items() if isinstance(value, float) and math.isinf(value)}:
        record.table_cells = infinite
    return record


def _as_stated(value: Any) -> Any:
    """Undoes what storing a JSON value in a column does to it.

    A struct has the keys of every row, with null for those that this row lacks. A map comes back as a list of pairs,
    and text from a writer that does not mark it as such comes back as bytes.
    """
    if isinstance(value, dict):
        return {key: _as_stated(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {str(key): _as_stated(item) for key, item in value}
    if isinstance(value, list):
        return [_as_stated(item) for item in value]
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return value


def _to_json(value: Any) -> bytes:
    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)  # Ray gives tensors as NumPy arrays

    return msgspec.json.encode(value, enc_hook=plain)
