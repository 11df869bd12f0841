"""A table on disk, and the folder OUTPUT.resume beside it.

The folder has the job's journal, and `table.json`, by which the job knows a table as its own. A table is in place only
while it is up to date: it is removed before a row is run, and appears whole.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec

from accel.errors import RequestError
from accel.jobs.journal import Journal, locked, read_journal, replacing
from accel.reader.arrow import import_pyarrow

FORMAT, VERSION = "accel batch table", 1
SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}


class _Written(msgspec.Struct):
    format: str
    version: int
    digest: str = ""
    is_whole: bool = False  # it has every result in the journal


class Table:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.format = name, SUFFIXES[Path(name).suffix.lower()]
        self.folder = path.with_name(f"{path.name}.resume")
        self.lines = self.folder / "results.jsonl"
        self._path, self._record = path, self.folder / "table.json"
        self._written = self._read_record()
        self._check_is_own()
        # Whoever removes a table that had all the results has no more use for them.
        self.was_discarded = bool(self._written and self._written.is_whole and not path.exists())

    @staticmethod
    def is_named(name: str) -> bool:
        return Path(name).suffix.lower() in SUFFIXES

    def withdraw(self) -> None:
        """Removes the table, which is about to be out of date."""
        self._check_is_own()
        self._path.unlink(missing_ok=True)
        self._record.unlink(missing_ok=True)
        self._written = None

    @contextmanager
    def writing(self, is_whole: bool) -> Iterator[IO[bytes]]:
        """Gives a file that becomes the table. At no moment is there a table that the record does not describe."""
        partial = self.folder / "table.partial"
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            written = _Written(FORMAT, VERSION, _digest(partial), is_whole)
            self.withdraw()
            with replacing(self._record) as file:
                file.write(msgspec.json.encode(written))
            partial.replace(self._path)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), self.name) from None
        finally:
            partial.unlink(missing_ok=True)

    def _read_record(self) -> _Written | None:
        if self.folder.exists() and not self.folder.is_dir():
            raise RequestError(f"{self.folder} exists and is not a job's resume state; choose another output")
        if not self._record.exists():
            return None
        try:
            written = msgspec.json.decode(self._record.read_bytes(), type=_Written)
        except (msgspec.DecodeError, UnicodeError):
            raise RequestError(f"{self._record} is damaged; remove it and {self.name}, and run the job again") from None
        if (written.format, written.version) != (FORMAT, VERSION):
            raise RequestError(
                f"{self._record} has format version {written.version}, and this accel reads {VERSION}; "
                "finish the job with the accel that began it, or choose another output"
            )
        return written

    def _check_is_own(self) -> None:
        if not self._path.exists() or self._path.stat().st_size == 0:
            return
        if self._written is None:
            raise RequestError(
                f"{self.name} exists, and {self.folder.name} does not show it to be the output of a job; "
                "choose another output, or move it away"
            )
        if _digest(self._path) != self._written.digest:
            raise RequestError(
                f"{self.name} was changed after the job wrote it; move it away, and the same command writes it again"
            )


@contextmanager
def open_table(name: str) -> Iterator[tuple[Table, Journal]]:
    """Holds the output's lock. A job that fails before its first result leaves no folder behind."""
    with locked(name) as path:
        table = Table(name, path)
        if table.format == "parquet":
            import_pyarrow()  # now, and not when all the rows have run
        table.folder.mkdir(exist_ok=True)
        afresh = f"or remove {name if path.exists() else table.folder} to start afresh"
        try:
            with read_journal(str(table.lines), table.lines, afresh) as journal:
                yield table, journal
        finally:
            with suppress(OSError):
                table.folder.rmdir()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
