"""Compiles a JAX program for an H100 on a machine that has no GPU, and reads what it would launch."""

from __future__ import annotations

import importlib.util
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from accel_kernels.backend import compile_for

DEVICE: Mapping[str, Any] = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    "registers_per_core_limit": 65_536,
    "registers_per_block_limit": 65_536,
    "shared_memory_per_block": 49_152,
    "shared_memory_per_block_optin": 232_448,
    "shared_memory_per_core": 233_472,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_350 * 10**9,
    "device_memory_size": 85 * 10**9,
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_FIELDS = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
H100 = f'gpu_device_info {{ {_FIELDS} }} platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\(")
_FREE = frozenset({"parameter", "constant", "get-tuple-element", "tuple", "bitcast", "opt-barrier"})


class Instruction(NamedTuple):
    """One that costs a launch."""

    name: str
    opcode: str
    shapes: list[tuple[int, ...]]
    text: str


def can_compile() -> bool:
    """Takes Triton and JAX's CUDA plugin, but no driver."""
    plugins = (importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    return importlib.util.find_spec("triton") is not None and any(plugins)


def h100s(count: int) -> np.ndarray:
    """Devices that can be compiled for, and run nothing."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{count}")
    return np.array(topology.devices)


def compile_for_h100(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    donate_argnums: int | Sequence[int] = (),
    options: Mapping[str, Any] | None = None,
    mesh: jax.sharding.Mesh | None = None,
) -> tuple[Any, str]:
    """The compiled program and XLA's listing of what it would launch, CUDA graphs included.

    `function` is traced under `compile_for(90)`, so `backend="auto"` means Triton. Build pools under it too:
    `make_pool` stores bfloat16 differently for XLA:CPU. With a `mesh` of `h100s`, arguments keep their shardings.
    """
    everywhere = jax.NamedSharding(mesh or jax.sharding.Mesh(h100s(1), ("gpu",)), jax.P())

    def placed(argument: Any, shape: Any) -> jax.ShapeDtypeStruct:
        sharding = (mesh and getattr(argument, "sharding", None)) or everywhere
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)

    shapes = jax.tree.map(placed, tuple(arguments), jax.eval_shape(lambda *values: values, *arguments))
    with tempfile.TemporaryDirectory() as folder, compile_for(90):
        options = {**(options or {}), "xla_dump_to": folder}
        compiled = jax.jit(function, donate_argnums=donate_argnums, compiler_options=options).lower(*shapes).compile()
        # The listing "after_thunk_passes" sorts last, and exists only if XLA made graphs.
        return compiled, max(Path(folder).glob("*.thunk_sequence*.txt")).read_text()


def thunk_kinds(listing: str) -> list[str]:
    """The kind of every entry of a listing, in order: kWhile, kCommandBuffer, kCustomCall, kCopy and so on."""
    return re.findall(r"^ *\d+: (k\w+)", listing, re.MULTILINE)


def captured_loops(listing: str) -> int:
    """How many loops launch kernels of ours, and have a body that is one CUDA graph and nothing else."""
    count = 0
    for body in listing.split("body:")[1:]:
        entries = [(len(indent), kind) for indent, kind in re.findall(r"^( *)\d+: (k\w+)", body, re.MULTILINE)]
        end = next(
            (index for index, (depth, _) in enumerate(entries) if index and depth <= entries[0][0]), len(entries)
        )
        alone = end == len(entries) or entries[end][0] < entries[0][0]
        count += alone and entries[0][1] == "kCommandBuffer" and any(kind == "kCustomCall" for _, kind in entries[:end])
    return count


def loop_bodies(compiled: Any) -> list[list[Instruction]]:
    """The launches of each loop's body in their order, for the loops in theirs."""
    text = compiled.as_text()
    computations = dict(re.findall(r"^%(\S+) \(.*? \{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    bodies = []
    for name in re.findall(r" while\(.*?body=%([\w.-]+)", text):
        matches = filter(None, map(_INSTRUCTION.match, computations[name].splitlines()))
        bodies.append([_instruction(match) for match in matches if match[3] not in _FREE])
    return bodies


def _instruction(match: re.Match[str]) -> Instruction:
    shapes = [tuple(map(int, filter(None, dims.split(",")))) for dims in re.findall(r"\w\[([\d,]*)\]", match[2])]
    return Instruction(match[1], match[3], shapes, match.string)
