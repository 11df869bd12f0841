"""Errors that a user can cause. Each message names the file, the place in it and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class AccelError(Exception):
    """Base of every error that comes from input rather than from a fault in accel."""


class PackageError(AccelError):
    """A model, manifest, tokenizer or checkpoint is missing, damaged or inconsistent."""


class UnsupportedError(AccelError):
    """Valid input that needs an operator, attribute, architecture or option that accel lacks."""


class RequestError(AccelError, ValueError):
    """A prompt, an input tensor or a setting cannot be served."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts `place` before the message of any `AccelError` that is raised inside."""
    try:
        yield
    except AccelError as error:
        error.args = (f"{place}: {error}",)
        raise
