"""Rolls runs of identical layers into loops, so that XLA compiles a layer once and not once for each.

Only for a CPU, where a loop costs nothing to run. On a GPU each turn would wait for the host.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise, zip_longest

import numpy as np

from accel.errors import RequestError
from accel.model.nodes import REPEAT, is_attention, is_recurrent, make_node
from accel.model.probe.values import fingerprint
from accel.model.program import Program
from accel.model.weights import Weight, joined
from accel.package.graph import Graph, Node

SHORTEST_RUN = 3  # attention calls; with fewer, no second layer shows what is carried
STACK_LIMIT = 1 << 14  # elements; slicing a larger weight out of a stack would copy it on every step

Layer = tuple[Node, ...]  # from one attention call up to the next


@dataclass(frozen=True)
class Repeat:
    """`count` attention calls and the layers between them, written under the names of the first.

    The last turn stops after its attention: what follows a model's last attention is needed for few of the rows.
    """

    body: Layer
    count: int
    carried: dict[str, str]  # a value that the body reads -> the value of the turn before that takes its place
    stacked: dict[str, str]  # a small weight -> the stack of it over the layers
    members: dict[str, tuple[str, ...]]  # a stack -> the weights in it
    chosen: dict[str, tuple[str, ...]]  # a large weight -> its counterpart in each layer
    results: tuple[str, ...]  # the node's outputs: keys of `carried`, and the attention's output


def roll_layers(program: Program) -> Program:
    starts = [index for index, node in enumerate(program.nodes) if is_attention(node)]
    if not starts:
        return program
    layers = [program.nodes[start:end] for start, end in pairwise([*starts, len(program.nodes)])]
    forms = [_form(program, layer) for layer in layers]
    nodes: list[Node] = list(program.nodes[: starts[0]])
    added: dict[str, Weight] = {}
    first = 0
    while first < len(layers):
        # The run is the whole layers from `first` to `last`, and the attention that begins `last`.
        rolled, last = None, first
        while last + 1 < len(layers) and forms[last] == forms[first] and forms[last + 1][0] == forms[first][0]:
            last += 1
        while last - first + 1 >= SHORTEST_RUN and not rolled:
            rest = program.nodes[starts[last] + 1 :]
            rolled = _roll(program, [*layers[first:last], layers[last][:1]], rest, added)
            last -= not rolled
        nodes += [rolled, *layers[last][1:]] if rolled else layers[first]
        first = last + 1 if rolled else first + 1
    return program.rewritten(nodes, added)


def unstacked(program: Program, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Arrays for weights of a rolled `program`, under the names that those had before it was rolled."""
    loops = [node.attributes["loop"] for node in program.nodes if node.kind == REPEAT]
    members = {stack: names for loop in loops for stack, names in loop.members.items()}
    found: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        for member, part in zip(members[name], array, strict=True) if name in members else [(name, array)]:
            if member in found and not np.array_equal(found[member], part):
                raise RequestError(f"layers share the weight '{member}', and were given different values for it")
            found[member] = part
    return found


def _made(layer: Layer) -> list[str]:
    return [name for node in layer for name in node.outputs if name]


def _taken(layer: Layer) -> list[str]:
    """What a layer reads from outside, once for each use."""
    made = set(_made(layer))
    return [name for node in layer for name in node.inputs if name and name not in made]


def _form(program: Program, layer: Layer) -> list[Hashable]:
    """Node by node, equal for layers that differ only in their weights and in what they are given."""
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

    return [(n.op, n.domain, attributes(n), tuple(map(describe, n.inputs + n.outputs))) for n in layer]


def _roll(program: Program, layers: list[Layer], rest: Layer, added: dict[str, Weight]) -> Node | None:
    """One node for `layers`, of which the last is an attention call alone. None if they are not wired alike."""
    body, made = layers[0], [_made(layer) for layer in layers]
    stacked: dict[str, str] = {}
    carried, chosen, stacks, members = {}, {}, {}, {}
    results = {made[-1][0]: made[0][0]}
    beside_states = {name for node in filter(is_recurrent, body) for name in node.inputs}  # a switch would copy those
    for uses in zip_longest(*map(_taken, layers)):
        name, *later = names = tuple(filter(None, uses))
        if name in program.constants or (name in program.weights and len(set(names)) == 1):
            continue
        if name in program.weights:
            parts = [program.weights[name] for name in names]
            if math.prod(parts[0].shape) <= STACK_LIMIT or name in beside_states:
                if stacked.setdefault(name, stack := f"{name}/stack{len(parts)}") != stack:
                    return None
                stacks[stacked[name]] = joined("stack", parts, (len(parts), *parts[0].shape))
                members[stack] = names
            elif name in body[0].inputs:  # attention under a switch would copy the pool
                return None
            else:
                chosen[name] = names
        elif set(later) - {name}:
            index = made[0].index(later[0]) if later[0] in made[0] else None
            if index is None or later != [outputs[index] for outputs in made[: len(later)]]:
                return None
            carried[name], results[made[-2][index]] = later[0], name

    # Later nodes may read only what the loop carries out.
    read_later = {*program.outputs, *(name for node in rest for name in node.reads)}
    if read_later.intersection(name for outputs in made for name in outputs) - set(results):
        return None
    added.update(stacks)
    invariant = [name for name in _taken(body) if name not in stacked and name not in chosen]
    inputs = dict.fromkeys([*invariant, *stacks, *(name for names in chosen.values() for name in names)])
    repeat = Repeat(body, len(layers), carried, stacked, members, chosen, tuple(results.values()))
    return make_node(REPEAT, body[0].name, tuple(inputs), tuple(results), loop=repeat)
