"""Runs accel and each installed peer on the same weights and requests, in turn, and reports the ratios.

    python benchmarks/compare.py                      # every workload and peer; hours on two cores
    python benchmarks/compare.py --workloads ragged --peers onnxruntime-genai --precision int4

Results are merged into benchmarks/results/compare-<device>.json, and the chart beside it is drawn again.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from gguf_export import write_gguf
from limits import least_seconds, measure_limits
from report import draw_chart, table
from usage_reports import switch_off_for_benchmarks

from accel.bench.generate import hardware
from accel.bench.workloads import draw_workload
from accel.convert import cache_folder
from accel.package import locate
from accel.text import load_tokenizer
from accel_kernels.backend import on_cpu

HERE = Path(__file__).parent
WORKLOADS = "single", "uniform", "ragged", "shared-prefix", "labelling", "long-context"
MODULES = {
    "openvino-genai": "openvino_genai",
    "onnxruntime-genai": "onnxruntime_genai",
    "transformers": "transformers",
    "vllm": "vllm",
}
UNBATCHED = "accel", "openvino-genai", "vllm"  # they take all requests at once
FAR_BEHIND = 1.3
BUILDER_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int4": "int4"}
FULL = "float32-full"  # weights that need all 32 bits, so that accel cannot hold them in 16
PRECISIONS = {
    "openvino-genai": ("float32", "int4"),
    "llama.cpp": ("float32", "int4"),
    "onnxruntime-genai": (*BUILDER_TYPES, FULL),
    "transformers": ("float32", "float16", "bfloat16"),
    "vllm": ("float32", "float16", "bfloat16"),
}


class Worker:
    """An engine that stays loaded, and idle, while the others run."""

    def __init__(self, engine: str, model: Path, dtype: str) -> None:
        began, command = time.perf_counter(), [sys.executable, str(HERE / "peers.py"), engine, str(model), dtype]
        environment = os.environ | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.4"}
        self.engine = engine
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        self.run({"prompts": [[100] * 8], "lengths": [1], "temperature": 0, "batch": 1})
        self.first_token_seconds = time.perf_counter() - began
        self.run({"prompts": [[100] * 8] * 40, "lengths": list(range(1, 41)), "temperature": 0, "batch": 32})

    def run(self, job: dict[str, Any]) -> dict[str, Any]:
        print(json.dumps(job), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.engine} stopped; its messages are above")
        return json.loads(line)

    def close(self) -> None:
        self.process.communicate()


def installed_peers() -> list[str]:
    peers = [name for name, module in MODULES.items() if importlib.util.find_spec(module)]
    return [*peers, "llama.cpp"] if shutil.which("llama-server") and importlib.util.find_spec("gguf") else peers


def model_for(engine: str, checkpoint: Path, precision: str) -> Path:
    """accel and onnxruntime-genai share one file, written by the latter's builder. The others get the same weights."""
    folder = cache_folder() / "benchmarks" / f"{checkpoint.name}-{precision}"
    if engine in ("transformers", "vllm") or (engine == "accel" and "onnxruntime-genai" not in installed_peers()):
        return checkpoint
    if engine == "llama.cpp":
        return write_gguf(checkpoint, folder.with_suffix(".gguf"), quantised=precision == "int4")
    if engine == "openvino-genai":
        return openvino_export(checkpoint, folder.with_name(f"{folder.name}-openvino"), precision)
    if precision == FULL and not folder.exists():
        with_low_bits(model_for(engine, checkpoint, "float32"), folder)
    if not (folder / "genai_config.json").exists():
        provider = "cpu" if on_cpu() and precision in ("float32", "int4") else "cuda"
        options = ["-i", checkpoint, "-o", folder, "-p", BUILDER_TYPES[precision], "-e", provider, "-c", folder / "tmp"]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *map(str, options)], check=True)
    return folder


def openvino_export(checkpoint: Path, folder: Path, precision: str) -> Path:
    """Weights in 16 bits, as accel holds these, or in 4 with the blocks that onnxruntime-genai's builder uses."""
    if not (folder / "openvino_model.xml").exists():
        if not shutil.which("optimum-cli"):
            raise SystemExit("openvino-genai needs `optimum-cli` on PATH, from optimum-intel[openvino]")
        weights = "int4 --group-size 32 --ratio 1.0 --sym" if precision == "int4" else "fp16"
        command = f"optimum-cli export openvino --task text-generation-with-past --weight-format {weights}"
        subprocess.run([*command.split(), "--model", str(checkpoint), str(folder)], check=True)
    return folder


def with_low_bits(export: Path, folder: Path) -> None:
    """A copy of a float32 export in which every matrix element has its last bit set."""
    draft = Path(shutil.copytree(export, folder.with_suffix(".draft"), dirs_exist_ok=True))
    for tensor in onnx.load(draft / "model.onnx", load_external_data=False).graph.initializer:
        place = {entry.key: entry.value for entry in tensor.external_data}
        if place and len(tensor.dims) == 2 and tensor.data_type == tensor.FLOAT:
            path, offset = draft / place["location"], int(place.get("offset", 0))
            bits = np.memmap(path, np.uint32, "r+", offset, tuple(tensor.dims))
            bits |= (bits << 1 != 0).astype(np.uint32)  # zeros stay: subnormals would slow both engines
            bits.flush()
    draft.rename(folder)


def best_batch(worker: Worker, job: dict[str, Any], sizes: list[int]) -> tuple[int, dict[str, Any] | None]:
    """The fastest of `sizes` on the whole workload, and that run."""
    if len(sizes) == 1 or worker.engine in UNBATCHED:
        return sizes[-1], None
    runs = {size: worker.run(job | {"batch": size}) for size in sizes}
    return min(runs.items(), key=lambda pair: pair[1]["seconds"])


def is_far_behind(name: str, runs: dict[str, list[dict[str, Any]]]) -> bool:
    first = {peer: own[0]["seconds"] for peer, own in runs.items() if peer != "accel"}
    return name in first and first[name] > FAR_BEHIND * min(first.values())


def measure(workers: dict[str, Worker], job: dict[str, Any], repeats: int, sizes: list[int]) -> dict[str, Any]:
    """A peer's run at its best batch size is its first; after that the engines take turns.

    A peer that takes `FAR_BEHIND` times as long as another over a batch runs only once.
    """
    sizes = sorted({min(size, len(job["prompts"])) for size in sizes})
    chosen = {name: best_batch(worker, job, sizes) for name, worker in workers.items()}
    runs = {name: [first] if first else [] for name, (_, first) in chosen.items()}
    for repeat in range(repeats):
        for name, worker in workers.items():
            if len(runs[name]) == repeat and not (repeat and len(job["prompts"]) > 1 and is_far_behind(name, runs)):
                runs[name].append(worker.run(job | {"batch": chosen[name][0]}))

    results = {}
    for name, own in runs.items():
        if [len(tokens) for tokens in own[0]["tokens"]] != job["lengths"]:
            print(f"warning: {name} did not give every request its length", file=sys.stderr)
        ratios = [theirs["seconds"] / ours["seconds"] for theirs, ours in zip(own, runs["accel"], strict=False)]
        agreeing = sum(a == b for a, b in zip(own[0]["tokens"], runs["accel"][0]["tokens"], strict=True))
        results[name] = {
            "seconds": [round(run["seconds"], 3) for run in own],
            "tokens_per_second": sum(job["lengths"]) / statistics.median(run["seconds"] for run in own),
            "accel_ratio": [min(ratios), statistics.median(ratios), max(ratios)],
            "requests_with_accels_tokens": None if job["temperature"] else [agreeing, len(job["lengths"])],
            "batch": None if name in UNBATCHED else chosen[name][0],
            "batches_tried": None if name in UNBATCHED else sizes,
            "peak_mb_so_far": round(own[-1]["peak_mb"]),
            "first_token_seconds": round(workers[name].first_token_seconds, 2),
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a checkpoint: folder or hub id")
    parser.add_argument("--precision", default="float32" if on_cpu() else "float16", choices=[*BUILDER_TYPES, FULL])
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument("--peers", nargs="*", default=installed_peers(), choices=installed_peers())
    parser.add_argument("--batches", nargs="+", type=int, default=[8, 16, 32], help="batch sizes to try for each peer")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    checkpoint, precision = locate(arguments.model).folder, arguments.precision
    config = json.loads((checkpoint / "config.json").read_text())
    peers = [name for name in arguments.peers if precision in PRECISIONS[name]]
    if left_out := [name for name in arguments.peers if name not in peers]:
        print(f"warning: {precision} is not set up for {', '.join(left_out)}", file=sys.stderr)
    output = HERE / "results" / f"compare-{'cpu' if on_cpu() else 'gpu'}.json"
    report = json.loads(output.read_text()) if output.exists() else {}
    if (report.get("hardware"), report.get("model")) != (hardware(), arguments.model):
        report = {"hardware": hardware(), "model": arguments.model, "rows": []}
    limits = measure_limits()

    with ExitStack() as stack:
        workers = {}
        for name in ("accel", *peers):
            dtype = "auto" if name == "accel" and precision in ("float16", FULL) else precision
            workers[name] = Worker(name, model_for(name, checkpoint, precision), dtype)
            stack.callback(workers[name].close)
        for name in arguments.workloads:
            workload = draw_workload(name, config["vocab_size"], on_cpu())
            job = {"prompts": workload.prompts, "lengths": workload.output_lengths, "temperature": workload.temperature}
            if workload.as_text:
                job["texts"] = load_tokenizer(checkpoint).batch_decode(workload.prompts)
            engines = measure(workers, job, arguments.repeats, arguments.batches)
            least = least_seconds(config, workload, precision, limits)
            row = {
                "workload": name,
                "precision": precision,
                "versions": {"jax": version("jax")} | {peer: version(peer) for peer in peers if peer in MODULES},
                "limits": limits,
                "share_of_limit": least / statistics.median(engines["accel"]["seconds"]),
                "engines": engines,
            }
            same = name, precision, set(engines)
            kept = [old for old in report["rows"] if (old["workload"], old["precision"], set(old["engines"])) != same]
            report["rows"] = [*kept, row]
            output.write_text(json.dumps(report, indent=1) + "\n")
    draw_chart(report, output.with_suffix(".png"))
    print(table(report))


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main()
