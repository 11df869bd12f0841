"""Constraints, bias and penalties before a token is drawn, and its log-probability and alternatives after."""

import jax

from accel_kernels.arguments import check_array, check_count
from accel_kernels.backend import TRITON, Backend, resolve
from accel_kernels.processors import reference, xla
from accel_kernels.processors.options import Constraints, Processors, RawLogits, TopLogprobs


def process_logits(
    logits: jax.Array,
    requests: jax.Array,
    processors: Processors,
    constraints: Constraints,
    *,
    backend: Backend = "auto",
) -> tuple[jax.Array, RawLogits]:
    """Applies each row's constraint, bias, `min_tokens` and penalties, in that order.

    Stop tokens are not held back if nothing else is possible. The repetition penalty divides a positive logit, and
    multiplies any other, of each token in the prompt or the output. The other two subtract, and count the output alone.

    Args:
        logits: float32 (B, V). The Triton kernel updates them in place, so XLA copies them if they are used again.
        requests: int32 (B,) each row's entry in `processors`, or -1 to leave the row as it is.

    Returns:
        The logits to sample from, and what `top_logprobs` needs of those that were given.
    """
    backend = resolve(backend)
    check_array("logits", logits, ("B", "V"), ("float32",))
    check_array("requests", requests, logits.shape[:1], ("int32",))
    _check_processors(processors)
    _check_constraints(constraints, logits.shape[1])
    if backend not in TRITON:
        return (reference if backend == "reference" else xla).process(logits, requests, processors, constraints)
    from accel_kernels.processors import kernel

    return kernel.process(logits, requests, processors, constraints, backend=backend)


def top_logprobs(raw: RawLogits, tokens: jax.Array, *, most: int, backend: Backend = "auto") -> TopLogprobs:
    """The rank and log-probability of each row's token, and its likeliest alternatives, before any processor.

    A row has as many alternatives as its request asked for, up to `most`. The other entries may hold anything.

    Args:
        raw: from `process_logits` with the same backend.
        tokens: int32 (B,).
    """
    backend = resolve(backend)
    if not isinstance(raw, RawLogits) or (raw.maxima is not None) != (backend in TRITON):
        raise TypeError("raw must come from process_logits with the same backend")
    check_array("tokens", tokens, raw.logits.shape[:1], ("int32",))
    most = check_count("most", most)
    if backend not in TRITON:
        return (reference if backend == "reference" else xla).top_logprobs(raw, tokens, most)
    from accel_kernels.processors import kernel

    return kernel.top_logprobs(raw, tokens, most, backend=backend)


def _check_processors(processors: Processors) -> None:
    check_array("processors.tokens", processors.tokens, ("S", "width"), ("int32",))
    count = len(processors.tokens)
    check_array("processors.bias_ids", processors.bias_ids, (count, "K"), ("int32",))
    check_array("processors.bias", processors.bias, processors.bias_ids.shape, ("float32",))
    check_array("processors.stop_ids", processors.stop_ids, (count, "M"), ("int32",))
    for name in ("lengths", "prompt_lengths", "min_tokens", "automaton", "state", "alternatives"):
        check_array(f"processors.{name}", getattr(processors, name), (count,), ("int32",))
    for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        check_array(f"processors.{name}", getattr(processors, name), (count,), ("float32",))


def _check_constraints(constraints: Constraints, vocabulary: int) -> None:
    check_array("constraints.token_class", constraints.token_class, ("automata", vocabulary), ("uint16",))
    for name in ("classes", "start"):
        check_array(f"constraints.{name}", getattr(constraints, name), constraints.token_class.shape[:1], ("int32",))
    check_array("constraints.next_state", constraints.next_state, ("entries",), ("int32",))
