"""Times calls with cold caches, and measures the peaks that they are compared with."""

import dataclasses
import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accel.errors import UnsupportedError
from accel_kernels.backend import on_cpu

EVICTION_BYTES = 2**29  # four times the largest L2 of a GPU, and more than a core's share of any L3
EVICTION_KERNEL = "popcnt"  # XLA names a kernel after its last operation
PATIENCE = 1.0  # seconds; a slow call is repeated fewer times, but at least three


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds for one call: the median, and the 20th and 80th percentile."""

    median: float
    low: float
    high: float
    repeats: int
    launches: int | None  # kernels and copies in a call, where the profiler counted them


@jax.jit
def evict(words: jax.Array) -> jax.Array:
    """Reads all of `words` [16, n] in one kernel. Writing would leave dirty lines for the next kernel to pay for."""
    return lax.population_count(functools.reduce(jnp.bitwise_xor, words).astype(jnp.uint8))


def device_work(profile: Any) -> list[list[float]]:
    """The seconds of each kernel and copy that a GPU ran, in a list for each stretch between two evictions."""
    events = sorted(
        (event.start_ns, event.duration_ns, event.name)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU:")
        for line in plane.lines
        if line.name.startswith("Stream #")
        for event in line.events
    )
    marks = [index for index, (_, _, name) in enumerate(events) if EVICTION_KERNEL in name]
    stretches = (events[before + 1 : after] for before, after in itertools.pairwise(marks))
    return [[duration * 1e-9 for _, duration, _ in stretch] for stretch in stretches if stretch]


class Timer:
    """On a GPU a call's time is the sum of its kernels' own, from CUPTI, whichever library launched them."""

    def __init__(self, repeats: int, host_clock: bool = False) -> None:
        self.repeats, self.host_clock = repeats, host_clock or jax.default_backend() != "gpu"
        self._words = jax.jit(lambda: lax.iota(jnp.uint32, EVICTION_BYTES // 4).reshape(16, -1))()
        self._evict()

    def _evict(self) -> None:
        evict(self._words).block_until_ready()

    def _on_host(self, run: Callable[[], Any]) -> float:
        self._evict()
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    def measure(self, run: Callable[[], Any]) -> Timing:
        """`run` has been called before, so it compiles nothing, and returns only when its work is done."""
        repeats = int(np.clip(PATIENCE / self._on_host(run), 3, self.repeats))
        if self.host_clock:
            return _summary([self._on_host(run) for _ in range(repeats)], None)

        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                self._evict()  # a spare one at each end, where the profiler can lose an event
                for _ in range(repeats):
                    self._evict()
                    run()
                self._evict()
                self._evict()
            calls = [
                call
                for path in Path(folder).rglob("*.xplane.pb")
                for call in device_work(jax.profiler.ProfileData.from_file(str(path)))
            ]
        if len(calls) != repeats:
            raise UnsupportedError(
                f"the GPU's profiler (CUPTI) recorded {len(calls)} of {repeats} calls; it may be missing, forbidden "
                "or in use by another tool. --host-clock times without it"
            )
        return _summary([sum(call) for call in calls], max(map(len, calls)))

    def _best(self, function: Callable[..., Any], *arguments: Any) -> float:
        jitted = jax.jit(function)
        jitted(*arguments).block_until_ready()
        return self.measure(lambda: jitted(*arguments).block_until_ready()).low

    def overhead(self) -> float:
        """Seconds for a call that does next to nothing. On the host's clock this is the dispatch, with cold caches."""
        return self._best(jnp.negative, jnp.zeros(1, jnp.float32))

    def peaks(self, dtypes: Sequence[str]) -> dict[str, float]:
        """Bytes a second under "memory", and operations a second under each type."""
        return {"memory": self._bandwidth()} | {dtype: self._arithmetic(dtype) for dtype in dtypes}

    def _bandwidth(self) -> float:
        """Bytes a second: the best of a copy and of two ways to only read."""
        size = EVICTION_BYTES * (1 if on_cpu() else 4)
        data = jax.jit(lambda: jnp.sin(lax.iota(jnp.float32, size // 4)).reshape(-1, 4096))()
        reads = (self._best(reduce, data) for reduce in (lambda x: x.sum(1), lambda x: x.reshape(-1, 2**15).max(1)))
        return size / min(self._best(jnp.negative, data) / 2, *reads)

    def _arithmetic(self, dtype: str) -> float:
        """Operations a second of a large product of random matrices."""
        size = 2048 if on_cpu() else 8192
        a, b = jax.random.normal(jax.random.key(0), (2, size, size), jnp.float32).astype(dtype)
        out = jnp.float32 if on_cpu() else None  # XLA:CPU's fast 16-bit products give float32
        return (
            2 * size**3 / self._best(functools.partial(jnp.dot, precision="highest", preferred_element_type=out), a, b)
        )


def _summary(seconds: Sequence[float], launches: int | None) -> Timing:
    median, low, high = map(float, np.percentile(seconds, [50, 20, 80]))
    return Timing(median, low, high, len(seconds), launches)
