"""Rows from tables: CSV and TSV as spreadsheets save them, and Parquet."""

from __future__ import annotations

import csv
import logging
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import msgspec

from accel.errors import RequestError, UnsupportedError
from accel.jobs.rows import MAX_ROW_CHARS, TOO_LONG, Row, names_prompt, text_problem

log = logging.getLogger(__name__)

Lines = Iterator[tuple[int, str]]

_HEADER_LINES = 30  # searched for the header, which may have a title and notes above it
_NO_DELIMITER = "\x1f"  # a table of one column has none, so its commas are text


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # as in "id, prompt"
    skipped: str | None  # the first line above it

    def report(self, source: str) -> None:
        if self.skipped is not None:
            log.info("%s: the header is line %d; skipping what is above it, from %r", source, self.line, self.skipped)


def find_header(lines: Lines, columns: Sequence[str], usual: str) -> Header:
    """The first line that names the columns which prompts are made from, under whichever delimiter makes it so."""
    first = None
    for number, line in islice(lines, _HEADER_LINES):
        found = []
        for delimiter in dict.fromkeys(usual + ",;\t|"):
            cells = next(csv.reader([line[: 1 << 16]], delimiter=delimiter, skipinitialspace=True), [])
            if names_prompt(cells, columns):
                found.append((cells, delimiter))
        if found:
            cells, delimiter = max(found, key=lambda candidate: len(candidate[0]))
            if problem := text_problem(line):
                raise RequestError(f"line {number}: {problem}")
            names = _names(cells)
            if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
                raise RequestError(f"line {number}: two columns are named {repeated[0]!r}")
            return Header(number, names, delimiter if len(cells) > 1 else _NO_DELIMITER, f"{delimiter} " in line, first)
        first = first or line.strip()[:120] or None
    if first is None:
        raise RequestError("it has no rows")
    raise _no_column(columns, f"its first line is {first!r}")


def has_header(lines: Lines, columns: Sequence[str]) -> bool:
    """Whether a file without a telling name is a table."""
    try:
        find_header(lines if columns else islice(lines, 1), columns, ",")
    except RequestError:
        return False
    return True


def delimited_rows(lines: Lines, header: Header) -> Iterator[Row]:
    width = len(header.names)
    for line, text, cells in _records(islice(lines, header.line, None), header):
        if problem := text_problem(text) or (cells if isinstance(cells, str) else None):
            yield Row(line, error=problem)
        elif not text.strip() or (width > 1 and (not "".join(cells).strip() or _names(cells) == header.names)):
            continue  # an empty row, or the header again where files were joined
        elif "".join(cells[width:]).strip():
            advice = f"put quotes round a cell that has {header.delimiter!r} in it"
            yield Row(line, error=f"the row has {len(cells)} cells and the header {width}; {advice}")
        elif any(header.names[len(cells) :]):
            advice = "put quotes round a cell that has a line break in it, and keep the delimiters of empty cells"
            yield Row(line, error=f"the row has {len(cells)} of the header's {width} cells; {advice}")
        else:
            named = enumerate(zip(header.names, cells, strict=False), 1)
            yield Row(line, {name or f"column_{index}": cell for index, (name, cell) in named if name or cell})


def _records(lines: Lines, header: Header) -> Iterator[tuple[int, str, Any]]:
    """Each record's first line, its text, and its cells or else what is wrong with it.

    A stray quote costs one row: the lines that it swallowed are read again.
    """
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        size = 0
        while size <= MAX_ROW_CHARS and (item := again.popleft() if again else next(lines, None)):
            taken.append(item)
            size += len(item[1])
            yield item[1]

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 2))
    while True:
        taken.clear()
        cells: list[str] | str | None
        try:
            cells = next(
                csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True), None
            )
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            if header.delimiter in ("\t", _NO_DELIMITER):  # where quotes are commonly just text
                cells = taken[0][1].removesuffix("\n").split(header.delimiter)
            else:
                cells = 'a quoted cell is not closed, or has a quote in it that is not doubled ("")'
        if cells is None:
            return
        yield taken[0][0], "".join(text for _, text in taken), cells


def parquet_rows(file: IO[bytes], columns: Sequence[str]) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UnsupportedError('Parquet needs pyarrow: run  pip install ".[parquet]"  in the accel checkout') from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        if not names_prompt(names, columns) and "custom_id" not in names:
            raise _no_column(columns, f"it has {', '.join(names)}")
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            yield from map(record_row, batch.to_pylist())
    except RequestError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise RequestError(f"not a Parquet file that can be read: {error}") from None


def record_row(record: dict[str, Any]) -> Row:
    """Dates, decimals and bytes become the strings that JSON has for them."""
    text = msgspec.json.encode(record, enc_hook=str)
    return Row(None, error=TOO_LONG) if len(text) > MAX_ROW_CHARS else Row(None, msgspec.json.decode(text))


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _no_column(columns: Sequence[str], found: str) -> RequestError:
    if columns:
        return RequestError(f"no header has the column{'s' * (len(columns) > 1)} {', '.join(columns)}; {found}")
    advice = "Choose columns with --column or --template, or take each line as a prompt with --format text"
    return RequestError(f"no column is named prompt or messages; {found}. {advice}")
