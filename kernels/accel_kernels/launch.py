"""Puts a Triton kernel into a JAX program. Imports Triton, so import it only on the way to a Triton kernel.

A launch is one JAX primitive. Lowering it compiles the kernel to PTX, which needs no GPU, and emits a call of
jaxlib's `triton_kernel_call_ffi`. That handler binds the kernel's pointers to the call's operands and then its
results, in order, and appends two null scratch pointers.
"""

import dataclasses
import functools
import logging
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import triton
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxlib import gpu_triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from accel_kernels import hazards, interpret, ptxas
from accel_kernels.backend import Backend, target
from accel_kernels.calls import Build, Launch
from accel_kernels.machine_code import MachineCode, assemble
from accel_kernels.settings import Settings

log = logging.getLogger(__name__)

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_DEFAULTS = {"num_warps": 4, "num_stages": 1, "max_registers": 0}


def launch(
    kernel: Any,
    grid: Sequence[int],
    backend: Backend,
    settings: Settings | None = None,
    *,
    in_place: Sequence[str] = (),
    view: Mapping[str, DTypeLike] | None = None,
    **arguments: Any,
) -> tuple[jax.Array, ...]:
    """Runs `kernel` over `grid`, and returns the arrays that it writes in the order of its parameters.

    Args:
        backend: `triton` or `interpret`.
        settings: may give `num_warps` (4), `num_stages` (1) and `max_registers` (no limit).
        in_place: parameters whose array is updated.
        view: parameters whose elements the kernel sees as another type of the same width.
        arguments: one for each parameter, by name. An array is an input, row-major. A `jax.ShapeDtypeStruct` is a
            fresh output, uninitialised; these come after all inputs in the kernel's signature. None and
            `tl.constexpr` parameters are compiled in. Any other int or float is passed at run time.
    """
    if backend not in ("triton", "interpret"):
        raise ValueError(f"backend must be 'triton' or 'interpret' to launch a kernel, got {backend!r}")
    call = _describe(kernel, (*grid, 1, 1)[:3], settings, tuple(in_place), view or {}, arguments)
    operands = [arguments[name] for name in call.operands]
    if backend == "triton":
        # JAX 0.11 would fuse a slice into the call, which then updates the sliced array and never writes its result.
        operands = [jax.lax.optimization_barrier(x) if i in call.aliases else x for i, x in enumerate(operands)]
        results = launch_p.bind(*operands, call=call)
    else:
        results = interpret.run(call, operands, _results(call, operands))
    written = dict(zip([*dict(call.fresh), *call.in_place], results, strict=True))
    return tuple(written[name] for name in kernel.arg_names if name in written)


def _describe(
    kernel: Any,
    grid: tuple[int, ...],
    settings: Settings | None,
    in_place: tuple[str, ...],
    view: Mapping[str, DTypeLike],
    arguments: dict[str, Any],
) -> Launch:
    title = kernel.fn.__name__
    if mismatch := sorted(arguments.keys() ^ set(kernel.arg_names)):
        raise TypeError(f"{title}: arguments and parameters differ in {', '.join(mismatch)}")
    if not all(1 <= size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise ValueError(f"{title}: grid {grid} must be at least 1 and at most {_GRID_LIMITS}")

    types, constants, aligned, operands, fresh = [], [], [], [], []
    scalars: list[tuple[str, int | float]] = []
    for parameter in kernel.params:
        name, value = parameter.name, arguments[parameter.name]
        if isinstance(value, np.generic):
            value = value.item()
        if parameter.is_constexpr or value is None:
            types.append("constexpr")
            constants.append((name, value))
        elif isinstance(value, float):
            types.append("fp32")
            scalars.append((name, value))
        elif isinstance(value, int):
            types.append("i32" if -(2**31) <= value < 2**31 else "i64")
            scalars.append((name, int(value)))
            if value % 16 == 0:
                aligned.append(name)
        else:
            types.append("*" + interpret.triton_type(view.get(name, value.dtype)))
            aligned.append(name)  # XLA aligns every buffer, and the handler checks it
            if isinstance(value, jax.ShapeDtypeStruct):
                fresh.append((name, jax.ShapeDtypeStruct(value.shape, value.dtype)))
            elif fresh:
                raise TypeError(f"{title}: input {name} must come before output {fresh[0][0]}")
            else:
                operands.append(name)

    device = target()
    tuned = {name: dict(settings.values if settings else ()).get(name, value) for name, value in _DEFAULTS.items()}
    build = Build(kernel, tuple(types), tuple(constants), tuple(aligned), arch=device.arch, **tuned)
    return Launch(build, grid, tuple(scalars), tuple(operands), tuple(fresh), in_place, device, settings)


def _results(call: Launch, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    written = [shape for _, shape in call.fresh] + [operands[index] for index in call.aliases]
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in written]


@functools.cache
def compiled(build: Build) -> Any:
    """Triton's `CompiledKernel`. Needs no driver, and goes through Triton's cache on disk."""
    names = build.kernel.arg_names
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in build.aligned}
    options = {
        "num_warps": build.num_warps,
        "num_stages": build.num_stages,
        "maxnreg": build.max_registers or None,
        "enable_fp_fusion": True,  # Triton's default differs between versions
        "ptx_version": ptxas.ptx_version(build.arch),  # jaxlib's ptxas may be older than Triton's
    }
    with interpret.LOCK:
        source = ASTSource(build.kernel, dict(zip(names, build.types, strict=True)), dict(build.constants), hints)
        return triton.compile(source, target=GPUTarget("cuda", build.arch, 32), options=options)


def assembled(build: Build) -> MachineCode:
    """What a GPU would run. Triton's own cubin is not that: it comes from another ptxas."""
    return assemble(compiled(build).asm["ptx"], build.arch, ptxas.find(build.arch))


def register_hazards(build: Build) -> list[hazards.Hazard]:
    """The register races in a kernel's machine code. Assembles only a kernel that could have one."""
    if not hazards.has_register_operands(compiled(build).asm["ptx"]):
        return []
    return hazards.find(assembled(build).sass)


@functools.cache
def race_free(build: Build) -> Build:
    """`build`, or if it has a register race the same with one stage, for which Triton waits for each product.

    Only a product that stays in flight can race: past a partial wait, or in a kernel with `OVERLAP` set. Other kernels
    pass without being assembled. The shipped settings have no race; other settings or releases of Triton might.
    """
    in_flight = dict(build.constants).get("OVERLAP") or hazards.has_partial_waits(compiled(build).asm["ptx"])
    found = in_flight and register_hazards(build)
    if not found:
        return build
    problem = f"{build.kernel.fn.__name__} has a register race with num_stages={build.num_stages}: {found[0]}"
    unpipelined = dataclasses.replace(build, num_stages=1)
    if register_hazards(unpipelined):
        raise ValueError(f"{problem}; use other tile settings")
    log.warning("%s. Using num_stages=1, which is slower", problem)
    return unpipelined


def _serialized(call: Launch) -> bytes:
    """The handler's description of the launch, checked against what neither Triton nor XLA checks."""
    if not hasattr(gpu_triton, "TritonKernel"):
        raise ValueError("backend='triton' needs JAX's CUDA plugin, at the version of jaxlib: install jax[cuda13]")
    ptxas.select(call.build.arch)
    build = race_free(call.build)
    binary = compiled(build)
    meta, ptx = binary.metadata, binary.asm["ptx"]
    if meta.shared > call.target.shared_bytes:
        raise ValueError(
            f"{meta.name} needs {meta.shared} bytes of shared memory and sm_{build.arch} has "
            f"{call.target.shared_bytes}; use smaller tile settings than {call.settings}"
        )
    assert not meta.global_scratch_size and not meta.profile_scratch_size, "the handler passes no scratch memory"

    scalars, parameters, widths = dict(call.scalars), [], []
    for name, kind in zip(build.kernel.arg_names, build.types, strict=True):
        if kind.startswith("*"):
            parameters.append(gpu_triton.create_array_parameter(0, 16))  # zero no bytes; check the alignment
            widths.append("64")
        elif kind != "constexpr":
            parameters.append(gpu_triton.create_scalar_parameter(scalars[name], kind))
            widths.append(kind[-2:])
    entry = ptx.partition(f".entry {meta.name}(")[2].partition(")")[0]
    assert re.findall(r"\.param \.[a-z](\d+)", entry) == [*widths, "64", "64"], f"unexpected parameters: {entry}"

    handle = gpu_triton.TritonKernel(meta.name, meta.num_warps, 1, meta.shared, ptx, "", build.arch)
    return zlib.compress(gpu_triton.TritonKernelCall(handle, *call.grid, parameters).to_proto(meta.name, b""))


def _lower(context: Any, *operands: Any, call: Launch) -> Any:
    rule = jax.ffi.ffi_lowering("triton_kernel_call_ffi", operand_output_aliases=call.aliases)
    return rule(context, *operands, opaque=_serialized(call))


def _refuse(transform: str, *_: Any, call: Launch) -> None:
    raise TypeError(f"{transform} does not apply to the Triton kernel {call}")


launch_p = Primitive("triton_launch")
launch_p.multiple_results = True
launch_p.def_impl(jax.jit(launch_p.bind, static_argnames="call"))
launch_p.def_abstract_eval(
    lambda *operands, call: [jax.core.ShapedArray(array.shape, array.dtype) for array in _results(call, operands)]
)
mlir.register_lowering(launch_p, _lower, platform="cuda")
ad.primitive_jvps[launch_p] = functools.partial(_refuse, "differentiation")
batching.fancy_primitive_batchers[launch_p] = functools.partial(_refuse, "vmap")
