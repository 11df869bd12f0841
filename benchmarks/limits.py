"""The machine's measured limits, and the least time that they allow a workload."""

from __future__ import annotations

import os
import time
from typing import Any

import jax
import jax.numpy as jnp

from accel.bench.workloads import Workload
from accel_kernels.backend import on_cpu

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the engines under test need the device's memory
BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int4": 0.5}


def measure_limits() -> dict[str, float]:
    """The best of several products: one row through 512 MiB of weights for bytes, a large square one for arithmetic."""
    dtype = jnp.float32 if on_cpu() else jnp.bfloat16

    def fastest(rows: int, matrices: list[jax.Array]) -> float:
        run, x = jax.jit(lambda x, ws: [x @ w for w in ws]), jnp.ones((rows, len(matrices[0])), dtype)
        times = []
        for _ in range(8):
            began = time.perf_counter()
            jax.block_until_ready(run(x, matrices))
            times.append(time.perf_counter() - began)
        return min(times)

    side, count = (1024, 128) if on_cpu() else (8192, 16)
    matrices = [jnp.full((side, side), index, dtype) for index in range(count)]
    return {
        "bytes_per_second": count * matrices[0].nbytes / fastest(1, matrices),
        "flops_per_second": 8 * 2 * side**3 / fastest(side, matrices[:8]),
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
    reading = max(workload.output_lengths) * (trunk + head) * BYTES[precision] / limits["bytes_per_second"]
    return max(arithmetic, reading)
