"""If, Loop and Scan. What is known is decided while tracing; the rest becomes `cond`, `while_loop` or `scan`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.package.graph import Graph, Node, Port
from accel.tracer.analysis import sources
from accel.tracer.interpreter import DynamicShapeError, run
from accel.tracer.registry import operator
from accel.tracer.values import Array, Value, convert, describe, known, namespace, narrow

_log = logging.getLogger(__name__)

_ALWAYS_UNROLLED = 8  # trips. Unrolling keeps counters known, so that later nodes can use them as shapes.
_MOST_UNROLLED = 1 << 14

Scope = Mapping[str, Value]
Step = Callable[[Array, list[Value]], tuple[Array, list[Value], list[Array]]]  # trip, state -> go on, state, collected


def call(graph: Graph, arguments: Sequence[Value], scope: Scope) -> list[Value]:
    if len(arguments) != len(graph.inputs):
        raise ValueError(f"the subgraph takes {len(graph.inputs)} inputs and is given {len(arguments)}")
    captured = {name: scope[name] for name in graph.captures if name in scope}
    try:
        return run(graph, captured | {port.name: value for port, value in zip(graph.inputs, arguments, strict=True)})
    except DynamicShapeError as error:  # name a value of the enclosing graph, which the caller can do something about
        causes = sources(graph, [error.value])
        error.value = next((name for name in captured if name in causes and not known(captured[name])), error.value)
        raise


def _on_device(values: Sequence[Value]) -> list[Value]:
    return jax.tree.map(jnp.asarray, narrow(values))


def _types(values: Sequence[Value]) -> str:
    return ", ".join(map(describe, values))


@operator(numpy=True)
def If(condition: Array, *, then_branch: Graph, else_branch: Graph, node: Node, scope: Scope) -> tuple[Value, ...]:
    if known(condition):
        return tuple(call(then_branch if condition.item() else else_branch, [], scope))
    seen: set[str] = set()

    def branch(graph: Graph) -> list[Value]:
        results = _on_device(call(graph, [], scope))
        seen.add(_types(results))
        if len(seen) > 1:
            raise DynamicShapeError(
                f"'{node.inputs[0]}' is known only at run time, and the branches give {' or '.join(sorted(seen))}",
                node.inputs[0],
            )
        return results

    return tuple(lax.cond(condition.reshape(()), partial(branch, then_branch), partial(branch, else_branch)))


@operator(numpy=True)
def Loop(
    count: Array = None, condition: Array = None, *initial: Value, body: Graph, node: Node, scope: Scope
) -> tuple[Value, ...]:
    """As in onnxruntime, the body's condition ends the loop even if the node was given none."""
    count = None if count is None else count.reshape(())
    go = np.asarray(True) if condition is None else condition.reshape(())
    state, ports = list(initial), body.outputs[1 + len(initial) :]

    def step(trip: Array, state: list[Value]) -> tuple[Array, list[Value], list[Array]]:
        go, *results = call(body, [trip, np.asarray(True), *state], scope)
        return go.reshape(()), results[: len(state)], results[len(state) :]

    short = count is not None and known(count) and count <= _ALWAYS_UNROLLED
    if not known(count, go) or (go and not short and not known(*state, *scope.values())):
        try:
            return _rolled(step, 0, count, go, state, bool(ports), node)
        except DynamicShapeError as error:
            if not known(count, go):
                error.value = error.value if error.value in scope else node.inputs[0 if not known(count) else 1]
                raise
            _log.info("%s is unrolled: %s", node, error)

    trips: list[list[Array]] = []
    while count is None or len(trips) < count:
        if not known(go) or len(trips) == _MOST_UNROLLED:
            rest = _rolled(step, len(trips), count, go, state, bool(ports), node)
            tails = rest[len(state) :]
            heads = [jnp.stack(narrow(column)) for column in zip(*trips, strict=True)]
            return (*rest[: len(state)], *(jnp.concatenate(pair) for pair in zip(heads, tails, strict=True)))
        if not go:
            break
        go, state, collected = step(np.asarray(len(trips), np.int64), state)
        trips.append(collected)
    return (*state, *(_stacked([trip[i] for trip in trips], port) for i, port in enumerate(ports)))


def _stacked(items: list[Array], port: Port) -> Array:
    if not items:
        shape = [size if isinstance(size, int) else 0 for size in port.shape or ()]
        return np.zeros((0, *shape), port.dtype or np.float32)
    return namespace(items).stack(items if known(items) else narrow(items))


def _rolled(
    step: Step, first: int, count: Array, go: Array, state: list[Value], collects: bool, node: Node
) -> tuple[Value, ...]:
    """Trips `first` and up as one traced body: a `scan`, which has a gradient, if their number is certain."""
    given = [name for name, value in zip(node.inputs, (count, go), strict=False) if not known(value)]
    culprit = next(filter(None, given), node.attributes["body"].outputs[0].name)
    may_stop = not known(count, go) or count is None

    def advance(carry: tuple[Array, Array, list[Value]]) -> tuple[tuple[Array, Array, list[Value]], list[Array]]:
        nonlocal may_stop
        trip, _, before = carry
        go, after, collected = step(trip, before)
        may_stop = may_stop or not (known(go) and go)
        if _types(after := _on_device(after)) != _types(before):
            raise DynamicShapeError(f"a trip changes its state from {_types(before)} to {_types(after)}", culprit)
        return (trip + 1, jnp.asarray(go), after), _on_device(collected)

    start = (convert(jnp.asarray(first, np.int32), np.int64), jnp.asarray(go), _on_device(state))
    if not may_stop:
        jax.eval_shape(advance, start)  # finds out whether the body can say stop
    if not may_stop:
        (_, _, state), collected = lax.scan(lambda carry, _: advance(carry), start, length=int(count) - first)
        return (*state, *collected)
    if collects:
        raise DynamicShapeError(f"'{culprit}' sets the length of its scan outputs, but only at run time", culprit)
    limit = narrow(count)
    _, _, state = lax.while_loop(
        lambda carry: carry[1] if limit is None else carry[1] & (carry[0] < limit),
        lambda carry: advance(carry)[0],
        start,
    )
    return tuple(state)


@operator(since=9, numpy=True)
def Scan(
    *inputs: Array,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
    scope: Scope,
) -> tuple[Array, ...]:
    carried = len(inputs) - num_scan_inputs

    def layouts(arrays: Sequence[Array], axes: Sequence[int], backwards: Sequence[int]) -> zip:
        return zip(arrays, axes or [0] * len(arrays), backwards or [0] * len(arrays), strict=True)

    def step(state: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _on_device(call(body, [*state, *items], scope))
        return results[:carried], results[carried:]

    # Known inputs are scanned in NumPy, so that the body may take shapes from them.
    folds = known(*inputs, *scope.values()) and all(x.size for x in inputs[carried:])
    xp: Any = np if folds else jnp
    arrays = list(inputs) if folds else _on_device(inputs)
    scanned = [
        xp.moveaxis(xp.flip(x, axis) if backwards else x, axis, 0)
        for x, axis, backwards in layouts(arrays[carried:], scan_input_axes, scan_input_directions)
    ]
    if folds:
        state, trips = arrays[:carried], []
        for items in zip(*scanned, strict=True):
            results = call(body, [*state, *map(np.asarray, items)], scope)
            state = results[:carried]
            trips.append(results[carried:])
        collected = [np.stack(column) for column in zip(*trips, strict=True)]
    else:
        state, collected = lax.scan(step, arrays[:carried], scanned)
    outputs = [
        xp.moveaxis(xp.flip(x, 0) if backwards else x, 0, axis)
        for x, axis, backwards in layouts(collected, scan_output_axes, scan_output_directions)
    ]
    return (*state, *outputs)
