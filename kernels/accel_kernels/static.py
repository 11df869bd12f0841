"""What the Triton kernels of a JAX function compile to, on a machine that needs no GPU."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from accel_kernels.backend import compile_for
from accel_kernels.calls import Launch
from accel_kernels.launch import assembled, compiled, launch_p, register_hazards
from accel_kernels.settings import Settings

_REGISTER_FILE = 65_536
_TENSOR_CORE = ("UTCHMMA", "UTCQMMA", "UTCIMMA", "HGMMA", "QGMMA", "IGMMA", "HMMA", "QMMA", "IMMA")  # newest first


@dataclasses.dataclass(frozen=True)
class Resources:
    """One launch on one GPU, read from the machine code of the ptxas that would assemble it."""

    kernel: str
    arch: int
    grid: tuple[int, ...]
    settings: Settings | None
    num_warps: int
    registers: int  # of a thread
    spill_bytes: int  # a thread's stack frame
    shared_bytes: int
    shared_limit: int
    programs_per_multiprocessor: int  # 0 if the kernel does not fit
    occupancy: float  # resident warps over the most that a multiprocessor holds
    widest_load: int  # bits, from global memory
    tensor_core: str | None  # the newest matrix instruction in the code
    products: int  # matrix products in the source, after inlining
    scalar_products: int  # those of them that do not run on tensor cores
    serialized_wgmma: bool = False  # ptxas made each asynchronous product wait for the one before it
    hazards: tuple[str, ...] = ()  # register races; with any, results depend on timing


def launches(function: Callable[..., Any], *arguments: Any) -> list[Launch]:
    """The distinct Triton launches of `function(*arguments)`, which is only traced. Shapes will do for arrays."""

    def walk(jaxpr: Any) -> Iterator[Launch]:
        for equation in jaxpr.eqns:
            if equation.primitive is launch_p:
                yield equation.params["call"]
            for inner in jaxprs_in_params(equation.params):
                yield from walk(inner)

    return list(dict.fromkeys(walk(jax.make_jaxpr(function)(*arguments).jaxpr)))


def analyse(function: Callable[..., Any], *arguments: Any, arch: int) -> list[Resources]:
    """The resources of each distinct launch of `function(*arguments)` on a GPU of compute capability `arch`."""
    with compile_for(arch):
        return [resources(call) for call in launches(function, *arguments)]


def machine_code(call: Launch) -> str:
    """The kernel's SASS."""
    return assembled(call.build).sass


def main_loop(call: Launch) -> list[str]:
    """The instructions of the shortest loop in the kernel's SASS that has a matrix instruction."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for label, instruction in re.findall(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/ +(.*?) ?;", machine_code(call), re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (jump := re.search(r"\bBRA\b.*(\.L_\w+)", instruction)) and jump[1] in labels:
            loops.append(instructions[labels[jump[1]] :])
    return min((loop for loop in loops if any(name in line for line in loop for name in _TENSOR_CORE)), key=len)


def resources(call: Launch) -> Resources:
    """Compiles one launch and reads its machine code."""
    binary, device = compiled(call.build), call.target
    assembly = assembled(call.build)
    code, registers = assembly.sass, assembly.registers
    warps, shared = binary.metadata.num_warps, binary.metadata.shared

    # Registers are handed out in eights, and the driver keeps 1 KiB of shared memory for each program.
    limits = [
        _REGISTER_FILE // (-(-registers // 8) * 8 * 32 * warps),
        (device.shared_bytes + 1024) // (shared + 1024),
        device.max_warps // warps,
        device.max_warps // 2,
    ]
    if columns := getattr(binary.metadata, "tmem_size", 0):
        limits.append(512 // columns)
    loads = re.findall(r"\bLDG(?:STS)?\b(\S*)", code)
    widths = [int((re.findall(r"\.[US]?(8|16|64|128|256)\b", suffix) or [32])[0]) for suffix in loads]
    return Resources(
        kernel=binary.metadata.name,
        arch=device.arch,
        grid=call.grid,
        settings=call.settings,
        num_warps=warps,
        registers=registers,
        spill_bytes=assembly.stack_bytes,
        shared_bytes=shared,
        shared_limit=device.shared_bytes,
        programs_per_multiprocessor=min(limits),
        occupancy=min(limits) * warps / device.max_warps,
        widest_load=max(widths, default=0),
        tensor_core=next((name for name in _TENSOR_CORE if re.search(rf"\b{name}\b", code)), None),
        products=len(re.findall(r"= tt\.dot ", binary.asm["ttir"])),
        scalar_products=len(re.findall(r"= tt\.dot .*-> tensor<[^>]*#blocked", binary.asm["ttgir"])),
        serialized_wgmma=assembly.serialized_wgmma,
        hazards=tuple(map(str, register_hazards(call.build))),
    )
