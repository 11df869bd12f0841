"""The machine's measured limits, and the least time that they allow a workload."""

from __future__ import annotations

import os
import timeit
from typing import Any

import jax
import jax.numpy as jnp

from accel.bench.workloads import Workload
from accel_kernels import panels
from accel_kernels.backend import on_cpu, resolve

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the engines under test need the device's memory
BYTES = {"float32": 4, "float32-full": 4, "float16": 2, "bfloat16": 2, "int4": 0.5}


def measure_limits() -> dict[str, float]:
    """The best of several products: one row through 512 MiB of weights for bytes, a large square one for arithmetic."""
    dtype, native = jnp.float32 if on_cpu() else jnp.bfloat16, resolve("auto") == "native"
    side, count = (1024, 128) if on_cpu() else (8192, 16)
    shape = panels.packed_like(side, side, dtype).shape if native else (side, side)
    matrices = [jnp.full(shape, index, dtype) for index in range(count)]

    @jax.jit
    def products(x: jax.Array, matrices: list[jax.Array]) -> list[jax.Array]:
        return [panels.matmul(x, [matrix], side) if native else x @ matrix for matrix in matrices]

    def fastest(rows: int, matrices: list[jax.Array]) -> float:
        x = jnp.ones((rows, side), dtype)
        return min(timeit.repeat(lambda: jax.block_until_ready(products(x, matrices)), number=1, repeat=30))

    return {
        "bytes_per_second": count * matrices[0].nbytes / fastest(1, matrices),
        "flops_per_second": 4 * 2 * side**3 / fastest(side, matrices[:4]),
    }


def least_seconds(config: dict[str, Any], workload: Workload, precision: str, limits: dict[str, float]) -> float:
    """With attention free and a shared prefix computed once: all products, or one read of the weights a step."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    layer = hidden * (2 * head_dim * (heads + config["num_key_value_heads"]) + 3 * config["intermediate_size"])
    trunk, head = config["num_hidden_layers"] * layer, hidden * config["vocab_size"]
    shared = workload.shared * (len(workload.prompts) - 1)
    prompt, output = sum(map(len, workload.prompts)) - shared, sum(workload.output_lengths)
    arithmetic = 2 * (trunk * (prompt + output - len(workload.prompts)) + head * output) / limits["flops_per_second"]
    trained = config.get("dtype") or config.get("torch_dtype") or "float32"
    held = trained if precision == "float32" and resolve("auto") == "native" else precision  # 16 bits may be exact
    reading = max(workload.output_lengths) * (trunk + head) * BYTES[held] / limits["bytes_per_second"]
    return max(arithmetic, reading)
