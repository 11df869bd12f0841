"""Inlines a generation loop's components, cuts out the model, and drops what only the model's dense ports needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from accel.package import Decoder
from accel.package import manifest as m
from accel.package.graph import Graph, Node, live_nodes
from accel.package.splice import renamed
from accel.package.stored import Tensor
from accel.tracer import apply
from accel.workflow.served.encoder import EncoderCall, Parts, without_encoder
from accel.workflow.served.errors import NotServable

Operators = Mapping[tuple[str, str], Callable[..., list[Any]]]


@dataclass(frozen=True)
class Stage:
    """`setup` or the loop's body as one list of nodes. The model's outputs are among its free values."""

    nodes: tuple[Node, ...]
    constants: dict[str, Tensor]
    call: m.Invoke
    emits: tuple[m.Emit, ...]
    logits: str

    def run(self, wanted: Iterable[str], values: Mapping[str, Any], operators: Operators) -> dict[str, Any]:
        """`values` and all that it takes to compute `wanted` from them."""
        scope = {**self.constants, **values}
        for node in live_nodes((node for node in self.nodes if node.outputs[0] not in values), wanted)[0]:
            inputs = [scope[name] if name else None for name in node.inputs]
            own = operators.get((node.domain, node.op))
            scope.update(zip(node.outputs, own(*inputs) if own else apply(node, inputs, scope), strict=True))
        return scope

    def original(self, name: str) -> str:
        """The value that `name` is a copy of, in any type; or itself."""
        copies = {node.outputs[0]: node.inputs[0] for node in self.nodes if node.op in ("Identity", "Cast")}
        while name in copies:
            name = copies[name]
        return name

    def late(self) -> set[str]:
        """The values that wait for the model."""
        found = {self.logits}
        for node in self.nodes:
            if not found.isdisjoint(node.reads):
                found.update(filter(None, node.outputs))
        return found


@dataclass(frozen=True)
class CutLoop:
    loop: m.Loop
    setup: Stage
    body: Stage
    initial: dict[str, str]  # every carried cell but the caches -> its first value...
    next: dict[str, str]  # ...and its value after a trip
    live_cells: tuple[str, ...]  # those that decide a token or a stop
    from_setup: tuple[str, ...]  # what the live part of the loop reads from before it
    inputs: tuple[str, ...]  # the workflow inputs behind those
    token: str  # what the body feeds the model
    encoder: EncoderCall | None = None


def emitted_values(emits: Iterable[m.Emit]) -> list[str]:
    return [name for emit in emits for name in (emit.value, emit.when, emit.valid_length) if name]


def cut_loop(workflow: m.Workflow, decoder: Decoder, graph_of: Callable[[str], Graph]) -> CutLoop:
    *before, loop = _in_order(workflow.steps)
    if not isinstance(loop, m.Loop):
        raise NotServable("it does not end in a loop")
    parts = Parts([*before, *_in_order(loop.setup)], list(_in_order(loop.steps)), loop.carried)
    for stage, steps in (("setup", parts.setup), ("body", parts.body)):
        for step in (step for step in steps if not isinstance(step, m.Invoke | m.Emit)):
            raise NotServable(f"its {stage} holds a {type(step).__name__.lower()} step")
    parts = without_encoder(parts, workflow, decoder, graph_of)
    setup = _inline("setup", parts.setup, workflow, decoder, graph_of)
    body = _inline("body", parts.body, workflow, decoder, graph_of)
    initial = {carry.cell: carry.initial or workflow.state[carry.cell].initializer for carry in parts.carried}
    following = {carry.cell: carry.next for carry in parts.carried}

    for port in decoder.carried:
        cell = body.call.inputs.get(port.input, "")
        sources = setup.call.outputs.get(port.output), body.call.outputs.get(port.output)
        if (initial.pop(cell, ""), following.pop(cell, "")) != sources:
            raise NotServable(f"the model's output '{port.output}' is not carried to its input '{port.input}'")
        if workflow.state[cell].management != "runtime":
            raise NotServable(f"cell '{cell}' is not managed by the runtime")
    if kept := [name for name, cell in workflow.state.items() if cell.scope == "session"]:
        raise NotServable(f"cell '{kept[0]}' outlives the call")

    token = body.call.inputs[decoder.tokens]
    wanted = {token, loop.continue_when, *emitted_values(body.emits)}
    while True:  # a live cell keeps alive whatever computes its next value
        nodes, needed = live_nodes(body.nodes, wanted)
        live_cells = tuple(cell for cell in following if cell in needed)
        if wanted.issuperset(following[cell] for cell in live_cells):
            break
        wanted.update(following[cell] for cell in live_cells)
    own = {*_made(nodes), *body.constants, *live_cells, body.logits, loop.iteration and loop.iteration.value}
    from_setup = tuple(sorted({*(needed - own), loop.max_iterations}))
    if late := setup.late().intersection(from_setup):
        raise NotServable(f"the loop reads '{min(late)}', which comes from the prompt's logits, outside any cell")

    nodes, needed = live_nodes(
        setup.nodes, [*from_setup, *(initial[c] for c in live_cells), *emitted_values(setup.emits)]
    )
    inputs = sorted(needed - {*_made(nodes), *setup.constants, setup.logits})
    if stray := [name for name in inputs if name not in workflow.inputs]:
        raise NotServable(f"it reads '{stray[0]}', which paging does not keep")
    return CutLoop(loop, setup, body, initial, following, live_cells, from_setup, tuple(inputs), token, parts.encoder)


def _made(nodes: Iterable[Node]) -> Iterator[str]:
    return (name for node in nodes for name in node.outputs)


def _in_order(steps: Iterable[m.Step]) -> Iterator[m.Step]:
    for step in steps:
        yield from _in_order(step.steps) if isinstance(step, m.Sequence) else [step]


def _inline(
    stage: str, steps: list[m.Step], workflow: m.Workflow, decoder: Decoder, graph_of: Callable[[str], Graph]
) -> Stage:
    nodes: list[Node] = []
    constants: dict[str, Tensor] = {}
    calls, emits = [], [step for step in steps if isinstance(step, m.Emit)]
    for index, step in enumerate(steps):
        if not isinstance(step, m.Invoke):
            continue
        if step.component == decoder.component:
            calls.append(step)
        else:
            graph = _graph(step, workflow.components[step.component].implementation, graph_of)
            rename = partial(_scoped, f"{stage}.{index}", step.inputs)
            graph = renamed(graph, rename)
            constants.update(graph.initializers)
            nodes += [*graph.nodes, *(Node("Identity", (rename(port),), (to,)) for port, to in step.outputs.items())]
    if len(calls) != 1 or decoder.logits not in calls[0].outputs:
        raise NotServable(f"its {stage} does not take logits from exactly one call of the model")
    return Stage(tuple(nodes), constants, calls[0], tuple(emits), calls[0].outputs[decoder.logits])


def _scoped(prefix: str, bound: Mapping[str, str], name: str) -> str:
    return bound.get(name, f"{prefix}/{name}")


def _graph(step: m.Invoke, implementation: Any, graph_of: Callable[[str], Graph]) -> Graph:
    if isinstance(implementation, m.Adapter):
        raise NotServable(f"component '{step.component}' is an adapter")
    if isinstance(implementation, m.Binding):
        return Graph((), (), ())
    return implementation.graph if isinstance(implementation, m.Builtin) else graph_of(step.component)
