"""An input file: any of the formats, compressed or not, as numbered records that can be read more than once."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import logging
import re
import shutil
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from accel.errors import RequestError
from accel.reader import arrow, tables
from accel.reader.records import (
    HAS_NUL,
    MAX_ROW_CHARS,
    NOT_TEXT,
    TOO_DEEP,
    UNDECODABLE,
    Record,
    Wanted,
    json_record,
    text_problem,
)

log = logging.getLogger(__name__)

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "text")
_SUFFIXES = {".ndjson": "jsonl", ".txt": "text", ".tab": "tsv"} | {f".{name}": name for name in FORMATS}
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # the encodings that `json.detect_encoding` tells by a byte order mark
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"ARROW1\0\0": "an Arrow file",
    b"%PDF-": "a PDF file",
}
_PARQUET = re.compile(rb"PAR1[^\t\n\r -~]")  # binary data follows; a text may open with the same letters
_CHUNK = 1 << 16
_SEPARATOR = re.compile(r"[\s,\ufeff]*")

codecs.register_error("accel.mark", lambda error: (UNDECODABLE, error.end))  # type: ignore[attr-defined]


@contextmanager
def open_source(
    name: str, form: str | None, encoding: str | None, wanted: Wanted, scratch: Path | None = None
) -> Iterator[Source]:
    """Opens a file, or standard input for `-`. A pipe is first copied to a nameless file in `scratch`."""
    check_format(form)
    with ExitStack() as stack:
        file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(open_file(name))
        if name == "-" or not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            shutil.copyfileobj(pipe, file)
        yield Source("standard input" if name == "-" else name, file, form, encoding, wanted)


def check_format(form: str | None) -> None:
    if form not in (None, *FORMATS):
        raise RequestError(f"--format must be one of {', '.join(FORMATS)}, not {form!r}")


def open_file(name: str) -> IO[bytes]:
    try:
        return open(name, "rb")
    except OSError as error:
        raise RequestError(f"{name}: {error.strerror}") from None


def named_format(name: str) -> str | None:
    """The format that a file's name claims."""
    return _SUFFIXES.get(Path(name.lower().removesuffix(".gz")).suffix)


class Source:
    """The records of an open file. Each iteration starts at the first, and ends any earlier one."""

    def __init__(self, name: str, file: IO[bytes], form: str | None, encoding: str | None, wanted: Wanted) -> None:
        self.name, self.file, self._wanted = name, file, wanted
        self._was_read = False
        with self._naming():
            head = self._bytes().read(_CHUNK)
            self._encoding = "" if _PARQUET.match(head) else _encoding(head, encoding)
            self.format = form or (self._detect_format() if self._encoding else "parquet")
            if self.format != "parquet" and not self._encoding:
                raise RequestError(f"this is a Parquet file, not {self.format}")
            self._header = None
            if self.format in ("csv", "tsv"):
                self._header = tables.find_header(self._lines(), wanted, "\t" if self.format == "tsv" else ",")
                self._header.report(name)

    def __iter__(self) -> Iterator[Record]:
        skipped: Counter[str] = Counter()
        with self._naming():
            for number, record in enumerate(self._records(skipped), 1):
                record.number = number
                yield record
        if not self._was_read:
            for kind, count in skipped.items():
                log.info("%s: %s skipped: %s", self.name, kind, f"{count:,}")
        self._was_read = True

    @property
    def formats(self) -> set[str]:
        return {self.format}

    def arrow_schemas(self) -> list[Any]:
        """That of a Parquet file."""
        with self._naming(), arrow.open_parquet(self._bytes()) as table:
            return [table.schema_arrow]

    def arrow_batches(self) -> Iterator[Any]:
        """A Parquet file's records as Arrow has them."""
        with self._naming(), arrow.open_parquet(self._bytes()) as table:
            yield from arrow.parquet_batches(table)

    def read_text(self) -> str:
        """The whole file as one text. Line ends become \\n, so that it is the same wherever it was saved."""
        with self._naming():
            text = self._text().read()
        for character, problem in ((UNDECODABLE, NOT_TEXT), ("\0", HAS_NUL)):
            if character in text:
                line = text.count("\n", 0, text.index(character)) + 1
                raise RequestError(f"{self.name}, line {line}: it has {problem}")
        return text.removeprefix("\ufeff")

    def _records(self, skipped: Counter[str]) -> Iterator[Record]:
        if self._header is not None:
            return tables.delimited_records(self._lines(), self._header, skipped)
        if self.format == "parquet":
            return arrow.parquet_records(self._bytes(), self._wanted)
        if self.format == "json":
            return _json_values(self._text())
        make = json_record if self.format == "jsonl" else _text_record
        return (make(number, line.removesuffix("\n")) for number, line in self._lines() if line.strip())

    def _detect_format(self) -> str:
        """The format by the file's name and its first lines. JSON is told by content, since names often mislead."""
        wanted = self._wanted
        named = named_format(self.name)
        if named in ("csv", "tsv", "parquet"):
            return named
        lines = list(islice((line.strip()[:_CHUNK] for _, line in self._lines() if line.strip()), 2))
        start = "\n".join(lines)
        is_document = named == "text" and wanted.as_a_whole
        # Where prose is one document, only an object marks JSON: prose may open with a bracket and a quotation.
        opening = r'\[?\s*\{\s*"|\[\s*\{$' if wanted.as_a_whole else r'\[\s*[{"]|\[\s*\]$|\{\s*"'
        looks_like_json = re.match(opening, start) and not is_document
        if looks_like_json or named in ("json", "jsonl"):
            # An array or an indented object, perhaps under a comment, which the reader will then name.
            opens = re.match(r"([^\[{\"].*\n)?(\[|\{$)", start, re.MULTILINE)
            spans_lines = opens and not (len(lines) == 2 and lines[0].endswith("]"))
            return "json" if spans_lines or wanted.as_a_whole else "jsonl"
        may_be_prose = named == "text" or (wanted.as_a_whole and not wanted.by_user)
        return "csv" if tables.has_header(self._lines, wanted, may_be_prose) else "text"

    def _bytes(self) -> Any:
        self.file.seek(0)
        compressed = self.file.read(2) == b"\x1f\x8b"
        self.file.seek(0)
        return gzip.GzipFile(fileobj=self.file, mode="rb") if compressed else self.file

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
        except (RequestError, UnicodeError) as error:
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
    detected = json.detect_encoding(head)
    return detected if given is None or detected in _MARKED else given


def _text_record(number: int, line: str) -> Record:
    problem = text_problem(line) or (f"the row has {HAS_NUL}" if "\0" in line else None)
    return Record(number, error=problem) if problem else Record(number, {"prompt": line}, size=len(line))


def _json_values(text: IO[str]) -> Iterator[Record]:
    """The items of an array, or objects that follow one another, holding one at a time.

    Past a fault in the syntax there is no telling where the next row starts, so that refuses the file.
    """
    scanner = json.JSONDecoder(strict=False, parse_int=str)  # finds the end of a row; `json_record` judges it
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
                cause, found = error.msg.removesuffix(" at"), buffer[error.pos : error.pos + 20]
                raise RequestError(f"line {place}: not valid JSON: {cause} at {found!r}{size}") from None
            end = len(buffer)
        if end == len(buffer) and not at_end:  # the row may go on
            more = text.read(max(_CHUNK, len(buffer) - start))
            buffer, start, at_end = buffer[start:] + more, 0, not more
            continue
        yield json_record(line, buffer[start:end])
        line, start = line + buffer.count("\n", start, end), end
