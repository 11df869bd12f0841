"""Results as CSV, TSV or Parquet: a row for each of the input's, in its order.

A table cannot be appended to out of order, so the job keeps result lines as any other does, and the table is made from
those and the input at the end: it reads them to find its columns and their types, and again to write it.
"""

from accel.jobs.table.file import Table, open_table
from accel.jobs.table.write import write_table

__all__ = ["Table", "open_table", "write_table"]
