"""Scores given tokens straight from hidden states."""

import functools

import jax

from accel_kernels.arguments import FLOATS, check_array, check_positive
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.logprobs import reference, xla
from accel_kernels.logprobs.reference import Head, TokenLogprobs
from accel_kernels.rows import over_rows


def token_logprobs(
    hidden: jax.Array,
    weight: jax.Array,
    tokens: jax.Array,
    bias: jax.Array | None = None,
    *,
    vocabulary_axis: int = 0,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> TokenLogprobs:
    """The log-probability of one token for each row of `hidden` [T, H], without building the [T, V] logits.

    The logits are `hidden @ weight.T + bias`, summed and kept in float32, then `softcap * tanh(logits / softcap)`.

    Args:
        weight: [V, H], or [H, V] with `vocabulary_axis=1`; of the type of `hidden`.
        tokens: int32[T]. An id outside the vocabulary, such as -1 for padding, has log-probability -inf.
        bias: [V].
    """
    backend = resolve(backend)
    check_array("hidden", hidden, ("T", "H"), FLOATS)
    if vocabulary_axis not in (0, 1):
        raise ValueError(f"vocabulary_axis must be 0 or 1, got {vocabulary_axis!r}")
    rows, width = hidden.shape
    check_array("weight", weight, (width, "V") if vocabulary_axis else ("V", width), (hidden.dtype.name,))
    check_array("tokens", tokens, (rows,), ("int32",))
    if bias is not None:
        check_array("bias", bias, (weight.shape[vocabulary_axis],), FLOATS)
    softcap = None if softcap is None else check_positive("softcap", softcap)

    head = Head(weight, bias, vocabulary_axis, softcap)
    if backend not in TRITON:
        return (reference if backend == "reference" else xla).token_logprobs(hidden, tokens, head)
    from accel_kernels.logprobs import kernel

    return over_rows(functools.partial(kernel.token_logprobs, backend=backend), [hidden, tokens], [head])
