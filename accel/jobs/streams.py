"""Outputs that are written once and cannot be resumed: standard output, other open descriptors, pipes and devices."""

from __future__ import annotations

import os
import re
import sys

_STANDARD = {"/dev/stdout": 1, "/dev/stderr": 2}
_NUMBERED = re.compile(r"/(?:dev|proc/self)/fd/([0-9]{1,9})")


def is_stream(name: str) -> bool:
    if name == "-" or _descriptor(name) is not None:
        return True
    return os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name))


def open_stream(name: str) -> int:
    """A new descriptor to write to. One that is open already is duplicated, since a socket cannot be opened by name."""
    descriptor = sys.stdout.fileno() if name == "-" else _descriptor(name)
    try:
        return os.open(name, os.O_WRONLY) if descriptor is None else os.dup(descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None


def _descriptor(name: str) -> int | None:
    """The descriptor that a name such as /dev/fd/1 stands for, whatever it is open on."""
    path = os.path.abspath(name)
    match = _NUMBERED.fullmatch(path)
    return int(match[1]) if match else _STANDARD.get(path)
