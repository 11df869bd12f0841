"""Draws the next token of each row."""

import functools

import jax

from accel_kernels.arguments import FLOATS, check_array
from accel_kernels.backend import TRITON, Backend, on_cpu, resolve
from accel_kernels.rows import over_rows
from accel_kernels.sampling import native, reference, xla

MAX_VOCABULARY = 2**20


def sample(
    logits: jax.Array,
    *,
    temperature: jax.Array,
    top_k: jax.Array,
    top_p: jax.Array,
    min_p: jax.Array,
    seed: jax.Array,
    counter: jax.Array,
    backend: Backend = "auto",
) -> jax.Array:
    """One token for each row of `logits` [B, V], as int32[B]. A row's token depends on that row alone.

    Tokens are ordered by falling logit, ties by rising id, and filtered by min-p, top-k and then top-p. The result is
    the first kept id at which the running probability, in vocabulary order, reaches a uniform number. Arithmetic is
    float32. A NaN logit counts as -inf, and a row of nothing else gives 0.

    Args:
        temperature: float32[B], raised to 1e-6. For a plain argmax set `top_k` to 1; 0 alone draws among tied maxima.
        top_k: int32[B]. Keeps exactly that many tokens; off at 0 or less.
        top_p: float32[B]. Keeps a token while those before it hold less than this share of what top-k left; off at 1.
        min_p: float32[B]. Keeps tokens at least this likely relative to the best; off at 0.
        seed, counter: uint32[B, 2], the low and high halves of 64-bit values. The uniform number is the top 53 bits
            of Threefry-2x64 with key (seed, 0) and counter (counter, 0). Advance the counter for each token.
    """
    backend = resolve(backend)
    check_array("logits", logits, ("B", "V"), FLOATS)
    rows, vocabulary = logits.shape
    if vocabulary > MAX_VOCABULARY:
        raise ValueError(f"logits may have at most {MAX_VOCABULARY} columns, got {vocabulary}")
    for name, setting in (("temperature", temperature), ("top_p", top_p), ("min_p", min_p)):
        check_array(name, setting, (rows,), ("float32",))
    check_array("top_k", top_k, (rows,), ("int32",))
    check_array("seed", seed, (rows, 2), ("uint32",))
    check_array("counter", counter, (rows, 2), ("uint32",))

    arguments = logits, reference.Controls(temperature, top_k, top_p, min_p, seed, counter)
    if backend in ("native", "xla") and on_cpu():
        return over_rows((native if backend == "native" else xla).sample, arguments)
    if backend not in TRITON:  # off the CPU each turn of an XLA search would wait for the host
        return reference.sample(*arguments)
    from accel_kernels.sampling import kernel

    return over_rows(functools.partial(kernel.sample, backend=backend), arguments)
