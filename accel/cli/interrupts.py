"""Ctrl-C ends a command with status 130 and no traceback, whenever it comes."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

INTERRUPTED = 130


@contextmanager
def exiting_on_interrupt() -> Iterator[None]:
    """Within this scope Ctrl-C unwinds the command and ends the process. If it is ignored, it stays so."""
    usual_handler = signal.getsignal(signal.SIGINT)
    usual_hook = sys.unraisablehook

    def on_dropped_exception(event: Any) -> None:
        """Python drops an exception that is raised in a finalizer, or in JAX's hook on the garbage collector."""
        if event.exc_type is KeyboardInterrupt:
            _exit_now()
        usual_hook(event)

    if usual_handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, _on_interrupt)
    sys.unraisablehook = on_dropped_exception
    try:
        yield
    except KeyboardInterrupt:
        _exit_now()
    except SystemExit as stop:
        if stop.code == INTERRUPTED:  # typer's form of KeyboardInterrupt
            _exit_now()
        raise
    finally:
        sys.unraisablehook = usual_hook
        if usual_handler is signal.default_int_handler:
            signal.signal(signal.SIGINT, usual_handler)


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    # An import is no place to raise in: extension modules turn the exception into an ImportError, drop it or abort.
    if _is_importing(frame):
        _exit_now()
    raise KeyboardInterrupt


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def _exit_now() -> NoReturn:
    """Ends the process. A normal exit would wait for the device to finish its call."""
    with suppress(OSError):  # the reader of a pipe got the same Ctrl-C
        sys.stdout.flush()
    os._exit(INTERRUPTED)
