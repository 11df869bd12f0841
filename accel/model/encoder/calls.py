"""Deals items into device calls: texts end to end in a budget of rows, and other items by their shapes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from accel.model.encoder.ports import Inputs
from accel.model.ops.encoding import STARTS
from accel.tracer.values import narrow

CPU_BUDGETS, GPU_BUDGETS = (64, 512, 2048), (256, 2048, 16384)  # rows of a packed call
ROWS_FOR_A_TEXT = 4  # so many of a budget's rows allow one more text
CALL_TOKENS = 2048  # of padded texts in one call
CPU_ELEMENTS, GPU_ELEMENTS = 1 << 18, 1 << 22  # of the largest input of other items in one call
BATCH_SIZES = 64, 16, 4, 1


class Frozen(NamedTuple):
    """An array that can be part of a key."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes  # its elements, or the one that they all equal

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> Frozen:
        is_uniform = array.size and (array == array.flat[0]).all()
        return cls(name, array.dtype, array.shape, (array.flat[:1] if is_uniform else array).tobytes())

    def array(self) -> np.ndarray:
        elements = np.frombuffer(self.data, self.dtype)
        return np.broadcast_to(elements, (math.prod(self.shape),)).reshape(self.shape)


class Form(NamedTuple):
    """What the program of an item that is not packed depends on."""

    shapes: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]  # of its run-time inputs
    known: tuple[Frozen, ...]  # the values that decide shapes, and the masks that hide nothing

    @classmethod
    def of(cls, inputs: Inputs, known: Inputs) -> Form:
        shapes = tuple((name, array.dtype, array.shape) for name, array in inputs.items() if name not in known)
        return cls(shapes, tuple(Frozen.of(name, array) for name, array in known.items()))


class Call(NamedTuple):
    """The items that one device call encodes."""

    form: Form | None  # None for packed texts
    size: int  # their budget of rows, or the number of other items
    arrays: dict[str, np.ndarray]  # the program's inputs, with a leading axis of that size
    indices: list[int]  # of the items
    lengths: np.ndarray  # their tokens, where they are packed or padded; else zeros


class Member(NamedTuple):
    number: int  # among the items
    length: int
    inputs: Inputs


def packed_calls(texts: Sequence[Member], names: Sequence[str], budgets: Sequence[int]) -> Iterator[Call]:
    """Fills the largest budget with texts in their order, and takes the smallest that holds each call."""
    start = rows = 0
    for index, text in enumerate(texts):
        if rows + text.length > budgets[-1] or index - start == budgets[-1] // ROWS_FOR_A_TEXT:
            yield _packed_call(texts[start:index], names, budgets)
            start, rows = index, 0
        rows += text.length
    if texts:
        yield _packed_call(texts[start:], names, budgets)


def _packed_call(texts: Sequence[Member], names: Sequence[str], budgets: Sequence[int]) -> Call:
    lengths = np.array([text.length for text in texts])
    ends = np.cumsum(lengths)
    size = next(budget for budget in budgets if budget >= max(ends[-1], len(texts) * ROWS_FOR_A_TEXT))
    arrays: dict[str, np.ndarray] = {name: np.zeros((size, 1, 1), np.int32) for name in names}
    for name in names:
        arrays[name][: ends[-1], 0] = np.concatenate([text.inputs[name] for text in texts], axis=1).T
    arrays[STARTS] = np.full(size // ROWS_FOR_A_TEXT + 1, ends[-1], np.int32)
    arrays[STARTS][: len(texts)] = ends - lengths
    return Call(None, size, arrays, [text.number for text in texts], lengths)


def stacked_calls(items: Sequence[tuple[Form, Member]], elements: int) -> Iterator[Call]:
    """Stacks the items of each form, in batches of a few sizes whose largest input has at most `elements`."""
    groups: Mapping[Form, list[Member]] = defaultdict(list)
    for form, member in items:
        groups[form].append(member)
    for form, members in groups.items():
        largest = max((math.prod(shape) for _, _, shape in form.shapes), default=elements)
        while members:
            size = next(size for size in BATCH_SIZES if size == 1 or size <= min(len(members), elements // largest))
            batch, members = members[:size], members[size:]
            arrays: Any = {name: narrow(np.stack([x.inputs[name] for x in batch])) for name, _, _ in form.shapes}
            yield Call(form, size, arrays, [x.number for x in batch], np.array([x.length for x in batch]))
