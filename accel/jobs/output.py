"""A job's output, which is also its journal: a row is done if the file has a whole line for it.

Beside it lies OUTPUT.resume, which says what the job is: a line of JSON with its settings, then a digest of each row
of the input. That file is in place before the first result is written, and is only ever replaced whole.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import filelock
import msgspec

from accel.errors import RequestError
from accel.jobs.results import OPENINGS, Result, read_result
from accel.jobs.rows import Row

FORMAT, VERSION = "accel batch", 1
PENDING, DONE, FAILED = range(3)
SYNC_SECONDS = 5.0
AFRESH = "or remove the output to start afresh"
_NOT_JSON_LINES = (".csv", ".tsv", ".parquet", ".xlsx", ".gz", ".zip", ".zst")


class State(msgspec.Struct):
    format: str
    version: int
    began: int
    settings: dict[str, Any]


def row_digest(row: Row) -> bytes:
    """Of what the row says, so that line ends, compression and the file's name do not matter."""
    content = msgspec.json.encode([row.fields, row.error is None])
    return hashlib.blake2b(content, digest_size=6).hexdigest().encode() + b"\n"


def is_stream(name: str) -> bool:
    """Standard output, a pipe or a device: written once, and not resumed."""
    return name in ("-", "/dev/stdout") or (os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name)))


class Output:
    """Appends whole lines. Whatever stops it, a full disk or a signal, it leaves no part of one behind."""

    def __init__(self, name: str) -> None:
        self._name, self._durable = name, not is_stream(name)
        if name == "-":
            self._descriptor = os.dup(sys.stdout.fileno())
        else:
            self._descriptor = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
        self._size, self._synced = os.fstat(self._descriptor).st_size, time.monotonic()

    def write(self, result: Result) -> None:
        try:
            rest = memoryview(result.line)
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
            self._size += len(result.line)
            if self._durable and time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._descriptor)
                self._synced = time.monotonic()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._name) from None

    def close(self) -> None:
        try:
            if self._durable:
                if os.fstat(self._descriptor).st_size > self._size:
                    os.ftruncate(self._descriptor, self._size)
                os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)


class Journal:
    """What earlier runs left. Nothing is changed on disk before `save` or `mend`."""

    def __init__(self, name: str, path: Path) -> None:
        self._name, self._path = name, path
        self._state_path = path.with_name(f"{path.name}.resume")
        stored = self._read_state() if self._state_path.exists() else None
        started = path.exists() and path.stat().st_size > 0
        if started and stored is None:
            raise RequestError(
                f"{name} exists and is not the output of a job, as it has no {self._state_path.name} beside it; "
                "choose another output, or remove it"
            )
        self.state = stored if started else None
        self._intact = 0  # bytes up to the end of the last whole line

    def _read_state(self) -> State:
        with self._state_path.open("rb") as file:
            line = file.readline(1 << 26)
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            header = msgspec.json.decode(line, type=dict)
            if header.get("format") == FORMAT and header.get("version") != VERSION:
                raise RequestError(
                    f"{self._state_path} has format version {header.get('version')}, and this accel reads version "
                    f"{VERSION}; finish the job with the accel that began it, {AFRESH} along with this file"
                )
            if header.get("format") == FORMAT:
                return msgspec.convert(header, State)
        raise RequestError(f"{self._state_path} exists and is not a job's resume state; choose another output")

    def digests(self) -> Iterator[bytes]:
        with self._state_path.open("rb") as file:
            file.readline()
            yield from file

    def statuses(self) -> bytearray:
        """For each row of the input, whether it is pending, done or failed."""
        statuses = bytearray(sum(1 for _ in self.digests()))
        self._intact = 0
        with self._path.open("rb") as file:
            for place, line in enumerate(file, 1):
                if _is_torn(line):
                    break
                number, failed = read_result(line) or (0, False)
                if not 0 < number <= len(statuses):
                    raise RequestError(
                        f"{self._name}, line {place}: not a result of this job; remove the line, {AFRESH}"
                    )
                if statuses[number - 1] != PENDING:
                    raise RequestError(f"{self._name}, line {place}: a second result of row {number}; remove the line")
                statuses[number - 1] = FAILED if failed else DONE
                self._intact += len(line)
        return statuses

    def mend(self, drop_errors: bool) -> None:
        """Cuts off what `statuses` found torn."""
        if self._path.stat().st_size > self._intact:
            os.truncate(self._path, self._intact)
        if drop_errors:
            with _replacing(self._path) as new, self._path.open("rb") as old:
                new.writelines(line for line in old if not (read_result(line) or (0, False))[1])

    def save(self, state: State, digests: Iterable[bytes]) -> None:
        with _replacing(self._state_path) as file:
            file.write(msgspec.json.encode(state) + b"\n")
            file.writelines(digests)

    def discard_if_unused(self) -> None:
        """A job that failed before its first result leaves no state behind."""
        if not self._path.exists():
            self._state_path.unlink(missing_ok=True)


@contextmanager
def open_journal(name: str) -> Iterator[Journal]:
    """Holds the output's lock, which the system frees however the process ends."""
    path = Path(os.path.realpath(name))
    if path.is_dir():
        raise RequestError(f"{name} is a folder; give the output a file's name")
    if path.suffix.lower() in _NOT_JSON_LINES:
        raise RequestError(
            f"{name}: results are written as JSON Lines; name the output {path.stem.split('.')[0]}.jsonl"
        )
    if not path.parent.is_dir():
        raise RequestError(f"{name}: there is no folder {path.parent}")
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise RequestError(f"another job is writing {name}") from None
    try:
        journal = Journal(name, path)
        try:
            yield journal
        finally:
            journal.discard_if_unused()
    finally:
        lock.release()


def _is_torn(line: bytes) -> bool:
    """The start of a result that a kill cut short, or that a power cut left as zeros. What follows is run again."""
    start = line.partition(b"\0")[0]
    return not start.endswith(b"\n") and any(start[: len(opening)] == opening[: len(start)] for opening in OPENINGS)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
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
