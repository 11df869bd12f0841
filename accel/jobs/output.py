"""Writes result lines, and notices when something else changes the file."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from accel.errors import RequestError
from accel.jobs.journal import RESUME, Journal
from accel.jobs.streams import open_stream

SYNC_SECONDS = 5.0
_BLOCK = 1 << 20


class StreamOutput:
    def __init__(self, name: str) -> None:
        self._name = name
        self._descriptor = open_stream(name)

    def write(self, line: bytes) -> None:
        with _naming(self._name):
            _write_all(self._descriptor, line)

    def verify(self) -> None:
        """What has gone into a stream cannot be read back."""

    def close(self) -> None:
        os.close(self._descriptor)


class FileOutput:
    """Appends whole lines to what the journal found. A full disk or a signal leaves no part of one behind."""

    def __init__(self, name: str, journal: Journal) -> None:
        self._name, self._journal = name, journal
        self._size, self._checksum = journal.size, journal.checksum  # of all that the file should hold
        self._synced = time.monotonic()
        flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
        if self._size and not os.path.exists(name):
            raise self._changed("deleted or moved")
        self._descriptor = os.open(name, flags | os.O_CREAT, 0o666)
        self._opened = os.fstat(self._descriptor)
        journal.has_output = True

    def write(self, line: bytes) -> None:
        self._check_file()
        with _naming(self._name):
            try:
                _write_all(self._descriptor, line)
            except BaseException:
                os.ftruncate(self._descriptor, self._size)
                raise
            self._size += len(line)
            self._checksum = zlib.crc32(line, self._checksum)
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._descriptor)
                self._journal.check_state(in_full=False)
                self._synced = time.monotonic()

    def verify(self) -> None:
        """Reads the file back, which also finds an edit that kept its size."""
        self._check_file()
        checksum = 0
        with open(self._name, "rb") as file:
            while block := file.read(_BLOCK):
                checksum = zlib.crc32(block, checksum)
        if checksum != self._checksum:
            raise self._changed("edited")
        self._journal.check_state(in_full=True)

    def close(self) -> None:
        try:
            os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def _check_file(self) -> None:
        try:
            found = os.stat(self._name)
        except FileNotFoundError:
            raise self._changed("deleted or moved") from None
        if not os.path.samestat(found, self._opened):
            raise self._changed("replaced")
        if found.st_size != self._size:
            raise self._changed("cut short" if found.st_size < self._size else "added to")

    def _changed(self, how: str) -> RequestError:
        return RequestError(f"{self._name} was {how} by another program during the job; {RESUME} from what it holds")


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None
