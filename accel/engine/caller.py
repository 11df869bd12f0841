"""One caller's requests as the host sees them: the queue that it gives the device, and the log that it gets back."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np

from accel.engine.branching import MAX_SAVES, Branching
from accel.engine.loop.adapters import LoadedAdapters
from accel.engine.loop.automata import Automata
from accel.engine.loop.state import HEADER, NOT_FINITE, SCORES, Counters, Log, Queue
from accel.engine.memory_pool import MemoryPool
from accel.engine.request import Request
from accel_kernels import TopLogprobs


class Update(NamedTuple):
    """What one device call did for one request."""

    request: Request
    tokens: np.ndarray
    scores: TopLogprobs | None  # with a row for each of those, if the request asked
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
    rounds: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    encoded_items: int = 0  # windows of audio, source texts, and images or their tiles

    def add(self, counters: Counters | Stats) -> None:
        """Counts one device call, or the totals of another run."""
        for total in fields(self):
            old = getattr(self, total.name)
            new = int(getattr(counters, total.name, total.name == "calls"))
            setattr(self, total.name, max(old, new) if total.name == "peak_pages" else old + new)


@dataclass(eq=False)
class Caller:
    """A request is `waiting` until the device takes it, and then `running`, under an id that counts those before it."""

    waiting: deque[tuple[Request, np.ndarray]] = field(default_factory=deque)  # each with its words
    waiting_words: int = 0
    running: dict[int, Request] = field(default_factory=dict)
    next_id: int = 0
    call: Future[tuple[Counters, Log]] | None = None  # launched and not yet waited for
    unfinished: int = 0  # requests that the last call left in the slots
    logs: deque[Log] = field(default_factory=deque)  # still on the device
    updates: list[Update] = field(default_factory=list)  # read, and not yet given to the caller
    stats: Stats = field(default_factory=Stats)
    thread: threading.Thread | None = None  # a new call from this thread means that the caller has moved on
    ended: bool = False

    def drop_aborted(self) -> list[int]:
        """Forgets the aborted requests, and returns the ids of those that still have a slot."""
        self.waiting = deque(entry for entry in self.waiting if not entry[0].aborted)
        self.waiting_words = sum(len(words) for _, words in self.waiting)
        aborted = [request_id for request_id, request in self.running.items() if request.aborted]
        for request_id in aborted:
            del self.running[request_id]
        return aborted

    def fill_queue(
        self, queue: Queue, automata: Automata, adapters: LoadedAdapters, branching: Branching, memory: MemoryPool
    ) -> int:
        """Writes as many waiting requests into `queue` as fit, and returns their number."""
        in_use = {request.constraint for request in self.running.values()}
        adapters_in_use = {request.adapter.digest for request in self.running.values() if request.adapter}
        with_memory = memory.reserve_for(self.running.values(), (request for request, _ in self.waiting))
        count = end = 0
        for request, words in self.waiting:
            if count == len(queue.starts) or end + len(words) > len(queue.words):
                break
            if request.unplanned_keys is not None:  # by now the requests behind it have been counted
                words[HEADER.offset("save_after") :][:MAX_SAVES] = branching.points(request.unplanned_keys)
                request.unplanned_keys = None
            queue.starts[count] = end
            queue.words[end : end + len(words)] = words
            if request.constraint is not None:
                automaton = automata.load(request.constraint, in_use)
                if automaton is None:
                    break  # it waits until the requests of some other constraint have finished
                queue.words[end + HEADER.offset("constraint")] = automaton
                in_use.add(request.constraint)
            if request.adapter is not None:
                slot = adapters.load(request.adapter, adapters_in_use)
                if slot is None:
                    break
                queue.words[end + HEADER.offset("adapter")] = slot
                adapters_in_use.add(request.adapter.digest)
            if request.media:
                if (media := next(with_memory, None)) is None:
                    break
                queue.words[end + len(words) - len(media) : end + len(words)] = media
            count += 1
            end += len(words)
        return count

    def wait(self) -> None:
        """Waits for the call in flight, if any, and takes its counters: all that the next call depends on."""
        if self.call is None:
            return
        counters, log = self.call.result()
        self.call, self.unfinished = None, counters.unfinished
        self.logs.append(log)
        self.stats.add(counters)
        for _ in range(counters.admitted):
            self.running[self.next_id], words = self.waiting.popleft()
            self.waiting_words -= len(words)
            self.next_id += 1
        assert counters.steps or not counters.unfinished, "the scheduler could run none of its requests"

    def read_logs(self) -> None:
        """Turns the logs of the finished calls into `updates`."""
        while self.logs:
            log = self.logs.popleft()
            events = np.asarray(log.events).reshape(-1, 3)
            order = np.argsort(events[:, 0], kind="stable")[(events[:, 0] < 0).sum() :]  # by request, then by step
            is_scored = any(request.logprobs is not None for request in self.running.values())
            scores = np.asarray(log.scores).reshape(-1, SCORES.size)[order] if is_scored else events[order, :0]
            log = Log(events[order], scores)
            found, starts, counts = np.unique(log.request_id, return_index=True, return_counts=True)
            for request_id, start, count in zip(found.tolist(), starts, counts, strict=True):
                self._add_update(request_id, Log(*(column[start : start + count] for column in log)))

    def _add_update(self, request_id: int, log: Log) -> None:
        trips = int(log.trips[-1])
        request = self.running.pop(request_id) if trips >= 0 else self.running[request_id]
        emitted = log.token >= 0
        scores = None if request.logprobs is None else TopLogprobs(**SCORES.view(log.scores[emitted]))
        failed = bool(log.token[-1] == NOT_FINITE)
        self.updates.append(Update(request, log.token[emitted], scores, trips if trips >= 0 else None, failed))
