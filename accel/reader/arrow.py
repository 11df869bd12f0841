"""Records from Arrow tables: Parquet files, and the batches of a Ray dataset."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import msgspec

from accel.errors import RequestError, UnsupportedError
from accel.reader.records import MAX_ROW_CHARS, TOO_LONG, Record, Wanted

BATCH_ROWS = 16  # turned into Python objects at a time; few, since a row may be large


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
        for batch in parquet_batches(table):
            yield from arrow_records(batch)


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
