"""Runs a kernel's own source on the CPU, in place on XLA's buffers, through Triton's interpreter.

The stock interpreter wants torch, gets bfloat16 and fp8 wrong, and checks no address. Here every load and store is
checked for bounds, for writes to inputs and for races, and whatever a GPU leaves undefined is filled with NaN.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import DTypeLike
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from accel_kernels.calls import Launch

LOCK = threading.RLock()  # interpreting patches `triton.language` for the whole process, so compiling has to wait

_FLOATS = {
    "fp64": np.dtype(np.float64),
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(jnp.bfloat16),
    "fp8e4nv": np.dtype(jnp.float8_e4m3fn),
    "fp8e5": np.dtype(jnp.float8_e5m2),
}
_TYPES = _FLOATS | {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
_NAMES = {dtype: name for name, dtype in _TYPES.items()} | {np.dtype(bool): "i1"}


def triton_type(dtype: DTypeLike) -> str:
    """The name of `dtype` in a Triton signature."""
    if np.dtype(dtype) not in _NAMES:
        raise TypeError(f"Triton has no type for {np.dtype(dtype)}")
    return _NAMES[np.dtype(dtype)]


def run(call: Launch, operands: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]) -> Sequence[jax.Array]:
    """The results of `call`, computed by a host callback."""

    def callback(_: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        written = dict(zip([*dict(call.fresh), *call.in_place], outputs, strict=True))
        buffers = dict(zip(call.operands, inputs, strict=True)) | written
        memory = {name: _Buffer(name, np.asarray(buffer), name in written) for name, buffer in buffers.items()}
        for name, _shape in call.fresh:
            memory[name].data[:] = 0xFF  # NaN in every float type
        _execute(call, memory)

    return buffer_callback(callback, list(results), input_output_aliases=call.aliases)(*operands)


class _Marks:
    """A number for each element of an array, 0 at first. Kept in chunks, since a launch touches little of a pool."""

    SHIFT = 15

    def __init__(self) -> None:
        # The factory must not refer to `self`: in a cycle, gigabytes of marks would wait for the garbage collector.
        self.chunks: dict[int, np.ndarray] = collections.defaultdict(
            functools.partial(np.zeros, 1 << self.SHIFT, np.int32)
        )

    def mark(self, index: np.ndarray, program: int | None = None) -> np.ndarray:
        """The marks at `index` so far. Then adds `program`, if given; -1 stands for several."""
        before, numbers = np.empty(index.shape, np.int32), index >> self.SHIFT
        for number in np.unique(numbers):
            chunk, here = self.chunks[number], numbers == number
            offsets = index[here] - (number << self.SHIFT)
            before[here] = old = chunk[offsets]
            if program is not None:
                chunk[offsets] = np.where((old == 0) | (old == program), program, -1)
        return before


class _Buffer:
    """One argument's bytes. For an output, also which program, counted from 1, has touched each element."""

    def __init__(self, name: str, array: np.ndarray, writable: bool) -> None:
        self.name, self.start, self.data = name, array.ctypes.data, array.reshape(-1).view(np.uint8)
        self.itemsize, self.writable, self.writers, self.readers = array.itemsize, writable, _Marks(), _Marks()
        self.unsettled = _Marks()  # what the running program has written since its last barrier


class _Memory:
    """The loads and stores of one launch."""

    def __init__(self, buffers: Sequence[_Buffer]) -> None:
        self.buffers, self.program = buffers, 0

    def barrier(self, *_: Any) -> None:
        """From here on a program may read what it has written."""
        for buffer in self.buffers:
            buffer.unsettled.chunks.clear()

    def locate(self, addresses: np.ndarray, action: str) -> tuple[_Buffer, np.ndarray]:
        low, high = int(addresses.min()), int(addresses.max())
        for buffer in self.buffers:
            if buffer.start <= low and high < buffer.start + buffer.data.size:
                return buffer, (addresses - np.uint64(buffer.start)).astype(np.intp)
        raise IndexError(f"a {action} is outside the kernel's arguments")

    def load(self, pointers: Any, mask: Any, other: Any, *_: Any) -> Any:
        element = pointers.get_element_ty()
        dtype, live = interpreter._get_np_dtype(element), _live(pointers, mask)
        values = np.empty(live.shape, dtype)
        if other is None:
            values.view(np.uint8)[...] = 0xFF
        else:
            values[...] = other.data
        if live.any():
            buffer, offsets = self.locate(pointers.data[live], "load")
            values[live] = buffer.data.view(dtype)[offsets // dtype.itemsize]
            if buffer.writable:
                index = offsets // buffer.itemsize
                if self._is_anothers(buffer.writers.mark(index)) or buffer.unsettled.mark(index).any():
                    raise RuntimeError(f"race: {buffer.name} is read where the same launch wrote it")
                buffer.readers.mark(index, self.program)
        return TensorHandle(values, element)

    def store(self, pointers: Any, value: Any, mask: Any, *_: Any) -> None:
        live = _live(pointers, mask)
        if not live.any():
            return
        buffer, offsets = self._locate_write(pointers.data[live])
        data = np.broadcast_to(value.data, live.shape)[live]
        buffer.data.view(data.dtype)[offsets // data.itemsize] = data

    def atomic(self, operation: Any, pointers: Any, value: Any, mask: Any, *_: Any) -> Any:
        """An addition or an exchange, one lane after another. Programs may not meet at an address."""
        live, old = _live(pointers, mask), np.zeros(pointers.data.shape, value.data.dtype)
        if live.any():
            buffer, offsets = self._locate_write(pointers.data[live])
            data = buffer.data.view(old.dtype)
            keeps = {"ADD": True, "FADD": True, "XCHG": False}[operation.name]
            operands = np.broadcast_to(value.data, live.shape)[live]
            for lane, index, operand in zip(np.flatnonzero(live), offsets // old.itemsize, operands, strict=True):
                old.flat[lane] = data[index]
                data[index] = data[index] + operand if keeps else operand
        return TensorHandle(old, value.dtype.scalar)

    def _locate_write(self, addresses: np.ndarray) -> tuple[_Buffer, np.ndarray]:
        buffer, offsets = self.locate(addresses, "store")
        if not buffer.writable:
            raise RuntimeError(f"{buffer.name} is written but is an input; name it in `in_place`")
        index = offsets // buffer.itemsize
        if self._is_anothers(buffer.writers.mark(index, self.program)) or self._is_anothers(buffer.readers.mark(index)):
            raise RuntimeError(f"race: {buffer.name} is written where another program reads or writes it")
        buffer.unsettled.mark(index, self.program)
        return buffer, offsets

    def _is_anothers(self, marks: np.ndarray) -> bool:
        return bool(((marks != 0) & (marks != self.program)).any())


def _live(pointers: Any, mask: Any) -> np.ndarray:
    return np.broadcast_to(mask.data != 0, pointers.data.shape)  # a mask made from a scalar arrives as integers


def _execute(call: Launch, buffers: dict[str, _Buffer]) -> None:
    build, scalars = call.build, dict(call.scalars)
    memory = _Memory(list(buffers.values()))
    arguments = dict(build.constants)
    for name, kind in zip(build.kernel.arg_names, build.types, strict=True):
        if kind != "constexpr":
            data = (
                np.array([buffers[name].start], np.uint64)
                if name in buffers
                else np.array([scalars[name]], _TYPES[kind])
            )
            dtype = tl.str_to_ty(kind, None)
            arguments[name] = tl.tensor(TensorHandle(data, dtype), dtype)

    with LOCK, _patched(build.kernel, memory), np.errstate(all="ignore"):
        function, builder = _rewritten(build.kernel.fn), interpreter.interpreter_builder
        builder.set_grid_dim(*call.grid)
        for index in itertools.product(*map(range, call.grid)):
            memory.program += 1
            builder.set_grid_idx(*index)
            function(**arguments)


@functools.cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _convert(_: Any, source: Any, dtype: Any, *_rounding: Any) -> Any:
    return TensorHandle(source.data.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)


def _dot(_: Any, a: Any, b: Any, total: Any, *_precision: Any) -> Any:
    # Not BLAS, whose sums depend on where in the tile a row is; those of a tensor core do not.
    dtype = total.data.dtype
    product = np.einsum("...ik,...kj->...ij", a.data.astype(dtype, order="C"), b.data.astype(dtype, order="C"))
    return TensorHandle(product + total.data, total.dtype.scalar)


@contextlib.contextmanager
def _patched(kernel: Any, memory: _Memory) -> Iterator[None]:
    stock_dtype, known = interpreter._get_np_dtype, dict(_FLOATS)

    def numpy_dtype(dtype: Any) -> np.dtype:
        if (name := dtype.scalar.name) not in known:
            known[name] = stock_dtype(dtype)
        return known[name]

    builder: dict[str, Any] = {
        "create_masked_load": staticmethod(memory.load),
        "create_masked_store": staticmethod(memory.store),
        "create_atomic_rmw": staticmethod(memory.atomic),
        "create_barrier": staticmethod(memory.barrier),
        "cast_impl": _convert,
        "create_fp_to_fp": _convert,
        "create_dot": _dot,
        "get_bf16": lambda _, value: TensorHandle(np.array([value], _FLOATS["bf16"]), tl.bfloat16),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(interpreter.InterpreterBuilder, create=True, **builder))
        # Triton builds its overflow checks and, unless debugging, throws them away: a third of the time.
        unchecked = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
        stack.enter_context(mock.patch.object(interpreter.interpreter_builder, "options", unchecked))
        stack.enter_context(mock.patch.object(interpreter, "_get_np_dtype", numpy_dtype))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", lambda f, *a, **k: _rewritten(f.fn)(*a, **k)))
        for function in (tl.zeros.fn, kernel.fn):  # Triton's own library reaches the builtins through `tl.core`
            stack.callback(interpreter._patch_lang(function).restore)
        # Triton 3.6 turns a loop bound into an int in a way that NumPy 2.5 refuses.
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", lambda tensor: tensor.handle.data.item()))
        yield
