"""A job's output, which is also its journal: a row is done if the file has a whole line for it.

Beside it lies OUTPUT.resume, which says what the job is: a line of JSON with its settings, then a digest of each row
of the input. That file is in place before the first result is written, and is only ever replaced whole.

Its version also names the job's rules, so a job keeps the version that it began with. In version 1 the header has no
count of rows, fewer files are taken for tables (`Wanted.seeks_tables`), and the sampling defaults differ (`Defaults`).
"""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

import filelock
import msgspec

from accel.errors import RequestError
from accel.jobs.results import OPENINGS, read_result
from accel.jobs.rows import Row

FORMAT, VERSION = "accel batch", 2
PENDING, DONE, FAILED = range(3)
RESUME = "run the same command again to resume"
AFRESH = "or remove the output to start afresh"
_DIGEST_BYTES = 6
_DIGEST_LINE = 2 * _DIGEST_BYTES + 1
_NOT_WRITTEN = (".xlsx", ".gz", ".zip", ".zst")


class State(msgspec.Struct, omit_defaults=True):
    format: str
    version: int
    began: int
    settings: dict[str, Any]
    rows: int | None = None


def row_digest(row: Row) -> bytes:
    """Of what the row says, so that line ends, compression and the file's name do not matter."""
    content = msgspec.json.encode([row.fields, row.error is None])
    return hashlib.blake2b(content, digest_size=_DIGEST_BYTES).hexdigest().encode() + b"\n"


class Journal:
    """What earlier runs left. Nothing is changed on disk before `save` or `mend`.

    It works from a nameless `copy` of the resume file, and can so put that file back if something else changes it.
    """

    def __init__(self, name: str, path: Path, copy: IO[bytes], afresh: str) -> None:
        self.folder, self.afresh = path.parent, afresh  # the advice that ends a refusal
        self.has_output = path.exists()  # or has had, during this run
        self.size = self.checksum = 0  # of the output's whole lines, in bytes and as a CRC-32
        self._name, self._path, self._copy = name, path, copy
        self._state_path = path.with_name(f"{path.name}.resume")
        stored = self._read_state() if self._state_path.exists() else None
        started = path.exists() and path.stat().st_size > 0
        if started and stored is None:
            raise RequestError(
                f"{name} exists and is not the output of a job, as it has no {self._state_path.name} beside it; "
                "choose another output, or remove it"
            )
        self.state = stored if started else None
        self._is_saved = False  # by this run
        if self.state is not None:
            self._copy_state(self.state)

    def _read_state(self) -> State:
        with self._state_path.open("rb") as file:
            line = file.readline(1 << 26)
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            header = msgspec.json.decode(line, type=dict)
            if header.get("format") == FORMAT and header.get("version") not in range(1, VERSION + 1):
                raise RequestError(
                    f"{self._state_path} has format version {header.get('version')}, and this accel reads up to "
                    f"{VERSION}; finish the job with the accel that began it, {self.afresh} along with this file"
                )
            if header.get("format") == FORMAT:
                return msgspec.convert(header, State)
        raise RequestError(f"{self._state_path} exists and is not a job's resume state; choose another output")

    def _copy_state(self, state: State) -> None:
        with self._state_path.open("rb") as file:
            shutil.copyfileobj(file, self._copy)
        self._copy.flush()
        count = sum(len(digest) == _DIGEST_LINE for digest in self.digests())
        if state.rows not in (None, count):
            raise RequestError(
                f"{self._state_path} is damaged: it lists {count:,} of the job's {state.rows:,} rows. "
                f"Restore it, {self.afresh}"
            )

    def digests(self) -> Iterator[bytes]:
        """Each iteration starts at the first row's, and ends any earlier one."""
        self._copy.seek(0)
        self._copy.readline()
        return iter(self._copy.readline, b"")

    def statuses(self) -> bytearray:
        """For each row of the input, whether it is pending, done or failed."""
        statuses = bytearray(sum(1 for _ in self.digests()))
        self.size = self.checksum = 0
        with self._path.open("rb") as file:
            for place, line in enumerate(file, 1):
                if _is_torn(line):
                    break
                number, failed = read_result(line) or (0, False)
                if not 0 < number <= len(statuses):
                    raise RequestError(
                        f"{self._name}, line {place}: not a result of this job; remove the line, {self.afresh}"
                    )
                if statuses[number - 1] != PENDING:
                    raise RequestError(f"{self._name}, line {place}: a second result of row {number}; remove the line")
                statuses[number - 1] = FAILED if failed else DONE
                self.size += len(line)
                self.checksum = zlib.crc32(line, self.checksum)
        return statuses

    def mend(self, drop_errors: bool) -> None:
        """Cuts off what `statuses` found torn."""
        if self._path.stat().st_size > self.size:
            os.truncate(self._path, self.size)
        if drop_errors:
            with replacing(self._path) as new, self._path.open("rb") as old:
                new.writelines(line for line in old if not (read_result(line) or (0, False))[1])

    def forget(self) -> None:
        """Removes the results, so that another job can begin."""
        self._path.unlink()
        self.state, self.has_output = None, False
        self.size = self.checksum = 0

    def save(self, state: State, digests: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile(dir=self.folder) as body:
            body.writelines(digests)
            if state.version > 1:
                state.rows = body.tell() // _DIGEST_LINE
            body.seek(0)
            self._copy.seek(0)
            self._copy.truncate()
            self._copy.write(msgspec.json.encode(state) + b"\n")
            shutil.copyfileobj(body, self._copy)
        self._write_state()
        self._is_saved = True

    def check_state(self, in_full: bool) -> None:
        """Stops the job if its resume file was changed, going by its size or by all of it, and puts the file back."""
        if not self._is_state_intact(in_full):
            self._write_state()
            raise RequestError(
                f"{self._state_path} was changed or deleted during the job, and has been put back; {RESUME}"
            )

    def _is_state_intact(self, in_full: bool) -> bool:
        try:
            file = self._state_path.open("rb")
        except FileNotFoundError:
            return False
        with file:
            if not in_full:
                return os.fstat(file.fileno()).st_size == os.fstat(self._copy.fileno()).st_size
            self._copy.seek(0)
            return all(found == wanted for found, wanted in zip_longest(file, self._copy))

    def _write_state(self) -> None:
        self._copy.seek(0)
        with replacing(self._state_path) as file:
            shutil.copyfileobj(self._copy, file)

    def discard_if_unused(self) -> None:
        """A job that failed before its first result leaves no state behind."""
        if self._is_saved and not self.has_output:
            self._state_path.unlink(missing_ok=True)


@contextmanager
def open_journal(name: str) -> Iterator[Journal]:
    """That of an output of JSON Lines, under its lock."""
    with locked(name) as path, read_journal(name, path, AFRESH) as journal:
        yield journal


@contextmanager
def read_journal(name: str, path: Path, afresh: str) -> Iterator[Journal]:
    with tempfile.TemporaryFile(dir=path.parent) as copy:
        journal = Journal(name, path, copy, afresh)
        try:
            yield journal
        finally:
            journal.discard_if_unused()


@contextmanager
def locked(name: str) -> Iterator[Path]:
    """Gives an output's path and holds its lock, which the system frees however the process ends."""
    path = Path(os.path.realpath(name))
    if path.is_dir():
        raise RequestError(f"{name} is a folder; give the output a file's name")
    if path.suffix.lower() in _NOT_WRITTEN:
        raise RequestError(f"{name}: results are written as .jsonl (JSON Lines), .csv, .tsv or .parquet")
    if not path.parent.is_dir():
        raise RequestError(f"{name}: there is no folder {path.parent}")
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise RequestError(f"another job is writing {name}") from None
    try:
        yield path
    finally:
        lock.release()


def _is_torn(line: bytes) -> bool:
    """The start of a result that a kill cut short, or that a power cut left as zeros. What follows is run again."""
    start = line.partition(b"\0")[0]
    return not start.endswith(b"\n") and any(start[: len(opening)] == opening[: len(start)] for opening in OPENINGS)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """After a kill or a power cut, the file is either the old one or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
