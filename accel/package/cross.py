"""Gives the decoder of an encoder-decoder one form: its cross keys and values are inputs, which the encoder makes.

Exporters project them in the encoder, in the decoder's first call, or in every call. The last two are moved.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Set
from dataclasses import replace
from typing import NamedTuple

from accel.errors import UnsupportedError
from accel.package import caches, roles
from accel.package.caches import CachePort
from accel.package.encoder import Encoder, feeding_component, memory_encoder
from accel.package.flow import Edges, Flow
from accel.package.forms import with_float_activations
from accel.package.graph import Graph, Node, Port
from accel.package.package import Package
from accel.package.splice import joined

_RETYPED: Edges = {"Identity": (0,), "Cast": (0,)}
_PRODUCTS = frozenset({"MatMul", "MatMulNBits"})
_PROJECTING = frozenset({*_PRODUCTS, *_RETYPED, "Add", "Mul", "Div"})
_TENSE = re.compile("past_key_values|present_key_values|past|present")


class Crossed(NamedTuple):
    graph: Graph  # the decoder
    memory: tuple[CachePort, ...] = ()  # each port's `output` is the encoder's
    mask: str | None = None
    encoder: Encoder | None = None


def memory_ports(flow: Flow) -> list[Port]:
    """The inputs that a graph only attends to: keys and values that it never writes, or states that it projects."""

    def is_projected(port: Port) -> bool:
        readers = {node.op for node, _ in flow.uses(port.name, _RETYPED)} - {*_RETYPED, "Shape"}
        return readers <= _PRODUCTS and (bool(readers) or "embed" not in port.name)

    floats = [port for port in flow.graph.inputs if roles.is_float(port) and caches.writer(flow, port) is None]
    ranked = [(len(port.shape or ()), port) for port in floats]
    return [port for rank, port in ranked if rank == 4 or (rank == 3 and is_projected(port))]


def with_memory(package: Package, component: str, graph: Graph, first_call: Graph | None, own: Set[str]) -> Crossed:
    """`graph` is a decoder with a past, and `first_call` the same without one, if it was merged in.

    Its inputs in `own` are no memory, however it spells their update.
    """
    flow = Flow(graph)
    ports = [port for port in memory_ports(flow) if port.name not in own]
    named, fed = feeding_component(package, component, tuple(port.name for port in ports))
    if not ports or (named is None and "encoder" not in package.companions):
        if any("encoder" in port.name or "cross" in port.name for port in ports) and not package.has_loop:
            raise UnsupportedError(f"{graph.source} attends to an encoder, and {package.root} has none beside it")
        return Crossed(graph)
    encoder = with_float_activations(package.companion("encoder") if named is None else package.graph(named))
    if first_call is None and "first_call" in package.companions:
        first_call = package.companion("first_call")
    mask = _memory_mask(graph, ports)
    feeds = tuple(filter(None, [*(port.name for port in ports), mask]))

    read = [port for port in ports if flow.users[port.name]]
    given = [port for port in read if len(port.shape or ()) == 4]
    made = {port.name: fed.get(port.name) or _namesake(port, encoder.outputs) for port in given}
    if given and all(made.values()):
        memory = [_cache_port(package, port, made[port.name] or "") for port in given]
    elif given and first_call is not None:
        first_call = with_float_activations(first_call)
        hidden = _hidden_states(memory_ports(Flow(first_call)), first_call)
        moved = _projecting(first_call, hidden)
        sources = {port.name: _before_heads(first_call, port, moved) for port in given}
        memory = [_cache_port(package, port, sources[port.name]) for port in given]
        encoder = _with_projections(encoder, first_call, memory, hidden, fed)
    elif given:
        raise UnsupportedError(f"{graph.source}: no output of {encoder.source} is the input '{given[0].name}'")
    else:
        hidden = _hidden_states(read, graph)
        graph, memory = _hoisted(flow, hidden)
        encoder = _with_projections(encoder, flow.graph, memory, hidden, fed)

    known = {port.input for port in memory}
    memory += [_cache_port(package, port, "") for port in read if port.name not in known]  # for their shapes alone
    unread = {port.name for port in ports} - {port.input for port in memory}
    graph = replace(graph, inputs=tuple(port for port in graph.inputs if port.name not in unread))
    encoder = encoder.pruned(dict.fromkeys(port.output for port in memory if port.output))
    return Crossed(graph, tuple(memory), mask, memory_encoder(package, named, encoder, feeds, _fixed_rows(encoder)))


def _fixed_rows(encoder: Graph) -> int | None:
    lengths = (port.shape[-2] for port in encoder.outputs if port.shape and len(port.shape) > 2)
    return next((length for length in lengths if isinstance(length, int)), None)


def _memory_mask(graph: Graph, ports: list[Port]) -> str | None:
    """The mask that is as long as the memory, by the name of its axis or else by its own."""
    lengths = {port.shape[-2] for port in ports if port.shape and isinstance(port.shape[-2], str)}
    masks = [port for port in graph.inputs if not roles.is_float(port) and len(port.shape or ()) == 2]
    named = [port for port in masks if "encoder" in port.name and "mask" in port.name]
    found = named or [port for port in masks if port.shape and port.shape[1] in lengths and "mask" in port.name]
    return found[0].name if len(found) == 1 else None


def _namesake(port: Port, outputs: Iterable[Port]) -> str | None:
    """The output that is the present of a past. Nothing but their names ties the two."""
    return next((output.name for output in outputs if _TENSE.sub("", output.name) == _TENSE.sub("", port.name)), None)


def _hidden_states(ports: list[Port], graph: Graph) -> Port:
    found = [port for port in ports if len(port.shape or ()) == 3]
    if len(found) != 1:
        raise UnsupportedError(f"{graph.source} has {len(found)} inputs that could be an encoder's states, not one")
    return found[0]


def _cache_port(package: Package, port: Port, output: str) -> CachePort:
    assert port.shape is not None and port.dtype is not None
    sizes = [size if isinstance(size, int) and size else None for size in port.shape]
    sizes[0], axis = 1, len(sizes) - 2
    sizes[-1] = sizes[-1] or (package.configs.head_size() if output else 1)
    if not all(size for index, size in enumerate(sizes) if index != axis):
        raise UnsupportedError(f"{package.root}: neither the graph nor a config gives the shape of '{port.name}'")
    return CachePort(port.name, port.name, output, port.dtype, axis, tuple(sizes))


def _projecting(graph: Graph, hidden: Port) -> dict[str, Node]:
    """The values that are computed from each row of `hidden` and from weights, with the node of each."""
    constant = set(graph.initializers)
    found: dict[str, Node] = {}
    for node in graph.nodes:
        varying = [name for name in node.reads if name not in constant]
        if not varying:
            constant.update(node.outputs)
            continue
        by_rows = node.op in _PROJECTING and (node.op not in _PRODUCTS or node.inputs[0] == varying[0])
        if by_rows and len(varying) == 1 and (varying[0] == hidden.name or varying[0] in found):
            found[node.outputs[0]] = node
    return found


def _before_heads(first_call: Graph, port: Port, projected: dict[str, Node]) -> str:
    """The (batch, rows, channels) projection that the first call splits into heads, and returns for `port`."""
    producers = Flow(first_call).producer
    name, steps = _namesake(port, first_call.outputs), []
    while name not in projected and (node := producers.get(name or "")) is not None and node.inputs:
        steps += [(node.op, node.attributes.get("perm"))] if node.op not in _RETYPED else []
        name = node.inputs[0]
    if name not in projected or steps != [("Transpose", (0, 2, 1, 3)), ("Reshape", None)]:
        raise UnsupportedError(f"{first_call.source}: '{port.name}' is not a projection of the encoder's states")
    return name


def _hoisted(flow: Flow, hidden: Port) -> tuple[Graph, list[CachePort]]:
    """The decoder without its projections of `hidden`, and the inputs that take their place."""
    graph = flow.graph
    projected = _projecting(graph, hidden)
    moved = set(projected.values())
    results = [name for name in projected if any(node not in moved for node, _ in flow.users[name])]
    assert hidden.dtype is not None
    memory = []
    for name in results:
        if (width := flow.width(name)) is None:
            raise UnsupportedError(f"{graph.source}: the width of '{name}', a projection of the encoder, is unknown")
        memory.append(CachePort(name, name, name, hidden.dtype, 1, (1, None, width)))
    inputs = (*graph.inputs, *(Port(port.input, port.dtype, port.shape) for port in memory))
    outputs = [port.name for port in graph.outputs if port.name not in projected]
    decoder = replace(graph, nodes=tuple(node for node in graph.nodes if node not in moved), inputs=inputs)
    return replace(decoder.pruned(outputs), inputs=inputs), memory


def _with_projections(
    encoder: Graph, decoder: Graph, memory: list[CachePort], hidden: Port, fed: dict[str, str]
) -> Graph:
    """`encoder`, followed by the nodes of `decoder` that make `memory` from its states."""
    widths = {port: math.prod(filter(None, port.shape)) // (port.shape[port.sequence_axis] or 1) for port in memory}
    rows = _fixed_rows(encoder) or "rows"
    ports = tuple(Port(port.output, port.dtype, ("batch", rows, width)) for port, width in widths.items())
    projections = replace(decoder.pruned(port.name for port in ports), outputs=ports)
    states = [port.name for port in encoder.outputs if roles.is_embedding(port)]
    if hidden.name not in fed and not states:
        raise UnsupportedError(f"{encoder.source} has no output that could be '{hidden.name}'")
    whole = joined(encoder, projections, {hidden.name: fed.get(hidden.name) or states[0]}, {}, "encoder/")
    return replace(whole, source=encoder.source, files=(*encoder.files, *projections.files))
