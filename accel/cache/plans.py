"""Keeps a model's plan and its compiled loop, so that the next start neither probes nor traces.

An entry is a header, the SHA-256 of the rest, and a pickle. Like the compiled kernels beside it, it is code that
accel will run. It also holds the warnings that were logged while it was made, which are given again with each use.
"""

from __future__ import annotations

import hashlib
import logging
import os
import pickle
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accel.cache import keys
from accel.cache.entries import cache_folder
from accel.errors import RequestError

log = logging.getLogger(__name__)

HEADER = b"accel plan 1\n"
LOGGERS = "accel", "accel_kernels"


def recall(key: str | None) -> bytes | None:
    """What was kept under `key`, if that is there and whole."""
    if key is None:
        return None
    try:
        path = _path(key)
        data = path.read_bytes()
    except (OSError, RequestError):
        return None
    body = data[len(HEADER) + hashlib.sha256().digest_size :]
    if not data.startswith(_front(body)):
        log.warning("%s is damaged; it is made again", path)
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used are removed first
    warnings, content = pickle.loads(body)
    for message in warnings:
        log.warning("%s", message)
    return content


def keep(key: str, content: bytes, warnings: list[str]) -> None:
    """Writes an entry. If the cache cannot be written, that has been said when the model was opened."""
    if keys.source_digest() != keys.IMPORTED_SOURCE:  # this process may run a mixture of old and new modules
        return
    body = pickle.dumps((warnings, content))
    with suppress(OSError, RequestError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".partial-{secrets.token_hex(4)}")
        try:
            partial.write_bytes(_front(body) + body)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def forget(key: str) -> None:
    with suppress(OSError, RequestError):
        _path(key).unlink()


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Gives a list of the warnings that this thread logs within the scope."""
    noted: list[str] = []
    thread = threading.get_ident()

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                noted.append(record.getMessage())
            if logging.lastResort and not has_handlers[record.name.partition(".")[0]]:  # ours has displaced it
                logging.lastResort.handle(record)

    handler = Handler(logging.WARNING)
    has_handlers = {name: logging.getLogger(name).hasHandlers() for name in LOGGERS}
    for name in LOGGERS:
        logging.getLogger(name).addHandler(handler)
    try:
        yield noted
    finally:
        for name in LOGGERS:
            logging.getLogger(name).removeHandler(handler)


def _path(key: str) -> Path:
    return cache_folder() / "plans" / f"{key}.plan"


def _front(body: bytes) -> bytes:
    return HEADER + hashlib.sha256(body).digest()
