"""Traces the steps of a workflow. A value is in NumPy if it is known while tracing, as in the tracer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accel.errors import AccelError, PackageError, RequestError
from accel.package.manifest import Adapter, Binding, Branch, Emit, Invoke, Loop, Sequence, Step
from accel.package.validation import ROOT
from accel.tracer.values import Array, Value, known
from accel.workflow.literal import adapters
from accel.workflow.literal.cells import check_type, commit, describe, with_room
from accel.workflow.literal.effects import Effects, Fault
from accel.workflow.literal.emits import log_emit, row_axes
from accel.workflow.literal.graphs import call_graph
from accel.workflow.literal.growing import Growing, growing, on_device
from accel.workflow.literal.plan import Plan, media_value

Scope = dict[str, Value]


@dataclass(frozen=True)
class Program:
    """What all the blocks of one trace share."""

    plan: Plan
    weights: Mapping[str, Mapping[str, Array]]
    rooms: Mapping[str, int]  # for each of `plan.buffered`, the trips that its buffers must last
    faults: list[Fault]  # tracing appends to this; a fault's number is its position, from 1


def run_workflow(program: Program, inputs: Mapping[str, Value]) -> Effects:
    block = _Block(program, dict(inputs))
    block.run(program.plan.workflow.steps, f"{ROOT}.steps")
    return block.effects


@contextmanager
def _at(path: str) -> Iterator[None]:
    """Puts the path of the innermost step in front of an error."""
    try:
        yield
    except AccelError as error:
        if not str(error).startswith(ROOT):
            error.args = (f"{path}: {error}",)
        raise


class _Block:
    """Steps that run one after another in one scope: the workflow, the body of a loop or a case of a branch."""

    def __init__(self, program: Program, scope: Scope) -> None:
        self.program, self.workflow = program, program.plan.workflow
        self.scope = scope
        self.effects = Effects.nothing()

    def run(self, steps: Iterable[Step], path: str) -> None:
        for index, step in enumerate(steps):
            self.step(step, f"{path}[{index}]")

    def step(self, step: Step, path: str) -> None:
        with _at(path):
            match step:
                case Sequence():
                    self.run(step.steps, f"{path}.steps")
                case Invoke():
                    with jax.named_scope(step.component):
                        self.invoke(step, path)
                case Emit():
                    self.emit(step, path)
                case Branch():
                    self.branch(step, path)
                case Loop():
                    self.loop(step, path)

    def read(self, name: str) -> Value:
        if self.scope.get(name) is None:
            raise RequestError(f"'{name}' is read, and has no value")
        return self.scope[name]

    def control(self, name: str) -> Array:
        """A value that steers a step."""
        if isinstance(value := self.read(name), Growing):
            raise PackageError(f"'{name}' steers this step, so its shape must be fixed, and it is {describe(value)}")
        return value

    def scalar(self, name: str) -> Array:
        if (value := self.control(name)).size != 1:
            raise PackageError(f"'{name}' must have one element, and it is {describe(value)}")
        return value.reshape(())

    def check(
        self, path: str, bad: Array, message: str, found: Array = 0, limit: Array = 0, full_loop: str | None = None
    ) -> None:
        """Faults if any of `bad` is true. Even a known fault waits for run time, since this block may never run."""
        if isinstance(bad, jax.Array) or (bad if isinstance(bad, bool) else bad.any()):
            self.program.faults.append(Fault(f"{path}: {message}", full_loop))
            self.effects = self.effects.failing(bad, len(self.program.faults), found, limit)

    def invoke(self, step: Invoke, path: str) -> None:
        plan, component, check = self.program.plan, self.workflow.components[step.component], partial(self.check, path)
        if path in plan.media:
            results = {port: self.scope.get(media_value(path, port)) for port in step.outputs}
        elif isinstance(component.implementation, Adapter):
            results = self.adapter(step, component.implementation.abi, check)
        else:
            optional = {port for port, contract in component.ports.inputs.items() if contract.optional}
            results = {
                port: self.scope.get(name) if port in optional else self.read(name)
                for port, name in step.inputs.items()
            }
            if not isinstance(component.implementation, Binding):
                self.check_writes(step.component, results, check)
                results = call_graph(plan.graphs[path], {**self.program.weights[step.component], **results}, check)
        for port, name in step.outputs.items():
            if port not in results:
                raise PackageError(f"'{step.component}' has no output '{port}'")
            self.scope[name] = results[port]

    def adapter(self, step: Invoke, abi: str, check: Callable[..., None]) -> Scope:
        contract = self.workflow.components[step.component].contract
        if contract is None:
            raise PackageError(f"the adapter '{step.component}' needs a contract, with its action and bindings")
        ports, action = contract.bindings, contract.parameters.get("action")
        inputs = {meaning: self.control(step.inputs[port]) for meaning, port in ports.items() if port in step.inputs}
        if abi == adapters.GRAMMAR:
            results = adapters.grammar(action, inputs, check)
        else:
            assert abi == adapters.TELEMETRY, "a package with any other adapter is refused when it is opened"
            results = adapters.telemetry(action, inputs, self.scope)
        return {ports[meaning]: value for meaning, value in results.items() if meaning in ports}

    def check_writes(self, component: str, inputs: Scope, check: Callable[..., None]) -> None:
        """The cursors of a cache that is written in place must lie inside it."""
        for name, group in self.workflow.groups.items():
            indices = inputs.get(group.update.write_indices_ports.get(component, ""))
            if indices is not None and group.update.capacity in self.scope:
                capacity = self.scalar(group.update.capacity or "")
                message = f"write index {{found}} is outside the capacity of '{name}', which is {{limit}}"
                check((indices < 0) | (indices >= capacity), message, indices, capacity)

    def emit(self, step: Emit, path: str) -> None:
        value, contract = self.read(step.value), self.workflow.outputs[step.output].contract
        # The declared size of an axis that is appended to or cut is that of the whole output.
        whole = step.mode != "append" and step.valid_length is None
        shape = contract.shape if whole or contract.shape is None else (None,) * len(contract.shape)
        check_type(value, contract.numpy_dtype, shape, f"the output '{step.output}'")
        when, valid_length = (name and self.control(name) for name in (step.when, step.valid_length))
        row_axis = row_axes(self.workflow).get(step.output)
        log = log_emit(step, value, when, valid_length, row_axis, partial(self.check, path))
        self.effects = self.effects.then(replace(Effects.nothing(), clock=jnp.ones((), jnp.int64), logs={path: log}))

    def branch(self, step: Branch, path: str) -> None:
        predicate = self.scalar(step.predicate).astype("int64")
        labels = [int({"true": 1, "false": 0}.get(key, key)) for key in step.cases]
        keys: list[str | None] = [*step.cases, *([None] if step.default else [])]
        unmatched = f"'{step.predicate}' is {{found}}, which no case matches, and there is no default"

        def take(key: str | None) -> tuple[Scope, Effects]:
            case = _Block(self.program, dict(self.scope))
            body, place = (step.default, "default") if key is None else (step.cases[key], f"cases.{key}")
            assert body is not None
            case.step(body, f"{path}.{place}")
            chosen = {name: out.default if key is None else out.cases[key] for name, out in step.outputs.items()}
            return {name: case.read(source or "") for name, source in chosen.items()}, case.effects

        if known(predicate):
            if predicate not in labels and step.default is None:
                raise RequestError(unmatched.replace("{found}", str(predicate)))
            outputs, effects = take(keys[[*labels, predicate].index(predicate)])
        else:
            matches = jnp.append(predicate == jnp.array(labels, jnp.int64), True)
            if step.default is None:
                self.check(path, ~matches[:-1].any(), unmatched, predicate)
            outputs, effects = _switch(matches.argmax(), [partial(take, key) for key in keys])
        self.scope.update(outputs)
        self.effects = self.effects.then(effects)

    def loop(self, step: Loop, path: str) -> None:
        self.run(step.setup, f"{path}.setup")
        cells = {}
        for carry in step.carried:
            cell = self.workflow.state[carry.cell]
            cells[carry.cell] = on_device(self.read(carry.initial or cell.initializer))
            check_type(cells[carry.cell], cell.contract.numpy_dtype, None, f"the cell '{carry.cell}'")
        self.scope.update(cells)
        limit, room = self.scalar(step.max_iterations), self.program.rooms.get(path)

        def live(cells: Scope) -> Array:
            return _Block(self.program, self.scope | cells).control(step.continue_when)

        # Jitted so that the trace which shows the body's shapes is also the one that runs.
        @jax.jit
        def body(trip: Array, cells: Scope) -> tuple[Scope, Scope, Effects]:
            block = _Block(self.program, self.scope | cells)
            if step.iteration is not None:
                shape = [self.size(size, cells) for size in step.iteration.contract.shape or ()]
                block.scope[step.iteration.value] = jnp.full(shape, trip, step.iteration.contract.numpy_dtype)
            block.run(step.steps, f"{path}.steps")
            nexts = {carry.cell: on_device(block.read(carry.next)) for carry in step.carried}
            recurrences = (self.workflow.state[name].recurrence for name in cells)
            bounds = filter(None, (name for each in recurrences for name in (each.increment, each.max)))
            return nexts, {name: block.control(name) for name in bounds}, block.effects

        start, unsized = jnp.zeros((), jnp.int64), dict(cells)
        while True:  # a cell that gets a buffer may make another one change too
            nexts, _, shapes = body.eval_shape(start, cells)
            if not (buffers := self.buffers(unsized, nexts, room or 1)):
                break
            cells, unsized = cells | buffers, {name: cells[name] for name in unsized.keys() - buffers.keys()}
        # Logs have slots for `room` trips. Cells are checked as they are stored, and may well last longer.
        slots = room if any(log.appends for log in shapes.logs.values()) else None

        def proceeds(carry: tuple[Array, Scope, Effects]) -> Array:
            trip, cells, effects = carry
            return (trip < limit) & jnp.any(live(cells)) & ~effects.failed & ~self.effects.failed

        def advance(carry: tuple[Array, Scope, Effects]) -> tuple[Array, Scope, Effects]:
            trip, cells, effects = carry
            nexts, bounds, done = body(trip, cells)
            end = _Block(self.program, bounds)
            end.effects = effects.then(done, trip)
            check, stored = partial(end.check, path), {}
            for name, old in cells.items():
                stored[name] = commit(name, self.workflow.state[name], old, nexts[name], live(cells), end.read, check)
            for value in stored.values():
                if isinstance(value, Growing):
                    check(value.length > value.capacity, "", full_loop=path)
            if slots is not None:
                check(trip >= slots, "", full_loop=path)
            return trip + 1, stored, end.effects

        trips, cells, effects = lax.while_loop(proceeds, advance, (start, cells, shapes.blank(slots or 1)))
        self.scope.update(cells)
        self.effects = self.effects.then(replace(effects, trips={**effects.trips, path: trips}))

    def buffers(self, cells: Scope, nexts: Scope, room: int) -> dict[str, Growing]:
        """A buffer for each of `cells` whose length a trip changes."""
        buffers = {}
        for name, old in cells.items():
            cell = self.workflow.state[name]
            maximum = self.scope.get(cell.recurrence.max or "")
            if (buffer := with_room(cell, old, nexts[name], room, maximum)) is not None:
                buffers[name] = buffer
        return buffers

    def size(self, symbol: int | str | None, cells: Scope) -> int:
        """A size in a contract. A symbol is looked up among the cells and inputs; a free one is 1."""
        if not isinstance(symbol, str):
            return 1 if symbol is None else symbol
        values = self.scope | cells
        shapes = {name: declared.contract.shape or () for name, declared in self.workflow.inputs.items()}
        shapes |= {name: cell.contract.shape or () for name, cell in self.workflow.state.items()}
        for name, shape in shapes.items():
            if symbol in shape and values.get(name) is not None and values[name].ndim == len(shape):
                return values[name].shape[shape.index(symbol)] or 1
        return 1


def _switch(index: Array, cases: list[Callable[[], tuple[Scope, Effects]]]) -> tuple[Scope, Effects]:
    """`lax.switch` over cases that emit different things, and whose outputs may differ in the length of one axis."""
    traced = [jax.jit(lambda case=case: jax.tree.map(on_device, case())) for case in cases]
    shapes = [case.eval_shape() for case in traced]
    every = replace(
        Effects.nothing(),
        logs={path: log for _, effects in shapes for path, log in effects.logs.items()},
        trips={path: count for _, effects in shapes for path, count in effects.trips.items()},
    )
    forms = {name: _common_form(name, [outputs[name] for outputs, _ in shapes]) for name in shapes[0][0]}

    def padded(case: Callable[[], tuple[Scope, Effects]]) -> tuple[Scope, Effects]:
        outputs, effects = case()
        return {name: forms[name](value) for name, value in outputs.items()}, every.blank().then(effects)

    return lax.switch(index, [partial(padded, case) for case in traced])


def _common_form(name: str, values: list[Any]) -> Callable[[Value], Value]:
    """What brings a branch's output to one type, whichever of `values` it is like."""
    sizes = zip(*(value.shape for value in values), strict=False)
    moving = [axis for axis, each in enumerate(sizes) if len(set(each)) > 1 or None in each]
    if len({(value.dtype, value.ndim) for value in values}) > 1 or len(moving) > 1:
        raise PackageError(f"the cases give '{name}' as {' and as '.join(dict.fromkeys(map(describe, values)))}")
    if not moving:
        return lambda value: value
    capacity = max(value.capacity if isinstance(value, Growing) else value.shape[moving[0]] for value in values)
    return lambda value: growing(value, moving[0]).resized(capacity)
