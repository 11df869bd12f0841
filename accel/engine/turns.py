"""One engine, many callers: threads take turns, and a forked process is refused."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from accel.errors import RequestError

T = TypeVar("T")

CLOSED = "this LLM is closed; make a new one"


@functools.cache
def _first_process() -> int:
    """The process that first made a model. A forked child inherits the answer."""
    return os.getpid()


def refuse_fork() -> None:
    """Raises in a process forked from one that had made a model. JAX's threads are not copied, so it would hang."""
    if os.getpid() != _first_process():
        raise RequestError(
            "this process was forked after a model was loaded, and JAX does not work after a fork. Start processes "
            'with multiprocessing.get_context("spawn") and make an LLM in each, or share one LLM among threads'
        )


class Turn:
    """A context in which one thread has the engine to itself. That thread may enter it again."""

    def __init__(self) -> None:
        refuse_fork()
        self._lock = threading.RLock()
        self.is_closed = False

    def __enter__(self) -> None:
        refuse_fork()  # first: in a forked child, the lock may belong to a thread that is not there
        self._lock.acquire()
        if self.is_closed:
            self._lock.release()
            raise RequestError(CLOSED)

    def __exit__(self, *exception: Any) -> None:
        self._lock.release()

    def close(self) -> None:
        """Waits for the thread that has the turn, and refuses every later one."""
        refuse_fork()
        with self._lock:
            self.is_closed = True

    def each(self, items: Iterator[T]) -> Iterator[T]:
        """`items`, with a turn taken to make each. Between two, other threads may have the engine."""
        while True:
            with self:
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    def outside(self, items: Iterable[T]) -> Iterator[T]:
        """`items`, with the turn given up to read each. A source that waits then keeps no other thread waiting."""
        iterator = iter(items)
        while True:
            self._lock.release()
            try:
                item = next(iterator)
            except StopIteration:
                return
            finally:
                self._lock.acquire()
                if self.is_closed:
                    raise RequestError(CLOSED)
            yield item
