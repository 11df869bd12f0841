"""Records from CSV and TSV, as spreadsheets save them."""

from __future__ import annotations

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from accel.errors import RequestError
from accel.reader.records import MAX_ROW_CHARS, Record, Wanted, text_problem

log = logging.getLogger(__name__)

Lines = Iterator[tuple[int, str]]

_HEADER_LINES = 30  # searched for the header, which may have a title and notes above it
_SAMPLED_ROWS = 30  # read below a line that may be a header, to see whether a table follows
_COLUMN_NAME = re.compile(r"([\w .#%/-]|\([^()]*\))*")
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
        if self.spaced:
            log.warning(
                "%s: the header has a space after %r, so spaces that open a cell are dropped; quote it to keep them",
                source,
                self.delimiter,
            )


def find_header(lines: Lines, wanted: Wanted, usual: str) -> Header:
    """The first line that names the wanted columns, under whichever delimiter makes it so."""
    first = None
    for number, line in islice(lines, _HEADER_LINES):
        found = []
        for delimiter in dict.fromkeys(usual + ",;\t|"):
            cells = next(csv.reader([line[: 1 << 16]], delimiter=delimiter, skipinitialspace=True), [])
            if wanted.among(cells):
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
    raise wanted.missing(f"its first line is {first!r}")


def has_header(read_lines: Callable[[], Lines], wanted: Wanted, may_be_prose: bool) -> bool:
    """Whether a file without a telling name is a table. `read_lines` gives its lines from the first."""
    try:
        header = find_header(read_lines(), wanted, ",")
    except RequestError:
        return False
    if not may_be_prose and (header.line == 1 or wanted.by_user):
        return True
    if not (wanted.seeks_tables and _is_unlike_prose(header, wanted)):
        return False
    return header.skipped is None or _most_rows_fit(read_lines(), header)


def _is_unlike_prose(header: Header, wanted: Wanted) -> bool:
    """Prose and code may have a column's name alone on a line, between commas or in a Markdown table."""
    if header.delimiter == "|" and not header.names[0]:
        return False
    if not all(map(_COLUMN_NAME.fullmatch, header.names)):
        return False
    names = [name for name in header.names if name]  # "text," is a line of code or verse, and not two columns
    return len(wanted.among(names)) > 1 or (len(names) > 1 and not header.spaced)


def _most_rows_fit(lines: Lines, header: Header) -> bool:
    """Tells a table below its title from a document that quotes a header."""
    records = islice(delimited_records(lines, header, Counter()), _SAMPLED_ROWS)
    fits = [record.error is None for record in records]
    return any(fits) and 2 * sum(fits) >= len(fits)


def delimited_records(lines: Lines, header: Header, skipped: Counter[str]) -> Iterator[Record]:
    """`skipped` counts the records that are no rows, by kind."""
    width = len(header.names)
    for line, text, cells in _records(islice(lines, header.line, None), header):
        if problem := text_problem(text) or (cells if isinstance(cells, str) else None):
            yield Record(line, error=problem)
        elif not text.strip() or (width > 1 and not "".join(cells).strip()):
            skipped["empty rows"] += 1
        elif width > 1 and _names(cells) == header.names:  # where files were joined
            skipped["repeats of the header"] += 1
        elif "".join(cells[width:]).strip():
            advice = f"put quotes round a cell that has {header.delimiter!r} in it"
            yield Record(line, error=f"the row has {len(cells)} cells and the header {width}; {advice}")
        elif any(header.names[len(cells) :]):
            advice = "put quotes round a cell that has a line break in it, and keep the delimiters of empty cells"
            yield Record(line, error=f"the row has {len(cells)} of the header's {width} cells; {advice}")
        else:
            named = enumerate(zip(header.names, cells, strict=False), 1)
            fields = {name or f"column_{index}": cell for index, (name, cell) in named if name or cell}
            yield Record(line, fields, size=len(text), is_delimited=True)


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


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells]
