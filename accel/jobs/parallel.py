"""Data parallelism on one machine: an engine in a process of its own for each GPU. The parent alone writes.

A worker asks for rows when it wants them and waits for the answer, so neither side can block on a full pipe.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import subprocess
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from accel.errors import AccelError, RequestError
from accel.jobs.results import Result
from accel.jobs.rows import Row, take
from accel.jobs.work import Work
from accel.jobs.worker import Worker

log = logging.getLogger(__name__)

CHUNK_ROWS = 256
RESTARTS = 2  # of one worker, with no result in between
_MORE = "more"


@dataclass
class _Seat:
    """One worker's devices and rows, which outlast its process."""

    index: int
    devices: str | None
    workers: int  # in all; on a CPU they divide the cores
    share: int  # rows that it may still take; without a limit, the first to start would read a small job whole
    held: dict[int, Row] = field(default_factory=dict)  # sent and not yet answered
    resend: list[Row] = field(default_factory=list)
    restarts: int = 0
    process: Any = None


def run_in_processes(workers: int, work: Work, rows: Iterable[Row], count: int) -> Generator[Result, None, None]:
    devices = assign_devices(workers, work.engine.get("tensor_parallel_size", 1), visible_gpus())
    seats = [
        _Seat(i, devices[i], min(workers, count), len(range(i, count, workers))) for i in range(min(workers, count))
    ]
    source = iter(rows)
    live: dict[Any, _Seat] = {}  # by pipe
    try:
        for seat in seats:
            live[_start(seat, work)] = seat
        while count:
            ready: list[Any] = wait(list(live))
            for pipe in ready:
                seat = live[pipe]
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    del live[pipe]
                    pipe.close()
                    if _needs_restart(seat):
                        live[_start(seat, work)] = seat
                    continue
                if isinstance(message, Result):
                    del seat.held[message.number]
                    seat.restarts, count = 0, count - 1
                    yield message
                elif message == _MORE:
                    chunk = _next_chunk(seat, source)
                    with suppress(OSError):  # a worker that has died is noticed at the next read
                        pipe.send(chunk)
                else:
                    raise message
        for seat in seats:
            seat.process.join(5)  # for its closing line
    finally:
        for process in (seat.process for seat in seats if seat.process is not None):
            process.kill()
            process.join()


def visible_gpus() -> list[str]:
    """Values for CUDA_VISIBLE_DEVICES, found without JAX, which would take memory on each."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, chosen.split(",")) if name not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def assign_devices(workers: int, each: int, gpus: list[str]) -> list[str | None]:
    if not gpus:
        log.info("No GPU is visible, so the %d workers share the CPU", workers)
        return [None] * workers
    if workers * each > len(gpus):
        raise RequestError(f"--data-parallel {workers} needs {workers * each} GPUs, and {len(gpus)} are visible")
    return [",".join(gpus[index * each : (index + 1) * each]) for index in range(workers)]


def _next_chunk(seat: _Seat, source: Iterator[Row]) -> list[Row]:
    if seat.resend:
        chunk, seat.resend = seat.resend, []
        return chunk
    chunk = take(source, min(CHUNK_ROWS, seat.share))
    seat.share -= len(chunk)
    seat.held.update((row.number, row) for row in chunk)
    return chunk


def _needs_restart(seat: _Seat) -> bool:
    seat.process.join()
    if not (seat.held or seat.share):
        return False
    code = seat.process.exitcode
    cause = f"worker {seat.index} " + (f"was killed by signal {-code}" if code < 0 else f"ended with status {code}")
    if seat.restarts == RESTARTS:
        raise ChildProcessError(f"{cause}, and {RESTARTS} restarts did not help")
    log.warning("%s; starting it again with its %d unfinished rows", cause, len(seat.held))
    seat.restarts, seat.resend = seat.restarts + 1, list(seat.held.values())
    return True


def _start(seat: _Seat, work: Work) -> Connection:
    context = multiprocessing.get_context("spawn")  # neither CUDA nor JAX's threads survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, work, seat.index, seat.devices, seat.workers), daemon=True)
    process.start()
    seat.process = process
    theirs.close()
    return ours


def _serve(pipe: Connection, work: Work, index: int, devices: str | None, workers: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    if devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices  # read when JAX first uses a device, which it has not
    elif not os.environ.get("ACCEL_NUM_THREADS"):
        from accel_kernels.native import thread_count  # imports JAX, which the parent has no need of

        os.environ["ACCEL_NUM_THREADS"] = str(max(thread_count() // workers, 1))
    logging.basicConfig(format=f"accel: worker {index}: %(message)s")
    logging.getLogger("accel").setLevel(logging.INFO)

    def rows() -> Iterator[Row]:
        while True:
            pipe.send(_MORE)
            if not (chunk := pipe.recv()):
                return
            yield from chunk

    try:
        try:
            for result in Worker(work).run(rows()):
                pipe.send(result)
        except AccelError as error:
            pipe.send(error)
    except (EOFError, ConnectionError):  # the parent has gone
        os._exit(1)
