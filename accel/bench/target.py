"""What the compiler makes of a model's loop for an H100, and the speed that this allows. No GPU is needed or timed."""

from __future__ import annotations

import logging
import math
import re
from dataclasses import replace
from itertools import pairwise
from statistics import median_high
from typing import Any

import jax

from accel.api.runtime import llm_engine
from accel.bench import offline
from accel.engine import Engine
from accel.engine.memory import WIDER_JAX_SHARES, GpuMemory, size_pools
from accel.engine.sizes import SMALL_STEP
from accel.errors import RequestError, UnsupportedError
from accel.options import EngineOptions
from accel.package import Package, find_decoder
from accel_kernels import compile_for

log = logging.getLogger(__name__)

CONTEXT = 1024  # tokens that each sequence holds, for the estimates
STATEFUL = "paged_attention|linear_attention|causal_conv"  # one of these is in every step
PEAK_FLOPS = 989e12
LAUNCH_SECONDS = 1.3e-6  # even inside a CUDA graph


def target_report(package: Package, options: EngineOptions, target: str) -> dict[str, Any]:
    """Compiles the loop with its real pools and one budget, a full batch of decode tokens."""
    if target.lower() != "h100":
        raise RequestError(f"there is no target '{target}'; the only one is h100")
    if not offline.can_compile():
        raise UnsupportedError('--target needs Triton and JAX\'s CUDA plugin: pip install ".[cuda]" in the checkout')
    if options.speculation:
        raise RequestError("--target reports on a full batch, which guesses nothing; drop speculative_config")
    batch = options.max_num_seqs or 256
    with compile_for(90), jax.enable_x64(False):
        engine = h100_engine(package, replace(options, max_num_seqs=batch, capture_loop=False))
        budgets = len(engine.sizes.budgets)
        rows = max(batch, 8)
        decoding = (batch,) if batch > SMALL_STEP else ()
        sizes = replace(engine.sizes, budgets=(rows,), max_chunk=rows, decode_budgets=decoding)
        engine = Engine(engine.model, engine.program, sizes, engine.options)
        arguments = engine.arguments()
        compiled, listing = offline.compile_for_h100(engine.loop, arguments, 1, engine.compiler_options)
    report = step_report(engine, arguments, compiled, listing)
    report["waits_per_round"] += budgets - 1  # each budget's loop is tried
    return report | {"estimate": _estimate(engine, arguments[0], report, options.gpu_memory_utilization)}


def h100_engine(package: Package, options: EngineOptions) -> Engine:
    """The engine that the command line would build on an idle H100. Call it under `compile_for(90)`.

    A model that does not fit gets small pools, with a warning, so that its program can still be read.
    """
    with jax.default_device("cpu"):  # this machine's own GPU has no say
        engine = llm_engine(package, find_decoder(package), options, dense=False)
    model, sizes = engine.model, engine.sizes
    card = offline.DEVICE["device_memory_size"]
    try:
        sizes = size_pools(sizes, model, options, GpuMemory(card, int(WIDER_JAX_SHARES[0] * card)))
    except RequestError as error:
        log.warning("It does not fit an H100: %s", error)
    return Engine(model, engine.program, sizes, options)


def step_report(engine: Engine, arguments: Any, compiled: Any, listing: str) -> dict[str, Any]:
    """Facts about the first step of a loop that `offline.compile_for_h100` has compiled."""
    weights, state, _ = arguments
    step, round_ = step_and_round(compiled)
    ours = ["triton_kernel_call_ffi" in launch.text for launch in step]
    appends = [index for index, launch in enumerate(step) if ours[index] and "rope_append" in launch.text]
    # From one append to the next is a layer. The usual one counts: XLA may put some of the head's work inside another.
    per_layer = median_high([end - start for start, end in pairwise(appends)]) if len(appends) > 1 else None
    layers = len(appends) * (per_layer or 0)
    large = {tuple(sorted(x.shape)) for x in jax.tree.leaves((weights, state.cache)) if x.ndim > 1 and x.size > 1 << 12}
    memory = compiled.memory_analysis()
    return {
        "target": "H100, compiled but not run",
        "dtype": engine.model.dtype.name,
        "batch": engine.sizes.slots,
        "pages": list(engine.sizes.pages),
        "launches_per_step": len(step),
        "waits_per_step": _waits(step),
        "launches_per_layer": per_layer,
        "launches_outside_layers": len(step) - layers,
        "launches_per_round": len(round_),
        "waits_per_round": _waits(round_),
        "step_is_one_cuda_graph": offline.captured_loops(listing) > 0,
        "sorts": sum(launch.opcode == "sort" or "RadixSort" in launch.text for launch in step),
        "weight_or_pool_copies": [
            launch.name
            for launch, is_ours in zip(step, ours, strict=True)
            if not is_ours and any(tuple(sorted(shape)) in large for shape in launch.shapes)
        ],
        "memory": {"temporary_bytes": memory.temp_size_in_bytes, "updated_in_place_bytes": memory.alias_size_in_bytes},
    }


def step_and_round(compiled: Any) -> tuple[list[offline.Instruction], list[offline.Instruction]]:
    """What a step launches, and what a round of the scheduler does when it has no need to collect pages."""
    bodies = offline.loop_bodies(compiled)
    step = next(body for body in bodies if any(re.search(STATEFUL, launch.text) for launch in body))
    return step, bodies[-1]


def _waits(body: list[offline.Instruction]) -> int:
    """The host reads a predicate for the loop's own turn, and at least one for each loop or branch inside it."""
    return 1 + sum(launch.opcode in ("while", "conditional") for launch in body)


def _estimate(engine: Engine, weights: Any, report: dict[str, Any], memory_share: float) -> dict[str, Any]:
    """Upper bounds from the data sheet: a step takes at least its bytes, its arithmetic and its launches."""
    weight_bytes = sum(x.size * x.dtype.itemsize for x in weights.values())
    parameters = sum(x.size for x in weights.values()) - engine.model.idle_parameters
    sequence_bytes = sum(group.token_bytes * min(group.window or CONTEXT, CONTEXT) for group in engine.model.groups)
    if engine.model.memory and engine.model.cross_attends:
        sequence_bytes += engine.model.memory.token_bytes * engine.sizes.memory_rows
    moved_bytes, sequence_bytes = (
        sequence_bytes + 2 * engine.model.state_bytes,
        sequence_bytes + engine.model.state_bytes,
    )
    free = offline.DEVICE["device_memory_size"] * memory_share - weight_bytes - report["memory"]["temporary_bytes"]
    largest = max(math.floor(free / sequence_bytes), 0)

    def ceiling(batch: int) -> int:
        memory = (weight_bytes + batch * moved_bytes) / offline.DEVICE["memory_bandwidth"]
        return round(
            batch / max(memory, 2 * parameters * batch / PEAK_FLOPS, report["launches_per_step"] * LAUNCH_SECONDS)
        )

    return {
        "context": CONTEXT,
        "moved_per_step_bytes": weight_bytes + report["batch"] * moved_bytes,
        "largest_batch": largest,
        "ceiling_tokens_per_second": ceiling(min(report["batch"], largest)),
        "ceiling_at_largest_batch": ceiling(largest),
    }
