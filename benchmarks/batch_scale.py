"""Checks that `accel batch` runs in flat memory and linear time: the real command, at two sizes, on the tiny model.

    python benchmarks/batch_scale.py [--rows 10000 100000] [--json FILE]

The exit status is 1 if the larger job needs 10% more memory than the smaller, or its second half 25% more time than its
first.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from usage_reports import switch_off_for_benchmarks

MOST_MEMORY, MOST_TIME = 1.10, 1.25
ACCEL = [sys.executable, "-m", "accel"]
WORDS = ["the", "of", "river", "stone", "why", "count", "seven", "blue", "under", "light"]


def write_requests(path: Path, count: int) -> None:
    """In the OpenAI format, which keeps the most for each row. One line in a thousand is broken."""
    generator = random.Random(0)
    with path.open("w") as file:
        for index in range(count):
            message = {"role": "user", "content": " ".join(generator.choices(WORDS, k=generator.randint(2, 8)))}
            body = {"messages": [message], "max_tokens": generator.randint(1, 8), "temperature": 1.0}
            line = json.dumps(
                {"custom_id": f"id-{index}", "method": "POST", "url": "/v1/chat/completions", "body": body}
            )
            print(line[:-9] if index % 1000 == 999 else line, file=file)


def measure(folder: Path, count: int) -> dict[str, Any]:
    source, output, log = folder / "requests.jsonl", folder / "results.jsonl", folder / "log.txt"
    write_requests(source, count)
    output.unlink(missing_ok=True)
    began = time.perf_counter()
    with log.open("w") as errors:
        command = [*ACCEL, "batch", folder / "tiny", source, "-o", output, "--max-model-len=128"]
        process = subprocess.Popen(command, stderr=errors)
        sizes = []  # of the output over time, to show whether the job slows as it goes
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            sizes.append((time.perf_counter() - began, output.stat().st_size if output.exists() else 0))
            time.sleep(0.05)
        _, status, usage = ended
    seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if process.returncode != (count >= 1000) or not output.exists():
        sys.exit(log.read_text())
    with output.open() as lines:
        numbers = sorted(int(json.loads(line)["id"].removeprefix("batch_req_")) for line in lines)
    if numbers != list(range(1, count + 1)):
        sys.exit(f"of {count} rows, some are missing or repeated")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    total = output.stat().st_size
    tenths = [round(next((at for at, size in sizes if size > total * part / 10), seconds), 2) for part in range(11)]
    return {"rows": count, "seconds": round(seconds, 2), "peak_mib": round(peak_bytes / 2**20, 1), "tenths_at": tenths}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs=2, default=[10_000, 100_000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([*ACCEL, "convert", "tiny", folder / "tiny"], check=True, capture_output=True)
        measure(folder, 1)  # compiles, which would otherwise count in the first job's time and memory
        start, small, large = runs = [measure(folder, count) for count in (1, *arguments.rows)]

    small_rate, large_rate = ((run["seconds"] - start["seconds"]) / run["rows"] for run in (small, large))
    ratios = {"memory_ratio": large["peak_mib"] / small["peak_mib"], "time_per_row_ratio": large_rate / small_rate}
    machine = f"{platform.machine()}, {os.cpu_count()} cores, JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS', '')}"
    print(f"{machine}\n{'rows':>10} {'seconds':>9} {'peak MiB':>9}")
    for run in runs:
        print(f"{run['rows']:>10,} {run['seconds']:>9.1f} {run['peak_mib']:>9.1f}")
    print("seconds for each tenth of the larger job:", *(f"{b - a:.1f}" for a, b in pairwise(large["tenths_at"])))
    print("memory x{memory_ratio:.3f}; time for each row, start-up apart, x{time_per_row_ratio:.3f}".format(**ratios))
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "runs": runs, **ratios}, indent=2) + "\n")
    # Start-up varies by as much as the smaller job's rows take, so linearity is judged within the larger job.
    first, middle, last = large["tenths_at"][::5]
    sys.exit(int(ratios["memory_ratio"] >= MOST_MEMORY or last - middle >= MOST_TIME * (middle - first)))


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main()
