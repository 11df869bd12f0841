"""The cache ports of a decoder: which output continues which input, along which axis, in what shape."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from accel.errors import PackageError, UnsupportedError
from accel.package.flow import RECURRENT, Edges, Flow, past_to_present
from accel.package.graph import Dim, Node, Port
from accel.package.roles import is_float, is_integer

_SAME_AXES: Edges = {"Identity": (0,), "Cast": (0,), "Slice": (0,)}
_SCATTERS = ("TensorScatter", "ScatterND", "ScatterElements")


@dataclass(frozen=True)
class CachePort:
    """One cache tensor. `shape` is for one row; on `sequence_axis` it has the fixed capacity, or None if it grows."""

    cell: str
    input: str
    output: str
    dtype: np.dtype
    sequence_axis: int
    shape: tuple[int | None, ...]
    prefix_reusable: bool = True
    evictable: bool = True


@dataclass(frozen=True)
class StatePort:
    """One tensor of recurrent state, which starts as zeros and is replaced on every call. `shape` is for one row."""

    cell: str
    input: str
    output: str
    dtype: np.dtype
    shape: tuple[int, ...]
    prefix_reusable: bool = True


@dataclass(frozen=True)
class Declared:
    """What a manifest or config says about one cache. The graph supplies the rest."""

    cell: str
    output: str
    sequence_axis: int | None = None
    shape: tuple[Dim, ...] | None = None
    capacity: int | None = None
    prefix_reusable: bool = True
    evictable: bool = True
    is_state: bool = False


def check_wiring(flow: Flow) -> None:
    """Refuses a fused attention whose past is an integer input, as when a rewrite has shifted its arguments."""
    for port in filter(is_integer, flow.graph.inputs):
        for node, index in flow.users[port.name]:
            if index in (pasts := past_to_present(node)):
                raise PackageError(
                    f"{flow.graph.source}: {node} is wired wrongly: its input {index} "
                    f"({'past_key' if index == min(pasts) else 'past_value'}) is '{port.name}', "
                    f"which is {port.dtype}{list(port.shape or ())} and not a cache"
                )


def pair_caches(flow: Flow, inputs: Collection[Port], taken: Collection[str]) -> dict[str, Declared]:
    """Pairs each input that could be a cache with the nearest output of its type that is computed from it."""
    free = {port.name: port for port in flow.graph.outputs if port.name not in taken}
    pairs = {}
    for port in inputs:
        rank = len(port.shape or ())
        # Embeddings lead to logits of their own rank, so at rank 3 the graph must be seen to write the input.
        if is_float(port) and (rank > 3 or (rank == 3 and writer(flow, port))):
            continuing = (name for name in flow.descendants(port.name) if name in free and _continues(port, free[name]))
            if output := next(continuing, None):
                pairs[port.name] = Declared(port.name, free.pop(output).name)
    return pairs


def _continues(past: Port, present: Port) -> bool:
    if past.shape is None or present.shape is None:
        return past.dtype == present.dtype
    sizes = zip(past.shape, present.shape, strict=False)
    differing = sum(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    return past.dtype == present.dtype and len(past.shape) == len(present.shape) and differing <= 1


def describe(
    flow: Flow, port: Port, declared: Declared, head_size: Callable[[], int | None], limit: int | None
) -> CachePort | StatePort:
    """`head_size` asks the configs, and `limit` is the capacity of a fixed cache that states none."""
    where = f"{flow.graph.source}: the cache '{port.name}'"
    shape = port.shape or declared.shape
    if port.dtype is None or not shape:
        raise UnsupportedError(f"{where} has no declared type and shape")
    adder = writer(flow, port)
    axis = _sequence_axis(adder, shape) if declared.sequence_axis is None else declared.sequence_axis
    present = next(output.shape for output in flow.graph.outputs if output.name == declared.output)
    stated = [other for other in (shape, present, declared.shape) if other is not None and len(other) == len(shape)]
    sizes = [next((size for size in dims if isinstance(size, int)), None) for dims in zip(*stated, strict=True)]
    # A convolution spelled in primitives appends to its state too, but along the last axis, and cuts it back.
    slides = (
        axis == len(shape) - 1 and isinstance(shape[axis], int) and present is not None and present[1:] == shape[1:]
    )
    if declared.is_state or axis is None or (adder and (adder.op in RECURRENT or (adder.op == "Concat" and slides))):
        if not all(sizes[1:]):
            raise UnsupportedError(f"{where} has neither a sequence axis nor the fixed shape of recurrent state")
        fixed = 1, *filter(None, sizes[1:])
        return StatePort(declared.cell, port.name, declared.output, port.dtype, fixed, declared.prefix_reusable)
    if axis >= len(shape):
        raise UnsupportedError(f"{where} has no axis {axis}")
    sizes[1 if len(shape) == 5 and sizes[0] == 2 else 0] = 1  # the batch, after the axis that stacks key and value
    if adder is not None and past_to_present(adder) and len(shape) == 4:
        sizes[1] = sizes[1] or adder.attributes.get("kv_num_heads") or adder.attributes.get("num_heads")
        sizes[3] = sizes[3] or _head_size(flow, adder)
    if axis != len(shape) - 1 and len(shape) >= 4:
        sizes[-1] = sizes[-1] or head_size()
    capacity = size if isinstance(size := shape[axis], int) and size else None  # 0 is the example past of an export
    if adder is not None and adder.op in _SCATTERS:
        capacity = capacity or declared.capacity or limit
        if capacity is None:
            raise UnsupportedError(f"{where} is written in place, and nothing gives its capacity")
    for index, size in enumerate(sizes):
        if index != axis and not isinstance(size, int):
            raise UnsupportedError(f"{where}: neither the graph nor a config gives the size of axis {index}")
    sizes[axis] = capacity
    reuse = declared.prefix_reusable, declared.evictable
    return CachePort(declared.cell, port.name, declared.output, port.dtype, axis, tuple(sizes), *reuse)


def writer(flow: Flow, port: Port) -> Node | None:
    """The node that adds the new tokens to a cache."""
    for node, index in flow.uses(port.name, _SAME_AXES):
        appends = index in past_to_present(node) or node.op == "Concat" or (node.op in RECURRENT and index == 3)
        if appends or (node.op in _SCATTERS and index == 0):
            return node
    return None


def _sequence_axis(writer: Node | None, shape: tuple[Dim, ...]) -> int | None:
    if writer is not None and past_to_present(writer):
        return len(shape) - 2
    if writer is not None and writer.op not in ("ScatterND", *RECURRENT):
        axis = writer.attributes.get("axis", -2 if writer.op == "TensorScatter" else 0)
        return axis % len(shape) if isinstance(axis, int) else None
    free = [axis for axis, size in enumerate(shape) if not (isinstance(size, int) and size)]
    return free[-1] if len(free) in (1, 2) and free[-1] > 0 else None


def _head_size(flow: Flow, attention: Node) -> int | None:
    """From the width of the query, which holds the keys and values too when no key is given."""
    attributes, width = attention.attributes, flow.width(attention.inputs[0])
    heads, kv_heads = attributes.get("num_heads", attributes.get("q_num_heads")), attributes.get("kv_num_heads", 0)
    if not (width and isinstance(heads, int) and isinstance(kv_heads, int)):
        return None
    heads += 0 if attention.inputs[1] else 2 * kv_heads
    return width // heads if heads > 0 and width % heads == 0 else None
