"""Files of rows as people save them: JSON Lines, JSON, CSV, TSV, Parquet and text, for every command that reads one."""

from accel.reader.arrow import arrow_records
from accel.reader.inputs import Sources, open_inputs
from accel.reader.records import Record, Wanted, find_field, is_null, kept_name, parse_json, plain_name
from accel.reader.source import Source, open_source

__all__ = [
    "Record",
    "Source",
    "Sources",
    "Wanted",
    "arrow_records",
    "find_field",
    "is_null",
    "kept_name",
    "open_inputs",
    "open_source",
    "parse_json",
    "plain_name",
]
