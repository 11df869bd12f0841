"""Runs a one-token program over all the rows of a step, each node as the operator table says."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.model.nodes import EMBED, GROUPED, POSITION, is_recurrent, is_repeat
from accel.model.ops import batched_op
from accel.model.ops.base import ForwardPass, LayerWeight
from accel.model.ops.pointwise import for_each_row
from accel.model.passes.layers import Repeat
from accel.package.graph import Node


def run_nodes(state: ForwardPass, nodes: Iterable[Node]) -> None:
    """Adds the outputs of `nodes` to `state.values`."""
    for node in nodes:
        if is_repeat(node):
            outputs = _repeat(state, node.attributes["loop"])
        else:
            with jax.named_scope(node.name or node.op):
                outputs = _run_in_layer(state, node)
        if "widths" in node.attributes and len(node.outputs) > 1:  # outside any switch, so it is compiled once
            outputs = jnp.split(outputs[0], np.cumsum(node.attributes["widths"])[:-1].tolist(), axis=-1)
        state.values.update(zip(node.outputs, outputs, strict=True))
        if node.kind in (POSITION, GROUPED) or not state.per_token.isdisjoint(node.reads):
            state.per_token.update(filter(None, node.outputs))


def _run(state: ForwardPass, node: Node) -> list[Any]:
    op = batched_op(node)
    run = op.run if op.accepts is None or op.accepts(state, node) else for_each_row
    return run(state, node, *(state.values[name] if name else None for name in node.inputs))


def _run_in_layer(state: ForwardPass, node: Node) -> list[Any]:
    """Runs a node under a switch over the layers if it reads a large weight that each has its own of."""
    choices = {name: state.values[name] for name in node.reads if isinstance(state.values[name], LayerWeight)}
    if "panels" in node.attributes and node.kind != EMBED:
        choices.pop(node.inputs[1], None)  # that kernel picks its own matrix
    if not choices:
        return _run(state, node)

    def branch(layer: int) -> list[Any]:
        chosen = {name: weight.options[layer] for name, weight in choices.items()}
        return _run(replace(state, values=state.values | chosen), node)

    first = next(iter(choices.values()))
    return lax.switch(first.index, [partial(branch, layer) for layer in range(len(first.options))])


def _repeat(state: ForwardPass, loop: Repeat) -> list[Any]:
    attention, *rest = loop.body
    (attended,) = attention.outputs

    query = state.values[attention.inputs[0]]
    start = {name: state.values[name] for name in loop.carried}
    start[attended] = jnp.zeros((len(query), *attention.attributes["shape"]), query.dtype)

    def flat(values: dict[str, Any]) -> dict[str, Any]:
        """XLA would give a carried value with axes of size 1 a layout of its own, and copy it on every turn."""
        return jax.tree.map(jnp.ravel, values)

    def shaped(values: dict[str, Any]) -> dict[str, Any]:
        return jax.tree.map(lambda x, like: x.reshape(like.shape), values, start)

    # The last turn ends after its attention. A branch would copy a recurrent state, so then that turn is outside.
    branches = not any(map(is_recurrent, rest))

    def turn(layer: Any, carry: tuple[dict[str, Any], list[Any]], is_last: bool = False) -> Any:
        carried, cache = carry
        values = state.values | shaped(carried)
        for name, stack in loop.stacked.items():
            values[name] = state.values[stack][layer]
        for name, options in loop.chosen.items():
            values[name] = LayerWeight(layer, tuple(state.values[option] for option in options))
        inner = replace(state, values=values, per_token=set(state.per_token), cache=list(cache))
        run_nodes(inner, [attention])

        def finish() -> dict[str, Any]:
            run_nodes(inner, rest)
            return flat({name: values[produced] for name, produced in loop.carried.items()})

        unchanged = {name: carried[name] for name in loop.carried}
        if branches:
            carried = lax.cond(layer < loop.count - 1, finish, lambda: unchanged)
        else:
            carried = unchanged if is_last else finish()
        return carried | flat({attended: values[attended]}), inner.cache

    carry = lax.fori_loop(0, loop.count - (not branches), turn, (flat(start), state.cache))
    carried, state.cache = carry if branches else turn(jnp.int32(loop.count - 1), carry, is_last=True)
    results = shaped(carried)
    return [results[name] for name in loop.results]
