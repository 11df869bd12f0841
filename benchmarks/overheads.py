"""What accel costs beside itself: other precisions, a package's own policy graphs, start-up and memory.

    python benchmarks/overheads.py                    # all but the policies
    python benchmarks/overheads.py policies --policies PACKAGE

PACKAGE has the manifest and standard policy graphs of a Qwen2.5-0.5B export; its decoder is replaced by one of that
shape. Results are merged into benchmarks/results/overheads-<device>.json.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from compare import HERE, model_for
from usage_reports import switch_off_for_benchmarks

import accel
import accel_kernels
from accel import LLM
from accel.bench.generate import hardware, timed_run
from accel.bench.workloads import Workload, draw_workload
from accel.convert import convert
from accel.package import locate
from accel_kernels.backend import on_cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_TOKEN = "import accel, sys; accel.LLM(sys.argv[1]).generate(['Once'], accel.SamplingParams(max_tokens=1))"
START_JAX = "import jax; jax.devices()"
WARM_STARTS = 4  # after each cold one
STATUS = "\nprint(open('/proc/self/status').read())"  # since `ru_maxrss` would start from this process's peak
# Fills the whole pool, since a page takes no memory before it is written.
FULL_POOL = """
import accel, sys
llm = accel.LLM(sys.argv[1])
sizes = llm.runtime.engine.sizes
prompts = [[index] * sizes.page_size * 2 for index in range(sizes.pages[0] // 2 + 1)]
llm.generate(prompts, accel.SamplingParams(max_tokens=1))
"""


def in_turn(llms: dict[str, LLM], workload: Workload, repeats: int) -> dict[str, Any]:
    """Each one's speed, and its ratio to the first's in the same round."""
    rounds = [
        {name: timed_run(llm, workload, workload.output_lengths)[0] for name, llm in llms.items()}
        for _ in range(repeats)
    ]
    return {
        name: {
            "tokens_per_second": sum(workload.output_lengths) / statistics.median(x[name] for x in rounds),
            "ratio": spread([x[next(iter(llms))] / x[name] for x in rounds]),
        }
        for name in llms
    }


def spread(values: list[float]) -> list[float]:
    return [round(value, 3) for value in (min(values), statistics.median(values), max(values))]


def compiled(model: Path, **options: Any) -> LLM:
    llm = LLM(model, **options)
    llm.runtime.engine.compile()
    return llm


def precision(arguments: argparse.Namespace) -> dict[str, Any]:
    export = {name: model_for("accel", locate(MODEL).folder, name) for name in ("float32", "float16", "float32-full")}
    llms = {
        "float32 export": compiled(export["float32"]),
        "float16 export": compiled(export["float16"]),
        "dtype=bfloat16": compiled(export["float32"], dtype="bfloat16"),
        "float32-full export": compiled(export["float32-full"]),
    }
    single, uniform = (draw_workload(name, 49_152, on_cpu()) for name in ("single", "uniform"))
    # Many short rounds, since a shared machine's speed drifts within a long one.
    short = replace(
        uniform, name="32 x 32 in, 16 out", prompts=[x[:32] for x in uniform.prompts], output_lengths=[16] * 32
    )
    return {workload.name: in_turn(llms, workload, 3 * arguments.repeats) for workload in (single, short)}


def policies(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        plain = convert("qwen2.5-0.5b", Path(folder) / "plain", dtype="float16")
        own = Path(shutil.copytree(arguments.policies, Path(folder) / "own", ignore=shutil.ignore_patterns("model.*")))
        own.chmod(0o700)
        for path in plain.glob("model.*"):
            os.link(path, own / path.name)
        llms = {"built-in": compiled(plain), "policy graphs": compiled(own)}
        assert [llm.runtime.engine.program.is_builtin for llm in llms.values()] == [True, False]
        # Short prompts and sampling, so that the policies have as large a share of the time as they can.
        batches = [Workload(f"batch {n}", [[i] for i in range(n)], [8] * n, 0.8, False, 0) for n in (1, 32)]
        return {batch.name: in_turn(llms, batch, 5 * arguments.repeats) for batch in batches}


def process(command: list[str], cache: str) -> tuple[float, str]:
    """The seconds and the output of a new interpreter."""
    began, environment = time.perf_counter(), os.environ | {"ACCEL_CACHE": cache}
    output = subprocess.check_output([sys.executable, *command], env=environment, text=True)
    return time.perf_counter() - began, output


def start_up(arguments: argparse.Namespace) -> dict[str, Any]:
    """Whole processes, from launch to exit. Cold means an empty `$ACCEL_CACHE`; the model's files are on disk."""
    export = str(model_for("accel", locate(MODEL).folder, "float32"))
    commands = {
        "accel generate": ["-m", "accel", "generate", export, "Once", "--max-tokens", "1"],
        "LLM": ["-c", FIRST_TOKEN, export],
    }
    for package in (accel, accel_kernels):  # as `pip install` does, and has done for JAX
        compileall.compile_dir(package.__path__[0], quiet=1)
    seconds: dict[str, list[float]] = {}
    for _ in range(arguments.repeats):
        for name, command in commands.items():
            with tempfile.TemporaryDirectory() as cache:
                seconds.setdefault(f"{name}, cold", []).append(process(command, cache)[0])
                for _ in range(WARM_STARTS):
                    jax_alone, warm = (process(each, cache)[0] for each in (["-c", START_JAX], command))
                    seconds.setdefault("start JAX", []).append(jax_alone)
                    seconds.setdefault(f"{name}, warm", []).append(warm)
                    seconds.setdefault(f"{name}, warm, as a ratio to starting JAX", []).append(warm / jax_alone)
        seconds.setdefault("accel --help", []).append(process(["-m", "accel", "--help"], "")[0])
    return {name: spread(values) for name, values in seconds.items()}


def memory(arguments: argparse.Namespace) -> dict[str, Any]:
    """Megabytes with a warm cache."""
    export = str(model_for("accel", locate(MODEL).folder, "float32"))
    command = [sys.executable, "-m", "accel", "inspect", export, "--json"]
    sizes = json.loads(subprocess.check_output(command))["memory"]
    with tempfile.TemporaryDirectory() as cache:
        scripts = FIRST_TOKEN, FIRST_TOKEN, FULL_POOL
        statuses = [process(["-c", script + STATUS, export], cache)[1] for script in scripts]
    peaks = [int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6 for status in statuses]
    weights, pool = sizes["weights_bytes"] / 1e6, sizes["cache_bytes"] / 1e6
    results = {"weights": weights, "pool": pool, "allowed": 1.2 * weights + pool + 600}
    return {name: round(value) for name, value in (results | {"one prompt": peaks[1], "full pool": peaks[2]}).items()}


def main() -> None:
    parts = {"start-up": start_up, "memory": memory, "precision": precision, "policies": policies}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    parser.add_argument("--policies", type=Path, metavar="PACKAGE")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    chosen = arguments.parts or [name for name in parts if name != "policies" or arguments.policies]
    if set(chosen) - set(parts) or ("policies" in chosen and not arguments.policies):
        parser.error(f"the parts are {', '.join(parts)}, and the last needs --policies")

    output = HERE / "results" / f"overheads-{'cpu' if on_cpu() else 'gpu'}.json"
    report = json.loads(output.read_text()) if output.exists() else {}
    for name in chosen:
        results = report.setdefault(f"{hardware()}; jax {version('jax')}", {})[name] = parts[name](arguments)
        print(name, json.dumps(results), flush=True)
        output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main()
