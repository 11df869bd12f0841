"""The check of the device: what it is, its memory, and which kernels run on it."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import jax

from accel.api.machine import warn_of_unused_gpu
from accel.bench.emulation import gpu_is_emulated
from accel.bench.generate import hardware
from accel.doctor.checks import Finding, Step
from accel.engine.memory import GIB, gpu_memory
from accel_kernels import native, ptxas, settings
from accel_kernels.backend import gpu, on_cpu, resolve, target, why_not_faster


def describe(scratch: Path) -> Iterator[Step]:
    # The driver comes first, since it may be why JAX cannot start.
    if shutil.which("nvidia-smi") and not gpu_is_emulated():
        yield Step("nvidia-smi", _driver)
    yield Step("device", _device)
    if not on_cpu():
        yield Step("memory", _memory)
    yield Step("backend", _backend)
    if resolve("auto") == "triton":
        yield Step("assembler", lambda: Finding("ok", str(ptxas.find(target().arch))))
        yield Step("tile settings", _tile_settings)


def _driver() -> Finding:
    query = "--query-gpu=name,driver_version,memory.used,memory.total"
    answer = subprocess.run(["nvidia-smi", query, "--format=csv,noheader"], capture_output=True, text=True)
    text = "; ".join((answer.stdout + answer.stderr).strip().splitlines())
    if answer.returncode:  # as in a CUDA image on a machine with no GPU, which is no fault
        return Finding("skipped", text)
    return Finding("ok", f"name, driver, memory in use and in all: {text}")


def _device() -> Finding:
    warn_of_unused_gpu()
    if on_cpu():
        return Finding("ok", f"the CPU ({hardware()}); no GPU is checked")
    name = f"emulated {hardware()}" if gpu_is_emulated() else hardware()
    facts = [f"{jax.local_device_count()} x {name}"]
    if (nvidia := gpu()) is not None:
        facts += [f"sm_{nvidia.arch}", f"{nvidia.multiprocessors} multiprocessors"]
    facts.append(" ".join(jax.local_devices()[0].client.platform_version.split()))
    return Finding("ok", ", ".join(facts))


def _memory() -> Finding:
    memory = gpu_memory()
    if memory is None:
        return Finding("skipped", "this allocator keeps no figures")
    return Finding("ok", f"JAX takes {memory.capacity / GIB:.1f} of the card's {memory.card / GIB:.1f} GiB")


def _backend() -> Finding:
    if reason := why_not_faster():
        return Finding("ok", f"xla: plain JAX operations run in place of our kernels, and are slower, since {reason}")
    if on_cpu():
        return Finding("ok", f"native: the C++ kernels, on {native.thread_count()} threads")
    return Finding("ok", f"{resolve('auto')}: the Triton kernels")


def _tile_settings() -> Finding:
    table = settings.user_table()
    if entries := settings.read(table):
        return Finding("ok", f"the defaults, and {len(entries)} tuned entries in {table}")
    return Finding("ok", "the defaults")
