"""Sequences, which are Python lists of a length known while tracing, and optionals, which are a value or None."""

import numpy as np

from accel.package.graph import Graph, Port
from accel.tracer.errors import OutOfRange
from accel.tracer.ops.control import Scope, call
from accel.tracer.ops.layout import Concat, split_sizes
from accel.tracer.registry import operator
from accel.tracer.values import Array, Static, Value, ints, namespace


def _position(position: np.ndarray, length: int, *, end: bool = False) -> int:
    index = int(position.item())
    if not -length <= index < length + end:
        raise OutOfRange(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@operator(numpy=True)
def SequenceEmpty(*, dtype: int = 1) -> list[Array]:
    return []


@operator(numpy=True)
def SequenceConstruct(*inputs: Array) -> list[Array]:
    return list(inputs)


@operator(numpy=True)
def SequenceLength(sequence: list[Array]) -> np.ndarray:
    return np.asarray(len(sequence), np.int64)


@operator(numpy=True)
def SequenceAt(sequence: list[Array], position: Static) -> Array:
    return sequence[_position(position, len(sequence))]


@operator(numpy=True)
def SequenceInsert(sequence: list[Array], tensor: Array, position: Static | None = None) -> list[Array]:
    index = len(sequence) if position is None else _position(position, len(sequence), end=True)
    return [*sequence[:index], tensor, *sequence[index:]]


@operator(numpy=True)
def SequenceErase(sequence: list[Array], position: Static | None = None) -> list[Array]:
    index = _position(np.asarray(-1) if position is None else position, len(sequence))
    return [*sequence[:index], *sequence[index + 1 :]]


@operator(numpy=True)
def SplitToSequence(x: Array, split: Static | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    if split is not None and split.ndim:
        return split_sizes(x, ints(split), axis)
    size, chunk = x.shape[axis], 1 if split is None else int(split)
    parts = split_sizes(x, [min(chunk, size - start) for start in range(0, size, chunk)], axis)
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else parts


@operator(numpy=True)
def ConcatFromSequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not sequence:
        raise ValueError("the sequence is empty")
    return namespace(sequence).stack(sequence, axis) if new_axis else Concat(*sequence, axis=axis)


@operator(numpy=True)
def SequenceMap(sequence: list[Array], *others: Value, body: Graph, scope: Scope) -> tuple[list[Array], ...]:
    columns = [other if isinstance(other, list | tuple) else [other] * len(sequence) for other in others]
    rows = [call(body, arguments, scope) for arguments in zip(sequence, *columns, strict=True)]
    return tuple([row[i] for row in rows] for i in range(len(body.outputs)))


@operator(numpy=True)
def Optional(value: Value = None, *, type: Port | None = None) -> Value:
    return value


@operator(numpy=True)
def OptionalHasElement(value: Value = None) -> np.ndarray:
    return np.asarray(value is not None)


@operator(numpy=True)
def OptionalGetElement(value: Value) -> Value:
    if value is None:
        raise ValueError("the optional is empty")
    return value
