"""Records a JAX trace, and sums the device's time in it by the stage of the loop that each operation came from."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from accel.errors import RequestError

STAGES = "schedule", "pack", "model", "sample"
OTHER = "other"
LISTED_NODES = 12
# Parts of a scope that JAX adds for control flow and transformations.
_WRAPPERS = re.compile(r"\b(?:(?:while|body|cond|closed_call|shard_map|branch_\d+_fun)/)|\b(?:jit|vmap)\(.*")


@contextmanager
def profiled(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Writes a trace of the block under `folder`, for XProf or Perfetto, then prints time by stage to stderr."""
    folder, options = Path(folder), jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the host, and fill the trace with tracing and compiling
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(f"{folder}: cannot hold a profile: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise RequestError(f"{folder}: cannot hold a profile: it is not writable")
    with jax.profiler.trace(str(folder), profiler_options=options):
        yield
    trace = max(folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda path: path.stat().st_mtime)
    print(*_report(_seconds_by_scope(trace.read_bytes())), f"Trace: {trace.parent}", sep="\n", file=sys.stderr)


def _report(seconds: dict[str, float]) -> Iterator[str]:
    total, stages, nodes = sum(seconds.values()), Counter[str](), Counter[str]()
    if not total:
        yield "The trace holds no work of the device."
        return
    for scope, time in seconds.items():
        stage, node = _place(scope)
        stages[stage] += time  # type: ignore[assignment]
        if stage == "model":
            nodes[node] += time  # type: ignore[assignment]

    def line(name: str, time: float) -> str:
        return f"{name:60.60}{1000 * time:12,.2f}{time / total:8.1%}"

    yield f"{'Time in operations, by stage':60}{'ms':>12}{'share':>8}"
    for stage in (*STAGES, OTHER):
        yield line(stage, stages[stage])
        if stage == "model":
            yield from (line(f"  {node[-58:]}", time) for node, time in nodes.most_common(LISTED_NODES))


def _place(scope: str) -> tuple[str, str]:
    """The stage of an operation, and its graph node with the layer's number left out."""
    found = re.search(rf"(?:^|/)({'|'.join(STAGES)})/(.*)", scope)
    if found is None:
        return OTHER, ""
    node = _WRAPPERS.sub("", found[2]).rpartition("/")[0]  # the last part is the primitive
    return found[1], re.sub(r"(?<=[./_])\d+(?=[./_]|$)", "*", node) or "(between nodes)"


def _seconds_by_scope(trace: bytes) -> dict[str, float]:
    scopes, seconds = _scopes(trace), defaultdict[str, float](float)
    by_size = sorted(scopes.values(), key=len, reverse=True)
    profile = jax.profiler.ProfileData.from_serialized_xspace(trace)
    devices = [plane for plane in profile.planes if plane.name.startswith("/device:")]
    for line in (line for plane in devices or profile.planes for line in plane.lines):
        for event in line.events:
            stats = dict(event.stats)
            if "hlo_op" in stats:
                # In a CUDA graph the operation is the whole graph, but a kernel bears the name of its own.
                # A program from the compilation cache runs under the number that it had when it was compiled.
                names = _plain(event.name), _plain(stats["hlo_op"])
                programs = scopes.get(int(stats.get("program_id", -1)), {}), *by_size
                scope = next((program[name] for program in programs for name in names if name in program), "")
                if scope is not None or devices:
                    seconds[scope or ""] += event.duration_ns / 1e9
    return seconds


def _scopes(trace: bytes) -> dict[int, dict[str, str | None]]:
    """For each program, the scope of each operation; None for control flow, whose parts are timed themselves.

    The trace carries its programs, but JAX does not expose them. The numbers are fields of XLA's xplane and hlo protos.
    """
    programs: dict[int, dict[str, str | None]] = {}
    for plane in _field(trace, 1):
        if _field(plane, 2) != [b"/host:metadata"]:
            continue
        for program in _field(plane, 4, 2):  # event_metadata, its values
            number = re.search(rb"\((\d+)\)$", b"".join(_field(program, 2)))  # its name, as in jit_loop(12)
            scopes = programs[int(number[1]) if number else -1] = {}
            for instruction in _field(program, 5, 6, 1, 3, 2):  # stats, bytes, module, computations, instructions
                name, opcode, scope = (b"".join(_field(instruction, *path)).decode() for path in ([1], [2], [7, 2]))
                is_control = opcode in ("while", "conditional", "call") and b"xla_cpu_small_call" not in instruction
                scopes[_plain(name)] = None if is_control else scope
    return programs


def _field(message: bytes, *path: int) -> list[Any]:
    """The values at a path of field numbers in a protobuf message."""
    values = [field.data for field in UnknownFieldSet(Empty.FromString(message)) if field.field_number == path[0]]
    return [leaf for value in values for leaf in _field(value, *path[1:])] if path[1:] else values


def _plain(name: str) -> str:
    return name.replace(".", "_").replace("-", "_")
