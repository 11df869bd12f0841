"""Gives each input of a workflow its tensor: the caller's, or the manifest's default."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from accel.errors import RequestError
from accel.package.manifest import Contract, Manifest, Workflow

MAX_DEFAULT_ELEMENTS = 1 << 26

Symbols = dict[str, tuple[int, str]]  # the size of each symbol, and the input that set it


def bind_inputs(
    manifest: Manifest, supplied: Mapping[str, ArrayLike | bytes], *, eos_token_ids: Sequence[int] | None = None
) -> dict[str, np.ndarray]:
    """The value of every input and `present_as` flag. An optional input that has no value is left out.

    A key of `supplied` is an input's name, its `source.name` or its role. A scalar fills the input's whole shape.
    The EOS roles default to `eos_token_ids`, or else to the manifest's special tokens.
    """
    workflow = manifest.workflow
    given = {
        name: _converted(name, value, workflow.inputs[name].contract)
        for name, value in _by_input(workflow, supplied).items()
    }
    bound = {name: array for name, array in given.items() if array.ndim or not workflow.inputs[name].contract.rank}
    symbols: Symbols = {}
    for name, array in bound.items():
        _unify(name, array.shape, workflow.inputs[name].contract, symbols, _moving_symbols(workflow))
    eos = manifest.special_tokens.eos_token_id if eos_token_ids is None else tuple(eos_token_ids)
    defaults = {name: declared.default for name, declared in workflow.inputs.items() if declared.default is not None}
    pending: dict[str, Any] = defaults | {name: array for name, array in given.items() if name not in bound}
    eos_inputs = workflow.inputs_with_role("eos_token_ids")
    for name in eos_inputs:
        if name not in given and (eos or eos_token_ids is not None):
            bound[name] = _for_each_row(name, eos or (-1,), workflow.inputs[name].contract, symbols)
    for name in workflow.inputs_with_role("eos_token_lengths"):
        if name not in given and eos_inputs and eos_inputs[0] in given.keys() | bound.keys():
            pending[name] = np.atleast_1d(given[eos_inputs[0]]).shape[-1] if eos_inputs[0] in given else len(eos)
    for name, declared in workflow.inputs.items():
        if name not in bound and name in pending:
            bound[name] = filled(name, pending[name], declared.contract, symbols)
        if declared.present_as is not None:
            bound[declared.present_as] = np.asarray(name in bound)
    if missing := [name for name, declared in workflow.inputs.items() if declared.required and name not in bound]:
        described = (f"'{name}' ({_describe(workflow.inputs[name].contract)})" for name in missing)
        raise RequestError(f"{manifest.source} needs a value for {', '.join(described)}")
    return bound


def filled(name: str, value: Any, contract: Contract, symbols: Symbols) -> np.ndarray:
    """A default in its contract's shape. A scalar fills it and a list gives every element; a free size is 1."""
    array = _converted(name, value, contract)
    if contract.shape is None:
        return array
    sizes = _sizes(contract, symbols)
    free = [axis for axis, size in enumerate(sizes) if size is None]
    shape = [1 if size is None else size for size in sizes]
    if array.ndim and free and math.prod(shape):
        shape[free[-1]] = array.size // math.prod(shape)
    if array.ndim and array.size != math.prod(shape):
        raise RequestError(f"the default of '{name}' has {array.size} elements, and its shape is {shape}")
    return array.reshape(shape) if array.ndim else _repeated(name, array, shape)


def _repeated(name: str, array: np.ndarray, shape: list[int]) -> np.ndarray:
    if math.prod(size or 1 for size in shape) > MAX_DEFAULT_ELEMENTS:
        raise RequestError(f"the default of '{name}' has the shape {shape}, over {MAX_DEFAULT_ELEMENTS:,} elements")
    return np.full(shape, array, array.dtype)


def _by_input(workflow: Workflow, supplied: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value in supplied.items():
        aliased = [name for name, other in workflow.inputs.items() if key in (other.source.name, other.role.role)]
        if key not in workflow.inputs and not aliased:
            raise RequestError(f"the workflow has no input '{key}'; its inputs are: {', '.join(workflow.inputs)}")
        for name in [key] if key in workflow.inputs else aliased:
            if name in keys:
                raise RequestError(f"the input '{name}' is given twice, as '{keys[name]}' and as '{key}'")
            values[name], keys[name] = value, key
    return values


def _converted(name: str, value: Any, contract: Contract) -> np.ndarray:
    """`value` in the contract's dtype. Floats may round; nothing else may change."""
    dtype = contract.numpy_dtype
    try:
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    except (ValueError, TypeError):
        raise RequestError(f"the input '{name}' is not a rectangular array; pad its rows to one length") from None
    if array.dtype == dtype or array.size == 0:
        return array.astype(dtype, copy=False)
    if _kind(array.dtype) not in {"float": ("float", "integer")}.get(_kind(dtype), (_kind(dtype),)):
        raise RequestError(f"the input '{name}' must be {contract.dtype}, not {array.dtype}")
    if _kind(dtype) == "integer":
        for extreme in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise RequestError(f"the input '{name}' holds {extreme}, which does not fit {contract.dtype}")
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype)
    except FloatingPointError:
        raise RequestError(f"the input '{name}' holds a value that does not fit {contract.dtype}") from None


def _kind(dtype: np.dtype) -> str:
    return "float" if "float" in dtype.name else "integer" if dtype.kind in "iu" else dtype.name


def _moving_symbols(workflow: Workflow) -> set[str]:
    """Symbols that stand for a length that changes as state grows, and so tie no two inputs together."""
    moving: set[str] = set()
    for cell in workflow.state.values():
        group, shape = workflow.groups.get(cell.service_group or ""), cell.contract.shape or ()
        axes = {cell.recurrence.axis, group.sequence_axis if group and group.update.kind == "append" else None}
        moving.update(size for axis, size in enumerate(shape) if axis in axes and isinstance(size, str))
    return moving


def _unify(name: str, shape: tuple[int, ...], contract: Contract, symbols: Symbols, moving: Iterable[str] = ()) -> None:
    if contract.shape is None:
        return
    pairs = list(zip(contract.shape, shape, strict=False))
    if len(shape) != contract.rank or any(isinstance(wanted, int) and wanted != size for wanted, size in pairs):
        raise RequestError(f"the input '{name}' has the shape {list(shape)}, and must be {_describe(contract)}")
    for symbol, size in pairs:
        if isinstance(symbol, str):
            known, origin = symbols.setdefault(symbol, (size, name))
            if known != size and symbol not in moving:
                raise RequestError(f"'{symbol}' is {size} in the input '{name}', but {known} in '{origin}'")


def _for_each_row(name: str, ids: Sequence[int], contract: Contract, symbols: Symbols) -> np.ndarray:
    rows = [1 if size is None else size for size in _sizes(contract, symbols)[:-1]]
    array = _repeated(name, _converted(name, ids, contract), [*rows, len(ids)])
    _unify(name, array.shape, contract, symbols)
    return array


def _sizes(contract: Contract, symbols: Symbols) -> list[int | None]:
    return [symbols.get(size, (None,))[0] if isinstance(size, str) else size for size in contract.shape or ()]


def _describe(contract: Contract) -> str:
    sizes = ("?" if size is None else str(size) for size in contract.shape or ())
    return contract.dtype if contract.shape is None else f"{contract.dtype}[{', '.join(sizes)}]"
