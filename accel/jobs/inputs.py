"""A job's input: any of the formats, compressed or not, as numbered rows that can be read more than once."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import shutil
import sqlite3
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from accel.errors import RequestError
from accel.jobs import tables
from accel.jobs.rows import MAX_ROW_CHARS, TOO_DEEP, UNDECODABLE, Row, is_openai, json_row, text_problem

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "text")
_SUFFIXES = {".ndjson": "jsonl", ".txt": "text", ".tab": "tsv"} | {f".{name}": name for name in FORMATS}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
    b"%PDF-": "a PDF file",
}
_CHUNK = 1 << 16
_SEPARATOR = re.compile(r"[\s,\ufeff]*")

codecs.register_error("accel.mark", lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]


@contextmanager
def open_input(
    name: str, form: str | None, encoding: str | None, columns: Sequence[str], scratch: Path | None
) -> Iterator[Input]:
    """`columns` are the fields that prompts are made from. A pipe is first copied to a nameless file in `scratch`."""
    if form not in (None, *FORMATS):
        raise RequestError(f"--format must be one of {', '.join(FORMATS)}, not {form!r}")
    with ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
        except OSError as error:
            raise RequestError(f"{name}: {error.strerror}") from None
        if name == "-" or not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            shutil.copyfileobj(pipe, file)
        yield Input("standard input" if name == "-" else name, file, form, encoding, columns)


class Input:
    """Each iteration starts at the first row, and ends any earlier one."""

    def __init__(
        self, name: str, file: IO[bytes], form: str | None, encoding: str | None, columns: Sequence[str]
    ) -> None:
        self.name, self._file, self._columns = name, file, columns
        with self._naming():
            head = self._bytes().read(_CHUNK)
            self._encoding = "" if head.startswith(b"PAR1") else _encoding(head, encoding)
            self.format = form or (self._detect_format() if self._encoding else "parquet")
            if self.format != "parquet" and not self._encoding:
                raise RequestError(f"this is a Parquet file, not {self.format}")
            self._header = None
            if self.format in ("csv", "tsv"):
                self._header = tables.find_header(self._lines(), columns, "\t" if self.format == "tsv" else ",")
                self._header.report(name)
            self._openai = next((is_openai(row.fields) for row in self._rows() if row.error is None), False)

    def __iter__(self) -> Iterator[Row]:
        with self._naming(), closing(sqlite3.connect("")) as seen:  # on disk, so that memory stays flat
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, place TEXT) WITHOUT ROWID")
            for number, row in enumerate(self._rows(), 1):
                row.number = number
                row.openai = is_openai(row.fields) or (self._openai and not row.fields.keys() & {"prompt", "messages"})
                if row.openai and isinstance(key := row.fields.get("custom_id"), str):
                    inserted = seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, row.place)).rowcount
                    if not inserted:
                        (first,) = seen.execute("SELECT place FROM ids WHERE id = ?", (key,)).fetchone()
                        row.error = f"custom_id {key!r:.80} is already that of {first}"
                yield row

    def _rows(self) -> Iterator[Row]:
        if self._header is not None:
            return tables.delimited_rows(self._lines(), self._header)
        if self.format == "parquet":
            return tables.parquet_rows(self._bytes(), self._columns)
        if self.format == "json":
            return _json_values(self._text())
        make = json_row if self.format == "jsonl" else _text_row
        return (make(number, line.removesuffix("\n")) for number, line in self._lines() if line.strip())

    def _detect_format(self) -> str:
        """JSON is told by its content, which a name often gets wrong."""
        named = _SUFFIXES.get(Path(self.name.lower().removesuffix(".gz")).suffix)
        if named in ("csv", "tsv", "parquet"):
            return named
        lines = list(islice((line.strip()[:_CHUNK] for _, line in self._lines() if line.strip()), 2))
        start = "\n".join(lines)
        if re.match(r'\[\s*[{"]|\[\s*\]$|\{\s*"', start) or named in ("json", "jsonl"):
            # An array or an indented object, perhaps under a comment, which the reader will then name.
            opens = re.match(r"([^\[{\"].*\n)?(\[|\{$)", start, re.MULTILINE)
            return "json" if opens and not (len(lines) == 2 and lines[0].endswith("]")) else "jsonl"
        if named is None and tables.has_header(self._lines(), self._columns):
            return "csv"
        return "text"

    def _bytes(self) -> Any:
        self._file.seek(0)
        compressed = self._file.read(2) == b"\x1f\x8b"
        self._file.seek(0)
        return gzip.GzipFile(fileobj=self._file, mode="rb") if compressed else self._file

    def _text(self) -> IO[str]:
        return _BorrowedText(self._bytes(), self._encoding, errors="accel.mark")

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines with their ends. Of one that is too long, just enough is kept to show that."""
        text, number = self._text(), 0
        while line := text.readline(MAX_ROW_CHARS + 2):
            rest, number = line, number + 1
            while rest and not rest.endswith("\n"):
                rest = text.readline(_CHUNK)
            yield number, line.removeprefix("\ufeff")  # files that were joined bring their marks along

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise RequestError(f"{self.name}: the gzip data is damaged: {error}") from None
        except (RequestError, UnicodeError, sqlite3.OperationalError) as error:
            raise RequestError(f"{self.name}: {error}") from None


class _BorrowedText(io.TextIOWrapper):
    def close(self) -> None:
        """Leaves the file open for the next reading."""


def _encoding(head: bytes, given: str | None) -> str:
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise RequestError(f"this is {kind}; give JSON Lines, JSON, CSV, TSV, Parquet or text, plain or gzipped")
    try:
        "a".encode(given or "utf-8")
    except (LookupError, UnicodeError):
        raise RequestError(f"--encoding {given!r} is not a text encoding; try cp1252 or utf-16") from None
    if stated := next((name for mark, name in _MARKS.items() if head.startswith(mark)), given):
        return stated
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > 8 * min(even, odd) + len(head) // 16:  # the high bytes of ASCII characters
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _text_row(number: int, line: str) -> Row:
    problem = text_problem(line) or ("the row has a NUL character, so this may not be text" if "\0" in line else None)
    return Row(number, error=problem) if problem else Row(number, {"prompt": line})


def _json_values(text: IO[str]) -> Iterator[Row]:
    """The items of an array, or objects that follow one another, holding one at a time.

    Past a fault in the syntax there is no telling where the next row starts, so that refuses the file.
    """
    scanner = json.JSONDecoder(strict=False, parse_int=str)  # finds the end of a row; `json_row` judges it
    buffer, start, line, inside, at_end = "", 0, 1, False, False
    while True:
        gap = _SEPARATOR.match(buffer, start).end()  # type: ignore[union-attr]
        line, start = line + buffer.count("\n", start, gap), gap
        if buffer.startswith("]" if inside else "[", start):
            inside, start = not inside, start + 1
            continue
        if at_end and start == len(buffer):
            if inside:
                raise RequestError(f"line {line}: the file ends before the array is closed")
            return
        try:
            end = scanner.raw_decode(buffer, start)[1]
        except RecursionError:
            raise RequestError(f"line {line}: {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            if at_end or len(buffer) - start > MAX_ROW_CHARS:
                place = line + buffer.count("\n", start, error.pos)
                size = "" if at_end else f", or the row is longer than {MAX_ROW_CHARS:,} characters"
                raise RequestError(f"line {place}: not valid JSON: {error.msg.removesuffix(' at')}{size}") from None
            end = len(buffer)
        if end == len(buffer) and not at_end:  # the row may go on
            more = text.read(max(_CHUNK, len(buffer) - start))
            buffer, start, at_end = buffer[start:] + more, 0, not more
            continue
        yield json_row(line, buffer[start:end])
        line, start = line + buffer.count("\n", start, end), end
