"""The engine: it takes and aborts requests between steps, and owns the weights, the pools and the compiled loop."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np

from accel.cache import keys
from accel.engine import memory
from accel.engine.branching import Branching
from accel.engine.caller import Caller, Stats, Update
from accel.engine.compile import compiler_options, is_donated, jit
from accel.engine.loop.adapters import LoadedAdapters
from accel.engine.loop.automata import Automata
from accel.engine.loop.loop import Loop
from accel.engine.loop.state import Counters, Log, Queue, State, empty_queue, empty_state
from accel.engine.memory_pool import MemoryPool
from accel.engine.pages import Pages, check_fit, check_memory_fit, page_keys
from accel.engine.request import Request, encode
from accel.engine.saved_loop import prepare_loop
from accel.engine.sizes import Sizes
from accel.engine.turns import Turn
from accel.model import Model
from accel.options import EngineOptions
from accel.workflow.served import RowProgram
from accel_kernels.backend import on_cpu

STOP_STRING_STEPS = 16  # of a device call, while the host may find a stop string in its tokens


class Engine:
    """Serves one caller at a time, whose thread holds `turn`. Making one loads and compiles nothing."""

    def __init__(
        self, model: Model, program: RowProgram, sizes: Sizes, options: EngineOptions, identity: str | None = None
    ) -> None:
        """With an `identity`, which must differ whenever the model or the program does, the loop is cached."""
        self._identity = identity
        self.turn = Turn()
        self.model, self.program, self.sizes, self.options = model, program, sizes, options
        self.compiler_options = compiler_options(model, options.capture_loop)
        self.compile_seconds = 0.0
        self.stats = Stats()
        self.epoch = 0  # counts the times that the pools were made afresh
        self.pinned = (0,) * len(sizes.pages)  # pages of each group that requests cannot have
        self._automata = Automata(model.vocab_size)
        self._adapters, self._branching = LoadedAdapters(model.adapters), Branching()
        self.memory = MemoryPool(model, sizes)
        self._weights: Any = None
        self._draft_weights: Any = None
        self._compiled: Any = None
        self._no_words: jax.Array | None = None  # an empty queue's, which stay on the device
        self._state: State | None = None
        self._caller: Caller | None = None  # whose requests the slots hold; None if they are empty
        # A GPU's loop is driven by the thread that launched it. On a thread of its own it leaves the caller free to
        # prepare requests, and to take Ctrl-C without losing the donated state.
        self._worker = ThreadPoolExecutor(1, "accel-device")
        self._call: Future[tuple[Counters, Log]] | None = None

    def new_caller(self) -> Caller:
        """Begins a series of requests. Another caller may come between two of its steps, which pauses it."""
        self._begin_call()
        caller = Caller()
        self.stats = caller.stats
        return caller

    def add_request(self, caller: Caller, request: Request) -> None:
        """Queues a request for the next step. Raises if no pool could ever hold it."""
        check_fit(self.sizes, self.pinned, len(request.prompt), request.limit)
        if request.media:
            check_memory_fit(self.sizes, request.items)
        words = encode(request, self.sizes, self.program)
        if self.sizes.saved_states and request.share_with is not None:  # its last token is always computed
            request.unplanned_keys = page_keys(
                request.prompt[:-1], self.sizes.page_size, request.share_with, request.media
            )
            self._branching.count(request.unplanned_keys)
        caller.waiting.append((request, words))
        caller.waiting_words += len(words)

    def abort_request(self, request: Request) -> None:
        """Ends a request, waiting or running. The next step frees its slot, and no further update is made for it."""
        request.aborted = True

    def has_unfinished_requests(self, caller: Caller) -> bool:
        return bool(caller.call or caller.updates or caller.waiting or caller.running)

    def step(self, caller: Caller, run_ahead: bool = False, more: bool = False) -> list[Update]:
        """Returns the results of one device call, which makes up to `sizes.steps` forward passes.

        With `run_ahead`, the next call starts before this one's log is read, unless a token in it may end a request.
        `more` is as for `launch`.
        """
        if not caller.updates:
            self.launch(caller, more)
        # Only beside its own call, since it knows no other caller's pages. A CPU's cores are all at work already.
        if self.sizes.memory and caller.call and self.is_busy and not on_cpu():
            self._encode_ahead(caller)
        caller.wait()
        if self.sizes.memory:  # the next call can have the pages of the requests that have ended
            caller.read_logs()
        if run_ahead and not any(request.has_stop_strings or request.aborted for request in caller.running.values()):
            self.launch(caller, more)
        caller.read_logs()
        updates, caller.updates = caller.updates, []
        return [update for update in updates if not update.request.aborted]

    def launch(self, caller: Caller, more: bool = False) -> None:
        """Starts the call that `step` will wait for, so that the host can work meanwhile.

        With `more`, the device returns once slots find the queue empty, for requests that are still to come.
        """
        if caller.call is not None or not (caller.waiting or caller.unfinished):
            return
        if self._caller is not caller:
            self.compile()
            self._switch_to(caller)
            self.stats = caller.stats
            for request, _ in caller.waiting if any(self.pinned) else ():  # a sequence may be newer than the request
                check_fit(self.sizes, self.pinned, len(request.prompt), request.limit)
        self._submit(caller, admit=True, more=more)

    def _encode_ahead(self, caller: Caller) -> None:
        """Runs the encoder beside the call in flight, for the requests that the next one can take."""
        for _ in self.memory.reserve_for(caller.running.values(), (request for request, _ in caller.waiting)):
            pass
        caller.stats.encoded_items += self.memory.encode()

    def write_memory(self) -> int:
        """Encodes the items that have been given pages of `memory`, and writes them. Returns how many were encoded."""
        state = self.state
        cache = list(state.cache)
        try:
            return self.memory.write(cache)
        finally:
            self._state = state._replace(cache=tuple(cache))

    @property
    def is_busy(self) -> bool:
        return self._call is not None and not self._call.done()

    def _submit(self, caller: Caller, admit: bool, more: bool = False) -> None:
        queue = self._empty_queue()
        aborted = caller.drop_aborted()
        queue.aborted[: len(aborted)] = aborted
        count = caller.fill_queue(queue, self._automata, self._adapters, self._branching, self.memory) if admit else 0
        if self.sizes.memory:
            caller.stats.encoded_items += self.write_memory()
        self._adapters.write(self.weights)
        soon = [*caller.running.values(), *(request for request, _ in islice(caller.waiting, self.sizes.slots))]
        steps = STOP_STRING_STEPS if any(request.has_stop_strings for request in soon) else self.sizes.steps
        if self._no_words is None:
            self._no_words = self._place(np.zeros_like(queue.words))
        queue = queue._replace(
            words=queue.words if count else self._no_words,
            count=np.int32(count),
            first_id=np.int32(caller.next_id),
            more=np.bool_(admit and (more or count < len(caller.waiting))),
            max_steps=np.int32(min(steps, self.sizes.steps)),
            constraints=self._automata.tables(self._place),  # with the automata that `fill_queue` has loaded
            forced=self._forced(),
        )
        self._call = caller.call = self._worker.submit(self._execute, queue)

    def _execute(self, queue: Queue) -> tuple[Counters, Log]:
        state, self._state = self._state, None
        with jax.enable_x64(False):
            state, counters, log = self._compiled(self._loop_weights, state, queue)
        counters = Counters(*np.asarray(counters).tolist())
        self._state = state
        return counters, log

    def _empty_queue(self) -> Queue:
        queue = empty_queue(self.sizes, self.program, self._automata.tables(self._place))
        return queue._replace(forced=self._forced())

    def _forced(self) -> jax.Array | None:
        """A draft model has no need of these: it samples under the constraint."""
        return self._automata.forced(self._place) if self.sizes.speculation and not self.sizes.drafts else None

    def _begin_call(self) -> None:
        """Ends the caller that this thread has left unfinished, if any."""
        self.claim_memory()
        if self._caller is not None and self._caller.thread is threading.current_thread():
            self._caller.ended = True

    def _switch_to(self, caller: Caller | None) -> None:
        """Gives `caller` the slots, empty. The one that has them first finishes its running requests."""
        previous = self._caller
        if previous is not None:
            if not previous.ended:
                previous.ended = True  # until it is safely paused
                while previous.call is not None or previous.unfinished:
                    if previous.call is None:
                        self._submit(previous, admit=False)
                    previous.wait()
                    previous.read_logs()
                previous.ended = False
            self._state = self.state._replace(slots=self.state.slots.cleared())
        if caller is not None:
            self._state = self._place(self.state)
        self._caller = caller

    def borrow(self) -> State:
        """The state with every slot empty, for the host planner.

        A borrower may donate the cache, and may write any page that it has pinned or whose `depth` it has set to -1.
        """
        self._begin_call()
        self._switch_to(None)
        return self.state

    def give_back(self, cache: Any, pages: Sequence[Pages]) -> None:
        """Ends a `borrow`. What is on the host stays there until the loop runs again."""
        state = self._state
        assert state is not None
        self._state = state.with_pages(pages)._replace(cache=cache, clock=np.int32(int(state.clock) + 1))
        self.pinned = tuple(int(np.count_nonzero(records.pinned)) for records in pages)

    def reset_prefix_cache(self) -> None:
        state = self.borrow()
        pages = [records._replace(depth=np.full(len(records.depth), -1, np.int32)) for records in state.pages]
        self.give_back(state.cache, pages)
        self.memory.reset(self.sizes)

    def replace_model(self, model: Model) -> None:
        """Takes the same model with other weights. The loop is compiled again only if their layout differs."""
        self.reset_prefix_cache()
        if model.weight_shapes() != self.model.weight_shapes():
            self._compiled = self._identity = None
        self.model, self._weights = model, None
        self._adapters = LoadedAdapters(model.adapters)  # their slots are among the weights

    def close(self) -> None:
        """Ends the device's thread once its call has returned, and lets go of the pools, weights and programs."""
        self.turn.close()
        self._worker.shutdown()
        self._state = self._call = self._caller = self._compiled = self._no_words = None
        self._weights = self._draft_weights = None
        self._automata = Automata(self.model.vocab_size)
        self.memory = MemoryPool(self.model, self.sizes)

    @property
    def weights(self) -> Any:
        if self._weights is None:
            self._weights = self.model.load_weights()
        return self._weights

    @property
    def _loop_weights(self) -> Any:
        if self.model.draft is None or not self.sizes.drafts:
            return self.weights
        if self._draft_weights is None:
            self._draft_weights = self.model.draft.load_weights()
        return self.weights, self._draft_weights

    @property
    def state(self) -> State:
        """The loop's carry between device calls. If a failed call took the arrays, it is made afresh in a new epoch."""
        if self._call is not None:
            wait([self._call])
            self._call = None  # a failed one holds its callers' frames
        if self._state is None or is_donated(self._state.cache):
            self._state = None
            if not self.epoch:
                self.sizes = memory.resize_pools(self.sizes, self.model, self.options, self._weights is not None)
            with jax.enable_x64(False):
                self._state = self._place(empty_state(self.model, self.program, self.sizes))
            self.memory.reset(self.sizes)
            self.epoch += 1
            self.pinned = (0,) * len(self.sizes.pages)
        return self._state

    def claim_weights(self) -> None:
        """On a GPU, loads the weights now, so that the pools of a model that runs first leave room for them."""
        if not on_cpu():
            _ = self._loop_weights

    def claim_memory(self) -> None:
        """On a GPU, allocates the pools if that is still to do. From then on `sizes` is final."""
        if not self.epoch and not on_cpu():
            _ = self._loop_weights, self.state

    def _place(self, tree: Any) -> Any:
        """Puts the host's arrays in `tree` on every device."""
        mesh = self.model.mesh
        everywhere = None if mesh is None else jax.NamedSharding(mesh, jax.P())
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(np.array(x), everywhere), tree)

    @property
    def loop(self) -> Loop:
        return Loop(self.model, self.program, self.sizes)

    def arguments(self) -> tuple[Any, State, Queue]:
        """The shapes of the loop's arguments, to compile it for any device without allocating."""
        state = jax.eval_shape(lambda: empty_state(self.model, self.program, self.sizes))
        weights: Any = self.model.weight_shapes()
        if self.model.draft is not None and self.sizes.drafts:
            weights = weights, self.model.draft.weight_shapes()
        return weights, state, jax.eval_shape(lambda queue: queue, self._empty_queue())

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def compile(self) -> None:
        """Compiles the loop, while a CPU loads the weights. A GPU times its products, so there they load first."""
        if self.is_compiled:
            return
        overlaps = on_cpu() and self.model.mesh is None
        captures = self.options.capture_loop and not on_cpu()
        with jax.enable_x64(False):
            placed = None if overlaps else (self._loop_weights, self._place(self.state), self._empty_queue())
            began = time.perf_counter()
            key = self._identity and keys.key_of("loop", self._identity, self.sizes)
            compiling = self._worker.submit(prepare_loop(key, self.model, partial(self._lower, placed), captures))
            _ = self._loop_weights, self.state
            self._compiled = compiling.result() or self._lower(placed).compile()
        self.compile_seconds = time.perf_counter() - began

    def _lower(self, placed: tuple[Any, State, Queue] | None, name: str = "loop") -> Any:
        def loop(weights: Any, state: State, queue: Queue) -> Any:
            return self.loop(weights, state, queue)

        loop.__name__ = name
        arguments = placed or self.arguments()
        shardings = self.model.mesh and (jax.tree.map(lambda x: x.sharding, arguments[1]), None, None)
        return jit(loop, self.compiler_options, donate_argnums=1, out_shardings=shardings).lower(*arguments)
