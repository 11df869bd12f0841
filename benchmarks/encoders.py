"""Models with an encoder beside a CPU peer, in float32, with equal threads and greedy decoding.

    python benchmarks/encoders.py [whisper] [t5] [minilm]

whisper: whisper-tiny on 32 clips, from samples to tokens, against CTranslate2 with transformers' mel front end.
t5: flan-t5-small on 64 ragged prompts, from text to tokens, against CTranslate2.
minilm: all-MiniLM-L6-v2 on 2,000 mixed texts, from text to embeddings, against onnxruntime with sorted batches.

Each engine has a process of its own and every core that this one may use; `taskset` gives them fewer. A ratio above 1
means that accel is faster. Results are merged into benchmarks/results/encoders.json, under the machine's name.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import encoders_workloads as workloads
import numpy as np
from peers import THREADS
from usage_reports import switch_off_for_benchmarks

HERE = Path(__file__).resolve().parent
EMBEDDING_TOLERANCE = 1e-4
LEAST_AGREEMENT = 0.9  # a near tie may fall either way, and all later tokens then differ

Run = dict[str, Any]  # seconds, front_end_seconds, outputs, peak_mb


class Case(NamedTuple):
    peer: str
    count: int
    batches: tuple[int, ...]  # the peer gets the fastest of them


CASES = {
    "whisper": Case("ctranslate2", 32, (8, 16, 32)),
    "t5": Case("ctranslate2", 64, (16, 32, 64)),
    "minilm": Case("onnxruntime", 2000, (8, 16, 32)),
}


class Worker:
    """An engine that stays loaded, and idle, while the other runs."""

    def __init__(self, case: str, engine: str, workload: Path) -> None:
        command = [sys.executable, str(HERE / "encoders_engines.py"), case, engine, str(workload)]
        threads = dict.fromkeys(("ACCEL_NUM_THREADS", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(THREADS))
        self.engine = engine
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | threads
        )

    def run(self, count: int, batch: int = 1) -> Run:
        print(json.dumps({"count": count, "batch": batch}), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.engine} stopped; its messages are above")
        return json.loads(line)

    def close(self) -> None:
        self.process.communicate()


def measure(name: str, inputs: list[Any], batches: list[int], rounds: int) -> dict[str, Any]:
    """The peer's run at its best batch size is its first; after that the engines take turns."""
    count, peer_name = len(inputs), CASES[name].peer
    with ExitStack() as stack:
        workload = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "inputs.pickle"
        workload.write_bytes(pickle.dumps(inputs))
        peer = stack.enter_context(closing(Worker(name, peer_name, workload)))
        peer.run(min(count, batches[0]), batches[0])  # first, or its downloads would change the folder being converted
        accel = stack.enter_context(closing(Worker(name, "accel", workload)))
        accel.run(count)  # compiles every program that the timed runs need
        tried = {batch: peer.run(count, batch) for batch in batches}
        best = min(tried, key=lambda batch: tried[batch]["seconds"])
        ours, theirs = [accel.run(count)], [tried[best]]
        for _ in range(rounds - 1):
            theirs.append(peer.run(count, best))
            ours.append(accel.run(count))

    pairs = list(zip(ours, theirs, strict=True))
    results = {
        "inputs": count,
        "threads": THREADS,
        "versions": {package: version(package) for package in ("jax", peer_name)},
        "accel": summary(ours),
        peer_name: summary(theirs)
        | {"batch": best, "tried": {n: round(run["seconds"], 3) for n, run in tried.items()}},
        "accel_ratio": spread([other["seconds"] / own["seconds"] for own, other in pairs]),
    }
    if theirs[0]["front_end_seconds"]:  # accel's overlaps with its loop, so it cannot be taken out as well
        ratios = [(other["seconds"] - other["front_end_seconds"]) / own["seconds"] for own, other in pairs]
        results["accel_ratio_without_the_peers_front_end"] = spread(ratios)
    compare = compare_embeddings if name == "minilm" else compare_tokens
    return results | compare(ours[-1]["outputs"], theirs[-1]["outputs"])


def summary(runs: list[Run]) -> dict[str, Any]:
    return {"seconds": [round(run["seconds"], 3) for run in runs], "peak_mb": round(runs[-1]["peak_mb"])}


def spread(values: list[float]) -> list[float]:
    return [round(value, 3) for value in (min(values), statistics.median(values), max(values))]


def compare_tokens(ours: list[list[int]], theirs: list[list[int]]) -> dict[str, Any]:
    same = sum(own == other for own, other in zip(ours, theirs, strict=True))
    return {
        "output_tokens": {"accel": sum(map(len, ours)), "peer": sum(map(len, theirs))},
        "same_tokens": [same, len(ours)],
        "agree": same >= LEAST_AGREEMENT * len(ours),
    }


def compare_embeddings(ours: list[list[float]], theirs: list[list[float]]) -> dict[str, Any]:
    difference = float(np.abs(np.subtract(ours, theirs)).max())
    return {"largest_difference": float(f"{difference:.2g}"), "agree": difference <= EMBEDDING_TOLERANCE}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--media", type=Path, default=HERE.parents[1] / "shared/encoders/media", help="recorded speech")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batches", nargs="+", type=int, help="batch sizes to try for the peer")
    parser.add_argument("--count", type=int, help="another number of inputs; the result is then only printed")
    arguments = parser.parse_args()
    chosen = arguments.cases or list(CASES)
    if set(chosen) - set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")

    os.environ["JAX_PLATFORMS"] = "cpu"  # as the peers are
    from accel.bench.generate import hardware

    draw = {
        "whisper": lambda n: workloads.clips(n, arguments.media),
        "t5": workloads.prompts,
        "minilm": workloads.texts,
    }
    inputs = {name: draw[name](arguments.count or CASES[name].count) for name in chosen}
    output = HERE / "results" / "encoders.json"
    report = json.loads(output.read_text()) if output.exists() else {}
    disagreeing = []
    for name in chosen:
        batches = sorted({min(batch, len(inputs[name])) for batch in arguments.batches or CASES[name].batches})
        results = report.setdefault(hardware(), {})[name] = measure(name, inputs[name], batches, arguments.rounds)
        print(name, json.dumps(results), flush=True)
        if arguments.count is None:
            output.write_text(json.dumps(report, indent=1) + "\n")
        if not results["agree"]:
            disagreeing.append(name)
    if disagreeing:
        raise SystemExit(f"the engines' outputs differ in {', '.join(disagreeing)}, so their times are not comparable")


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main()
