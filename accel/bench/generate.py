"""Times generation on a named workload, with start-up apart."""

from __future__ import annotations

import platform
import statistics
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from accel.api.llm import LLM
from accel.api.params import SamplingParams
from accel.bench.emulation import refuse_to_time_emulation
from accel.bench.profile import profiled
from accel.bench.workloads import Workload, draw_workload
from accel.errors import RequestError
from accel.text.constraint import StructuredOutputsParams
from accel_kernels.backend import on_cpu


def hardware() -> str:
    if not on_cpu():
        return jax.local_devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    names = (
        [line.partition(":")[2].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    return f"{names[0]}, {len(names)} cores" if names else platform.processor() or platform.machine()


def timed_run(llm: LLM, workload: Workload, lengths: list[int]) -> tuple[float, list[list[int]]]:
    """Seconds for one `generate` call from an empty prefix cache, and its tokens."""
    settings: dict[str, Any] = {"temperature": workload.temperature, "repetition_penalty": workload.repetition_penalty}
    if workload.schema is not None:
        settings["structured_outputs"] = StructuredOutputsParams(json=workload.schema)
    params = [SamplingParams(max_tokens=n, ignore_eos=workload.schema is None, seed=0, **settings) for n in lengths]
    prompts: Any = llm.get_tokenizer().batch_decode(workload.prompts) if workload.as_text else workload.prompts
    llm.reset_prefix_cache()
    began = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - began, [result.outputs[0].token_ids for result in results]


def bench_generate(
    model: str, name: str, repeats: int, options: dict[str, Any], profile: Path | None = None
) -> dict[str, Any]:
    """Prefill is timed as a run that asks for one token each. Decode is what the full run takes beyond that."""
    refuse_to_time_emulation()
    if options.get("backend") == "interpret":
        raise RequestError("the interpreter's time says nothing about speed; use another backend")
    draw_workload(name, 1, on_cpu=True)  # refuse a wrong name before loading anything
    began = time.perf_counter()
    llm = LLM(model, **options)
    engine = llm.runtime.engine
    engine.compile()
    start_up = time.perf_counter() - began
    workload = draw_workload(name, engine.model.vocab_size, on_cpu())
    longest = max(len(prompt) + n for prompt, n in zip(workload.prompts, workload.output_lengths, strict=True))
    if longest > llm.max_model_len:
        raise RequestError(f"workload '{name}' needs {longest} positions, but max_model_len is {llm.max_model_len}")
    for rows in engine.sizes.budgets:  # the first step of each shape is slower
        llm.generate([[0] * min(rows, longest - 1)], SamplingParams(max_tokens=1), use_tqdm=False)
        llm.reset_prefix_cache()
    timed_run(llm, replace(workload, prompts=workload.prompts[:1]), [1])  # which compiles its schema, if it has one

    prefill, total = [], []
    for _ in range(repeats):
        prefill.append(timed_run(llm, workload, [1] * len(workload.prompts))[0])
        total.append(timed_run(llm, workload, workload.output_lengths)[0])
    if profile is not None:  # a run of its own, since tracing slows it
        with profiled(profile):
            timed_run(llm, workload, workload.output_lengths)
    stats, requests = llm.stats, len(workload.prompts)
    prompt_tokens, output_tokens = sum(map(len, workload.prompts)), stats.sampled_rows
    decode = statistics.median(whole - part for whole, part in zip(total, prefill, strict=True))
    return {
        "model": model,
        "workload": name,
        "hardware": hardware(),
        "jax": version("jax"),
        "backend": engine.model.backend,
        "dtype": engine.model.dtype.name,
        "requests": requests,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "load_seconds": start_up - engine.compile_seconds,
        "compile_seconds": engine.compile_seconds,
        "run_seconds": total,
        "prefill_tokens_per_second": prompt_tokens / statistics.median(prefill),
        "decode_tokens_per_second": (output_tokens - requests) / decode if decode > 0 else None,
        "output_tokens_per_second": output_tokens / statistics.median(total),
        "steps_per_host_return": stats.steps / stats.calls,
        "steps_per_scheduler_round": stats.steps / stats.rounds,
        "live_row_share": stats.live_rows / stats.computed_rows,
        "prefix_hit_tokens": stats.prefix_hit_tokens,
        "preemptions": stats.preemptions,
    }
