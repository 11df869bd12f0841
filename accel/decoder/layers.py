"""Rolls runs of identical layers into loops, so that XLA compiles a layer once and not once for each.

Only for a CPU, where a loop costs nothing to run. On a GPU each turn would wait for the host.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from accel.decoder.attention_call import DOMAIN, is_attention
from accel.decoder.program import Program, Weight, joined
from accel.decoder.values import fingerprint
from accel.package.graph import Graph, Node

SHORTEST_RUN = 3
STACK_LIMIT = 1 << 14  # elements; slicing a larger weight out of a stack would copy it on every step

Layer = tuple[Node, ...]  # from one attention call up to the next


@dataclass(frozen=True)
class Repeat:
    """`count` layers, written under the names of the first."""

    body: Layer
    count: int
    carried: dict[str, str]  # a value that the body reads -> the value of the turn before that takes its place
    stacked: dict[str, str]  # a small weight -> the stack of it over the layers
    chosen: dict[str, tuple[str, ...]]  # a large weight -> its counterpart in each layer
    results: tuple[str, ...]  # for each output of the node, the key in `carried` that ends as it


def roll_layers(program: Program) -> Program:
    starts = [index for index, node in enumerate(program.nodes) if is_attention(node)]
    layers = [program.nodes[start:end] for start, end in pairwise(starts)]
    forms = [_form(program, layer) for layer in layers]
    links = [_links(program, *pair) for pair in pairwise(layers)]
    nodes: list[Node] = list(program.nodes[: starts[0]])
    added: dict[str, Weight] = {}
    first = 0
    while first < len(layers):
        end = first + 1
        while end < len(layers) and forms[end] == forms[first] and links[end - 1] == links[first]:
            end += 1
        rolled = _roll(program, layers[first:end], program.nodes[starts[end] :], added)
        nodes += layers[first] if rolled is None else [rolled]
        first = first + 1 if rolled is None else end
    return program.rewritten([*nodes, *program.nodes[starts[-1] :]], added)


def _made(layer: Layer) -> list[str]:
    return [name for node in layer for name in node.outputs if name]


def _taken(layer: Layer) -> list[str]:
    """What a layer reads from outside, once for each use."""
    made = set(_made(layer))
    return [name for node in layer for name in node.inputs if name and name not in made]


def _form(program: Program, layer: Layer) -> Hashable:
    """Equal for layers that differ only in their weights and in what they are given."""
    made = {name: index for index, name in enumerate(_made(layer))}
    taken = {name: index for index, name in enumerate(dict.fromkeys(_taken(layer)))}

    def describe(name: str) -> Hashable:
        if not name or name in made:
            return made.get(name)
        if name in program.constants:
            return fingerprint(program.constants[name])
        if name in program.weights:
            return taken[name], program.weights[name].shape, program.weights[name].dtype
        return taken[name], fingerprint(program.shapes[name])

    def attributes(node: Node) -> Hashable:
        if any(isinstance(value, Graph) for value in node.attributes.values()):
            return node  # subgraphs capture by name, so such a layer is like no other
        return tuple((key, fingerprint(value)) for key, value in sorted(node.attributes.items()))

    return tuple(
        (node.op, node.domain, attributes(node), tuple(map(describe, node.inputs + node.outputs))) for node in layer
    )


def _links(program: Program, before: Layer, after: Layer) -> list[int | str | None]:
    """For each read of `after`: which value of `before` it is, or its name if it comes from further back."""
    made = {name: index for index, name in enumerate(_made(before))}
    given = (name for name in _taken(after) if name not in program.constants)
    return [None if name in program.weights else made.get(name, name) for name in given]


def _roll(program: Program, layers: list[Layer], rest: Layer, added: dict[str, Weight]) -> Node | None:
    if len(layers) < SHORTEST_RUN:
        return None
    made = _made(layers[0])
    carried, stacked, chosen, stacks = {}, {}, {}, {}
    for names in zip(*map(_taken, layers), strict=True):
        name = names[0]
        if len(set(names)) == 1 or name in program.constants:
            continue
        if name in program.weights:
            parts = [program.weights[name] for name in names]
            if math.prod(parts[0].shape) > STACK_LIMIT:
                if name in layers[0][0].inputs:  # attention under a switch would copy the pool
                    return None
                chosen[name] = names
            else:
                stacked[name] = f"{name}/stack"
                stacks[stacked[name]] = joined(parts, np.stack, 0, (len(parts), *parts[0].shape))
        elif names[1] in made:
            carried[name] = names[1]
        else:
            return None

    # Later nodes may read only what the last turn carries out.
    final = dict(zip(made, _made(layers[-1]), strict=True))
    results = {final[produced]: name for name, produced in carried.items()}
    hidden = {name for layer in layers for name in _made(layer)} - set(results)
    if any(name in hidden for node in rest for name in node.reads):
        return None
    invariant = [name for name in _taken(layers[0]) if name not in stacked and name not in chosen]
    added.update(stacks)
    inputs = dict.fromkeys([*invariant, *stacks, *(name for names in chosen.values() for name in names)])
    repeat = Repeat(layers[0], len(layers), carried, stacked, chosen, tuple(results.values()))
    return replace(layers[0][0], op="Repeat", inputs=tuple(inputs), outputs=tuple(results), attributes={"loop": repeat})


def is_repeat(node: Node) -> bool:
    return node.domain == DOMAIN and node.op == "Repeat"
