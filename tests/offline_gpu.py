"""Compiles JAX programs for an H100 on a machine that has no GPU."""

import importlib.util
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import topologies

from accel_kernels.backend import compile_for

_DEVICE = {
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
_FIELDS = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
H100 = f'gpu_device_info {{ {_FIELDS} }} platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'

needs_cuda_plugin = pytest.mark.skipif(
    not importlib.util.find_spec("triton")
    or not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)),
    reason="compiling for a GPU needs triton and JAX's CUDA plugin",
)


def compile_for_h100(function, arguments, donate_argnums=(), options=None):
    """The compiled program and XLA's listing of what it would launch, CUDA graphs included.

    `function` is traced under `compile_for(90)`, so `backend="auto"` means Triton. Build pools under it too:
    `make_pool` stores bfloat16 differently for XLA:CPU.
    """
    devices = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("gpu",)), jax.P())
    shapes = jax.eval_shape(lambda *values: values, *arguments)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes)
    with tempfile.TemporaryDirectory() as folder, compile_for(90):
        options = {**(options or {}), "xla_dump_to": folder}
        compiled = jax.jit(function, donate_argnums=donate_argnums, compiler_options=options).lower(*shapes).compile()
        # The listing "after_thunk_passes" sorts last, and exists only if XLA made graphs.
        return compiled, max(Path(folder).glob("*.thunk_sequence*.txt")).read_text()


def thunk_kinds(listing):
    """The kind of every entry of a listing, in order: kWhile, kCommandBuffer, kCustomCall, kKernel, kCopy and so on."""
    return re.findall(r"^ *\d+: (k\w+)", listing, re.MULTILINE)
