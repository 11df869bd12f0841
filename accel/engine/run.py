"""Runs a source of requests through an engine, reading ahead while the device works."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator

from accel.engine.caller import Caller, Update
from accel.engine.engine import Engine
from accel.engine.loop.state import queue_capacity
from accel.engine.request import Request
from accel.errors import RequestError

READ_SECONDS = 0.25  # a slow source keeps the device idle no longer than this


def run_requests(engine: Engine, requests: Iterable[Request]) -> Iterator[Update]:
    """Yields the updates of `requests`, which are read only as the queue has room. Take a `turn` to get each.

    Others may use the engine between two updates, and while `requests` is read. That pauses this run.
    """
    caller = engine.new_caller()
    source = iter(requests)
    more = True

    def launch() -> None:
        nonlocal more
        if more and not caller.waiting:
            more = _read_ahead(engine, caller, source, queues=1)
        engine.launch(caller, more)

    try:
        launch()
        while engine.has_unfinished_requests(caller):
            more = more and _read_ahead(engine, caller, source, queues=2)
            for update in engine.step(caller, run_ahead=True, more=more):
                if not update.request.aborted:
                    caller.thread = threading.current_thread()
                    yield update
                    caller.thread = None
                    if caller.ended:
                        raise RequestError("this stream was ended by a later call on the same model")
            launch()
    finally:
        caller.ended = True


def _read_ahead(engine: Engine, caller: Caller, source: Iterator[Request], queues: int) -> bool:
    """Adds requests until they would fill the device's queue `queues` times. Returns whether there may be more."""
    most_requests = queues * engine.sizes.queue_length
    if (encoder := engine.model.decoder.encoder) and encoder.kind != "text":  # each may hold megabytes
        most_requests = 2 * queues * engine.sizes.slots
    most_words = queues * queue_capacity(engine.sizes, engine.program)
    deadline = time.monotonic() + READ_SECONDS
    while len(caller.waiting) < most_requests and caller.waiting_words < most_words:
        if caller.waiting and time.monotonic() > deadline and not engine.is_busy:
            break
        request = next(source, None)
        if request is None:
            return False
        engine.add_request(caller, request)
    return True
