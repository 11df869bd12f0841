"""Writes a table as CSV or TSV, for pandas and for spreadsheets."""

from __future__ import annotations

import codecs
import csv
import logging
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

from accel.jobs.table.entries import Entry
from accel.jobs.table.kinds import as_text
from accel.jobs.table.layout import Column
from accel.reader import is_null

log = logging.getLogger(__name__)

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")  # the last four are the first four at full width
_NUMBER = re.compile(r" *[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)? *")


def write_delimited(file: IO[bytes], columns: Sequence[Column], entries: Iterable[Entry], delimiter: str) -> None:
    """A cell of a CSV input is written as it was typed. Any other text gets an apostrophe if it could be a formula."""
    guarded = 0

    def cell(value: Any, as_typed: bool) -> str:
        nonlocal guarded
        text = "" if is_null(value) else as_text(value)
        if as_typed or isinstance(value, float) or not _FORMULA.match(text) or _NUMBER.fullmatch(text):
            return text
        guarded += 1
        return f"'{text}"

    writer = csv.writer(codecs.getwriter("utf-8-sig")(file), delimiter=delimiter)  # Excel knows UTF-8 by its mark
    writer.writerow([cell(column.name, as_typed=False) for column in columns])
    for entry in entries:
        was_typed = entry.row.is_delimited
        writer.writerow([cell(column.value(entry), was_typed and column.part == "input") for column in columns])
    if guarded:
        log.info("Cells that a spreadsheet would run as formulas begin with an apostrophe: %s", f"{guarded:,}")
