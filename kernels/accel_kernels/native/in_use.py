"""Tells other processes that an entry of the cache is in use, by an advisory lock that ends with the process."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":  # where a file that is open cannot be removed anyway
    import fcntl


def mark_in_use(marker: Path) -> None:
    """Holds a shared lock on the file until this process ends, and sets its time to now. Does what it is allowed to."""
    with suppress(OSError):
        _hold(marker, marker.stat().st_ino)
        os.utime(marker)


@contextmanager
def claim(markers: Iterable[Path]) -> Iterator[bool]:
    """Yields whether no process has locked any of the files. If so, none can until the block ends."""
    with ExitStack() as files:
        is_free = True
        for marker in markers:
            try:
                file = files.enter_context(marker.open("r+b"))
                if sys.platform != "win32":
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                is_free = False
            except OSError:  # no such file, or a file system without locks
                continue
        yield is_free


@functools.cache
def _hold(marker: Path, inode: int) -> int:
    """Opens and locks a file once. The inode tells it from a later file of the same name."""
    descriptor = os.open(marker, os.O_RDONLY)
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor
