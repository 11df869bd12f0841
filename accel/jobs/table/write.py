"""Makes the table of a job whose rows have run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from accel.jobs.journal import PENDING, Journal
from accel.jobs.resume import unchanged
from accel.jobs.rows import Row, Rows
from accel.jobs.table.delimited import write_delimited
from accel.jobs.table.entries import Entry, open_lines
from accel.jobs.table.expand import schema_columns
from accel.jobs.table.file import Table
from accel.jobs.table.layout import find_layout, input_kinds
from accel.reader.arrow import UNNAMED_INDEX


def write_table(
    table: Table, journal: Journal, rows: Rows, statuses: bytearray, numbers: range, schema: Mapping[str, Any] | None
) -> int:
    """Writes the rows with these `numbers`, and gives how many have an error. With a `schema`, results are expanded."""
    known = None if schema is None else schema_columns(schema)
    is_whole = len(numbers) == len(statuses) - statuses.count(PENDING)
    with table.writing(is_whole) as file, open_lines(table.lines, len(statuses)) as lines:

        def entries() -> Iterator[Entry]:
            chosen = (row for row in _with_table_cells(rows, journal) if row.number in numbers)
            return lines.entries(islice(chosen, len(numbers)), known)

        inputs = input_kinds(_with_table_cells(rows, journal))
        layout = find_layout(inputs, entries(), known or {})
        if table.format == "parquet":
            from accel.jobs.table.parquet import write_parquet  # needs pyarrow

            write_parquet(file, layout.columns, entries(), rows.source, numbers)
        else:
            write_delimited(file, layout.columns, entries(), "\t" if table.format == "tsv" else ",")
    return layout.errors


def _with_table_cells(rows: Rows, journal: Journal) -> Iterator[Row]:
    """The rows, with their `table_cells` among their fields.

    An unnamed index is left out when the input is several files, as it is when pandas reads them together.
    """
    for row in unchanged(rows, journal):
        for name, value in (row.table_cells or {}).items():
            if name != UNNAMED_INDEX or row.file is None:
                row.fields[name] = value
        yield row
