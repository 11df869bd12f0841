"""The host's record of one run of the loop: its requests, and what the device has said of them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np

from accel.engine.request import Request
from accel.engine.state import NOT_FINITE, Counters, Log
from accel.errors import RequestError


class Update(NamedTuple):
    """What one device call did for one request. The arrays have a row for each new token, as in `Log`."""

    request: Request
    tokens: np.ndarray
    rank: np.ndarray
    top_ids: np.ndarray
    logprobs: np.ndarray
    trips: int | None  # of its loop, once that has ended
    failed: bool = False  # it ended because the model's values for it were not finite


@dataclass
class Stats:
    """Totals of one run. `Counters` explains those that the device keeps."""

    calls: int = 0
    steps: int = 0
    computed_rows: int = 0
    live_rows: int = 0
    sampled_rows: int = 0
    busy_slots: int = 0
    admitted: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    peak_pages: int = 0

    def add(self, counters: Counters) -> None:
        for total in fields(self):
            old, new = getattr(self, total.name), int(getattr(counters, total.name, 1))
            setattr(self, total.name, max(old, new) if total.name == "peak_pages" else old + new)


@dataclass
class Run:
    """A request goes from `source` to `pending`, and from there to the device, which knows it by a ticket."""

    source: Iterator[Request]
    exhausted: bool = False
    pending: deque[tuple[Request, np.ndarray]] = field(default_factory=deque)
    pending_words: int = 0
    next_ticket: int = 0  # that of pending[0]
    tickets: dict[Request, int] = field(default_factory=dict)  # of the requests on the device
    requests: dict[int, Request] = field(default_factory=dict)  # the same, by ticket
    cancelled: list[int] = field(default_factory=list)  # tickets that the device is still to drop
    call: Future[tuple[Counters, Log]] | None = None  # launched and not yet collected
    updates: deque[Update] = field(default_factory=deque)  # collected and not yet given to the caller
    stats: Stats = field(default_factory=Stats)
    thread: threading.Thread = field(default_factory=threading.current_thread)  # the last to ask for an update
    is_reading: bool = False  # whether it is inside `source`, which may itself use the engine
    ended: bool = False

    def read(self) -> Request | None:
        """The next request of the source, if any."""
        self.is_reading = True
        try:
            return next(self.source, None)
        finally:
            self.is_reading = False

    def deliver(self) -> Iterator[Update]:
        """Gives the caller the updates that have been collected."""
        while self.updates:
            update = self.updates.popleft()
            if update.request.cancelled:
                continue
            yield update
            self.thread = threading.current_thread()
            if self.ended:
                raise RequestError("this stream was ended by a later call on the same model")

    def collect(self, admitting: bool = True) -> None:
        """Waits for the call in flight, and turns its log into `updates`. `admitting` is whether it had a queue."""
        assert self.call is not None
        counters, log = self.call.result()
        self.call = None
        self.stats.add(counters)
        for _ in range(counters.admitted):
            request, record = self.pending.popleft()
            self.tickets[request] = self.next_ticket
            self.requests[self.next_ticket] = request
            self.pending_words -= len(record)
            self.next_ticket += 1
        waiting = self.tickets or (admitting and self.pending)
        assert counters.steps or not waiting, "the scheduler could run none of its requests"

        tickets = log.ticket.reshape(-1)
        order = np.argsort(tickets, kind="stable")[(tickets < 0).sum() :]  # by request, then by step
        log = Log(*(column.reshape(-1, *column.shape[2:])[order] for column in log))
        found, starts = np.unique(log.ticket, return_index=True)
        for ticket, start, end in zip(found.tolist(), starts, [*starts[1:], len(order)], strict=False):
            if ticket in self.requests:
                self._add_update(ticket, Log(*(column[start:end] for column in log)))

    def _add_update(self, ticket: int, log: Log) -> None:
        request, trips = self.requests[ticket], int(log.trips[-1])
        if trips >= 0:
            del self.requests[ticket], self.tickets[request]
        emitted = log.token >= 0
        tokens, rank, top_ids, logprobs = (x[emitted] for x in (log.token, log.rank, log.top_ids, log.logprobs))
        failed = bool(log.token[-1] == NOT_FINITE)
        self.updates.append(Update(request, tokens, rank, top_ids, logprobs, trips if trips >= 0 else None, failed))
