"""Speaks to the mock driver from inside a process that runs on it."""

import ctypes
import dataclasses
import functools
import os
from collections import Counter


@dataclasses.dataclass(frozen=True)
class Counts:
    """What the driver was asked to do. Kernels and copies count each time they run, from the host or in a graph."""

    host_waits: int = 0  # for a stream, an event or the device
    host_launches: int = 0  # of a kernel or a cuBLAS product, outside a graph
    host_copies: int = 0  # copies and fills, outside a graph
    graph_launches: int = 0
    graph_captures: int = 0
    graph_instantiations: int = 0
    graph_updates: int = 0  # nodes of an instantiated graph that were given new parameters
    triton_kernels: Counter[str] = dataclasses.field(default_factory=Counter)  # ours, by name
    xla_kernels: Counter[str] = dataclasses.field(default_factory=Counter)  # all others, by name
    gemms: int = 0  # cuBLAS products
    tf32_gemms: int = 0  # those of them that round float32 inputs to TF32
    copies_to_device: int = 0
    copies_to_host: int = 0
    copies_on_device: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    bytes_on_device: int = 0
    fills: int = 0
    allocations: int = 0
    refused_allocations: int = 0  # for want of memory
    skipped: int = 0  # kernels and products over the limit of `set_skip_over`
    warp_instructions: int = 0
    # By kernel: times that threads at one instruction stored different values to one address. A GPU keeps any one.
    ambiguous_stores: Counter[str] = dataclasses.field(default_factory=Counter)
    races: int = 0  # at most one for each launch
    faults: int = 0


def active():
    """Whether this process runs on the mock."""
    return "MOCK_CUDA_LIBRARIES" in os.environ


def counts():
    """What the driver was asked since the last call."""
    totals = {}
    for line in _library().mock_take_counts().decode().splitlines():
        match line.split():
            case [field, count]:
                totals[field] = int(count)
            case [field, kernel, count]:
                totals.setdefault(field, Counter())[kernel] = int(count)
    return Counts(**totals)


def problems():
    """The message of each fault and race since the last call. Those returned no longer fail the process at exit."""
    return _library().mock_take_problems().decode().splitlines()


def set_skip_over(threads):
    """From now on, work of more than `threads` threads is counted and not done. None has all work done."""
    _library().mock_set_skip_over(ctypes.c_int64(2**62 if threads is None else threads))


def mark(text):
    """Writes a line into the trace, if there is one."""
    _library().mock_mark(text.encode())


@functools.cache
def _library():
    if not active():
        raise RuntimeError("this process is not on the mock GPU: start it with `python -m tests.mock_cuda`")
    library = ctypes.CDLL("libcuda.so.1")
    library.mock_take_counts.restype = ctypes.c_char_p
    library.mock_take_problems.restype = ctypes.c_char_p
    return library
