"""Shows that a node treats the tokens of a chunk alike and apart, by following the token axis through its jaxpr.

A tensor's token axis is given as a stride: flat element i belongs to token (i // stride) % CHUNK. That survives any
reshape, also one that merges the axis with heads. None stands for a tensor that is the same for every token.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

CHUNK = 3

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp convert_element_type copy copy_p cos
    cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul
    ne neg not or pow reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)


class Mixes(Exception):
    """The primitive named by the message reduces, scans or indexes the token axis, or is not known to spare it."""


def follow(jaxpr: Any, strides: Sequence[int | None], tokens: int = CHUNK) -> list[int | None]:
    """The token strides of a jaxpr's outputs, given those of its inputs."""
    found = {id(var): stride for var, stride in zip(jaxpr.invars, strides, strict=True)}
    for equation in jaxpr.eqns:
        inputs = [found.get(id(var)) for var in equation.invars]
        if any(inputs):
            found.update(zip(map(id, equation.outvars), _equation(equation, inputs, tokens), strict=True))
    return [found.get(id(var)) for var in jaxpr.outvars]


def across(axis: int, shapes: Sequence[tuple[int, ...]], strides: Sequence[int | None], result: tuple[int, ...]) -> int:
    """The token stride of an operator that moves elements along `axis` alone, and keeps their other coordinates."""
    places = {token_place("scatter", shape, stride) for shape, stride in zip(shapes, strides, strict=True) if stride}
    (token_axis, within), *others = places
    if others or token_axis == axis % len(result) or any(shape[token_axis] != result[token_axis] for shape in shapes):
        raise Mixes("scatter")
    return within * math.prod(result[token_axis + 1 :])


def _equation(equation: Any, strides: list[int | None], tokens: int) -> list[int | None]:
    name, params = equation.primitive.name, equation.params
    if name in ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call"):
        inner = params.get("jaxpr") or params["call_jaxpr"]
        return follow(getattr(inner, "jaxpr", inner), strides, tokens)
    if name in ("reshape", "squeeze", "expand_dims") and (name != "reshape" or params.get("dimensions") is None):
        return strides[:1]

    shapes = [var.aval.shape for var in equation.invars]
    places = [
        stride and token_place(name, shape, stride, tokens) for shape, stride in zip(shapes, strides, strict=True)
    ]
    axes = [place[0] if place else None for place in places]
    within = {place[1] for place in places if place}
    axis = _result_axis(name, params, shapes, axes, equation.outvars[0].aval.shape)
    if axis is None or len(within) > 1:
        raise Mixes(name)
    return [min(within) * math.prod(var.aval.shape[axis + 1 :]) for var in equation.outvars]


def token_place(name: str, shape: tuple[int, ...], stride: int, tokens: int = CHUNK) -> tuple[int, int]:
    """The axis that holds the tokens, and their stride along it."""
    for axis in range(len(shape)):
        inner = math.prod(shape[axis + 1 :])
        if inner and stride % inner == 0 and shape[axis] % (stride // inner * tokens) == 0:
            return axis, stride // inner
    raise Mixes(name)


def _without(axis: int, removed: Sequence[int]) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def _result_axis(
    name: str, params: dict[str, Any], shapes: list[tuple[int, ...]], axes: list[int | None], result: tuple[int, ...]
) -> int | None:
    if name == "dot_general":
        return _dot_axis(params["dimension_numbers"], shapes, axes)
    if name == "gather":
        return _gather_axis(params["dimension_numbers"], params["slice_sizes"], shapes, axes, len(result))
    axis, *others = {axis for axis in axes if axis is not None}
    if others:
        return None
    if name in ELEMENTWISE or name == "tile":  # copies of the whole axis keep each token's stride
        return axis
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name == "transpose":
        return params["permutation"].index(axis)
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return _without(axis, params["axes"])
    if name == "unstack":
        return _without(axis, [params["axis"]])
    if name == "stack":
        return axis + (params["axis"] <= axis)
    if name.startswith("cum") or name in ("sort", "top_k"):
        return None if params.get("axis", params.get("dimension", -1)) % len(result) == axis else axis
    if name == "rev":
        return None if axis in params["dimensions"] else axis
    if name == "pad":
        return None if any(params["padding_config"][axis]) else axis
    if name in ("slice", "split", "concatenate"):
        whole = all(shape[axis] == result[axis] for shape, at in zip(shapes, axes, strict=True) if at is not None)
        return axis if whole else None
    return None


def _dot_axis(numbers: Any, shapes: list[tuple[int, ...]], axes: list[int | None]) -> int | None:
    contracted, batched = numbers
    found, first_free = set(), len(batched[0])
    for shape, axis, contract, batch in zip(shapes, axes, contracted, batched, strict=True):
        if axis in batch:
            found.add(batch.index(axis))
        elif axis is not None:
            free = _without(axis, [*contract, *batch])
            found.add(None if free is None else first_free + free)
        first_free += len(shape) - len(contract) - len(batch)
    return found.pop() if len(found) == 1 else None


def _gather_axis(
    numbers: Any, sizes: tuple[int, ...], shapes: list[tuple[int, ...]], axes: list[int | None], rank: int
) -> int | None:
    data, index = axes
    pairs = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    if data in pairs and index in (None, pairs[data]):
        data, index = None, pairs[data]
    batch = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    if data is None:
        return batch[index] if index is not None and index < len(batch) else None
    kept = _without(data, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    return numbers.offset_dims[kept] if index is None and kept is not None and sizes[data] == shapes[0][data] else None
