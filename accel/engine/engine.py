"""The host's side of the loop: it tops up the queue and reads results while the device works."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from accel.decoder import Model
from accel.engine import memory
from accel.engine.automata import Automata
from accel.engine.compile import compile_loop, compiler_options
from accel.engine.loop import Loop
from accel.engine.request import Request, encode
from accel.engine.run import Run, Stats, Update
from accel.engine.settings import Sizes, check_fit, size_pools
from accel.engine.state import (
    HEADER,
    Counters,
    Log,
    Queue,
    State,
    empty_pages,
    empty_slots,
    longest_record,
    queue_capacity,
)
from accel.engine.turns import Turn
from accel.workflow.served import RowProgram
from accel_kernels.backend import on_cpu

logger = logging.getLogger(__name__)

WATCHED_STEPS = 16
READ_SECONDS = 0.25


class Engine:
    """Owns the weights, the pools and the compiled loop. Making one loads and compiles nothing."""

    def __init__(self, model: Model, program: RowProgram, sizes: Sizes, capture_loop: bool = False) -> None:
        self.turn = Turn()
        self.model, self.program, self.sizes = model, program, sizes
        self.loop = Loop(model, program, sizes)
        self.stats, self.compile_seconds = Stats(), 0.0
        self.epoch = 0  # counts the times that the pools were made afresh
        self.pinned = (0,) * len(sizes.pages)  # pages of each group that requests cannot have
        self._automata = Automata(model.vocab_size)
        self.scoring: Any = None  # the programs of `engine.scoring`, once made
        self.compiler_options = compiler_options(model, capture_loop)
        self._captures_loop = capture_loop and not on_cpu()
        self._weights: Any = None
        self._compiled: Any = None
        self._state: State | None = None
        self._run = Run(iter(()), ended=True)
        # A GPU's loop is driven by the thread that launched it. On a thread of its own it leaves the caller free to
        # prepare requests, and to take Ctrl-C without losing the donated state.
        self._worker = ThreadPoolExecutor(1, "accel-device")
        self._call: Future[tuple[Counters, Log]] | None = None

    def empty_state(self) -> State:
        sizes = self.sizes
        cache = self.model.make_cache(sizes.pages, sizes.page_size, sizes.slots)
        pages = tuple(empty_pages(sizes, count) for count in sizes.pages)
        return State(cache, pages, empty_slots(sizes, self.program), np.int32(0))

    def arguments(self) -> tuple[Any, State, Queue]:
        """The shapes of the loop's arguments, to compile it for any device without allocating."""
        queue = jax.eval_shape(lambda queue: queue, self._queue(Run(iter(())), 0))
        return self.model.weight_shapes(), jax.eval_shape(self.empty_state), queue

    @property
    def weights(self) -> Any:
        if self._weights is None:
            self._weights = self.model.load_weights()
        return self._weights

    @property
    def state(self) -> State:
        """The carry between device calls."""
        if self._call is not None:
            wait([self._call])
        if self._state is None:  # at first, or after a call that failed and took the donated arrays with it
            if not self.epoch:
                self._fit_pools()
            with jax.enable_x64(False):
                self._state = self._place(self.empty_state())
            self.epoch, self.pinned = self.epoch + 1, (0,) * len(self.sizes.pages)
        return self._state

    def claim_weights(self) -> None:
        """On a GPU, loads the weights now, so that the pools of a model that runs first leave room for them."""
        if not on_cpu():
            _ = self.weights

    def claim_memory(self) -> None:
        """On a GPU, allocates the pools if that is still to do. From then on `sizes` is final."""
        if not self.epoch and not on_cpu():
            _ = self.weights, self.state

    def _fit_pools(self) -> None:
        """Sizes the pools again just before they are allocated: another model may have taken memory meanwhile."""
        gpu = memory.gpu_memory(own_bytes=0 if self._weights is None else memory.weight_bytes(self.model))
        if gpu is None:
            return
        self.sizes = size_pools(self.sizes, self.model, gpu)
        self.loop = Loop(self.model, self.program, self.sizes)
        alone = size_pools(self.sizes, self.model, gpu._replace(taken=0))
        if 2 * sum(self.sizes.pages) < sum(alone.pages):
            logger.warning(
                "Other models or arrays hold %.1f GiB of the GPU, so this one's cache has %s pages and not %s. "
                "To share more evenly, give each LLM a part of the card with gpu_memory_utilization",
                gpu.taken / memory.GIB,
                f"{sum(self.sizes.pages):,}",
                f"{sum(alone.pages):,}",
            )

    def _place(self, tree: Any) -> Any:
        mesh = self.model.mesh
        everywhere = None if mesh is None else jax.NamedSharding(mesh, jax.P())
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(np.array(x), everywhere), tree)

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def compile(self) -> None:
        """A CPU loads the weights meanwhile. A GPU times its products as it compiles, so there they go first."""
        if self.is_compiled:
            return
        overlaps, options = on_cpu() and self.model.mesh is None, self.compiler_options
        with jax.enable_x64(False):
            arguments = self.arguments() if overlaps else (self.weights, self.state, self._queue(Run(iter(())), 0))
            shardings = self.model.mesh and (jax.tree.map(lambda x: x.sharding, self.state), None, None)
            jitted = jax.jit(self.loop, donate_argnums=1, out_shardings=shardings, compiler_options=options)
            began = time.perf_counter()
            compiling = self._worker.submit(compile_loop, jitted.lower(*arguments), self._captures_loop)
        _ = self.weights, self.state
        self._compiled, self.compile_seconds = compiling.result(), time.perf_counter() - began

    def run(self, requests: Iterable[Request]) -> Iterator[Update]:
        """Runs `requests`, drawing on them only as the queue has room. Take a `turn` to get each update.

        Others may use the engine between two updates, and while `requests` is read. That pauses this run.
        """
        self._begin_call()
        run = Run(iter(requests))
        self.stats = run.stats
        try:
            self._launch(run)
            while run.call is not None or run.updates:
                self._read_ahead(run, 2)
                if run.call is not None:
                    run.collect()
                if not any(request.watched for request in run.tickets):
                    self._launch(run)
                yield from run.deliver()
                if run.call is None:
                    self._launch(run)
        finally:
            run.ended = True

    def _begin_call(self) -> None:
        """Ends a run that this thread has left unfinished: its caller has moved on."""
        self.claim_memory()
        if self._run.thread is threading.current_thread() and not self._run.is_reading:
            self._run.ended = True

    def _switch_to(self, run: Run) -> None:
        """Gives `run` the slots, empty. The run that has them first finishes its requests that are on the device."""
        previous = self._run
        if not previous.ended:
            previous.ended = True  # until it is safely paused
            while previous.call is not None or previous.tickets:
                if previous.call is None:
                    self._submit(previous, self._queue(previous, self.sizes.steps, admit=False))
                previous.collect(admitting=False)
            previous.ended = False
        self._clear_slots()
        self._run, self.stats = run, run.stats

    def forget_prefixes(self) -> None:
        """Interrupts an unfinished run, too."""
        state = self.borrow()
        self.give_back(
            state._replace(pages=tuple(x._replace(depth=np.full(len(x.depth), -1, np.int32)) for x in state.pages))
        )

    def borrow(self) -> State:
        """The state with every slot empty, for work outside the loop. Interrupts an unfinished run.

        A borrower may donate the cache, and may write any page that it has pinned or whose `depth` it has set to -1.
        """
        self._begin_call()
        self._switch_to(Run(iter(()), stats=self.stats, ended=True))
        return self.state

    def give_back(self, state: State | None) -> None:
        """None if a failed call took the borrowed arrays with it; `epoch` then tells holders of pages so."""
        self._state = None if state is None else self._place(state)
        self.pinned = tuple(int(np.count_nonzero(group.pinned)) for group in self.state.pages)

    def _clear_slots(self) -> None:
        state, empty = self.state, empty_pages(self.sizes, 0)
        pages = tuple(group._replace(table=empty.table, end=empty.end) for group in state.pages)
        self._state = self._place(state._replace(pages=pages, slots=empty_slots(self.sizes, self.program)))

    def cancel(self, request: Request) -> None:
        """Ends a request. No further update is made for it."""
        request.cancelled = True
        if (ticket := self._run.tickets.pop(request, None)) is not None:
            del self._run.requests[ticket]
            self._run.cancelled.append(ticket)

    def _read_ahead(self, run: Run, queues: int) -> None:
        most, words = queues * self.sizes.queue_length, queues * queue_capacity(self.sizes, self.program)
        deadline = time.monotonic() + READ_SECONDS
        while not run.exhausted and len(run.pending) < most and run.pending_words < words:
            if run.pending and time.monotonic() > deadline and (self._call is None or self._call.done()):
                return  # a slow source must not keep the device idle
            if (request := run.read()) is None:
                run.exhausted = True
            else:
                run.pending.append((request, record := encode(request, self.sizes, self.program)))
                run.pending_words += len(record)

    def _queue(self, run: Run, max_steps: int, admit: bool = True) -> Queue:
        sizes, capacity = self.sizes, queue_capacity(self.sizes, self.program)
        words = np.zeros(capacity + longest_record(sizes, self.program), np.int32)  # the device copies full widths
        starts, count, end = np.zeros(sizes.queue_length, np.int32), 0, 0
        in_use = {request.constraint for request in run.tickets}
        for request, record in run.pending if admit else ():
            if count == len(starts) or end + len(record) > capacity:
                break
            starts[count], words[end : end + len(record)] = end, record
            if request.constraint is not None:
                if (automaton := self._automata.load(request.constraint, in_use)) is None:
                    break  # it waits until the requests of some other constraint have finished
                words[end + HEADER.offset("constraint")] = automaton
                in_use.add(request.constraint)
            count, end = count + 1, end + len(record)
        cancelled = np.full(sizes.slots, -1, np.int32)
        cancelled[: len(run.cancelled)] = run.cancelled[: sizes.slots]
        del run.cancelled[: sizes.slots]
        more = np.bool_(admit and (count < len(run.pending) or not run.exhausted))
        return Queue(
            words,
            starts,
            np.int32(count),
            np.int32(run.next_ticket),
            more,
            cancelled,
            np.int32(max_steps),
            self._automata.tables(self._place),
        )

    def _launch(self, run: Run) -> None:
        """Starts the next device call, if there is work for one."""
        if not run.pending:
            self._read_ahead(run, 1)
        if not run.pending and not run.tickets:
            return
        if self._run is not run:
            self.compile()
            self._switch_to(run)
            for request, _ in run.pending if any(self.pinned) else ():  # a sequence may be newer than the request
                check_fit(self.sizes, self.pinned, len(request.prompt), request.limit)
        soon = [*run.tickets, *(request for (request, _), _ in zip(run.pending, range(self.sizes.slots), strict=False))]
        steps = WATCHED_STEPS if any(request.watched for request in soon) else self.sizes.steps
        self._submit(run, self._queue(run, min(steps, self.sizes.steps)))

    def _submit(self, run: Run, queue: Queue) -> None:
        self._call = run.call = self._worker.submit(self._execute, queue)

    def _execute(self, queue: Queue) -> tuple[Counters, Log]:
        state, self._state = self._state, None
        with jax.enable_x64(False):
            state, *results = self._compiled(self._weights, state, queue)
        counters, log = jax.device_get(results)
        self._state = state
        return counters, log
