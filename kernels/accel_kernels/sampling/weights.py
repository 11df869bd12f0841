"""Triton functions that turn a row's logits into the weights from which a token is drawn."""

# ruff: noqa: ANN001, ANN201
import triton
import triton.language as tl

from accel_kernels.sampling import reference

GROUP = tl.constexpr(128)  # tokens
TILE = tl.constexpr(64)  # groups in the shortlist, and in one step along a row
INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(reference.LARGEST)
MIN_TEMPERATURE = tl.constexpr(reference.MIN_TEMPERATURE)


@triton.jit
def load_logits(logits_ptr, ids, VOCABULARY: tl.constexpr):
    """As `reference.comparable`."""
    values = tl.load(logits_ptr + ids, mask=ids < VOCABULARY, other=-INF).to(tl.float32)
    return tl.where(values == values, tl.minimum(values, LARGEST), -INF)


@triton.jit
def sharpness_of(temperature):
    """The factor that turns a difference of logits into a power of two."""
    return 1.4426950408889634 / tl.where(temperature > MIN_TEMPERATURE, temperature, MIN_TEMPERATURE)


@triton.jit
def weight(values, peak, sharpness, min_p):
    weights = tl.exp2((values - peak) * sharpness)
    return tl.where(weights >= min_p, weights, 0.0)  # which also turns the NaN of -inf - -inf into 0


@triton.jit
def reach(amounts, ids, target):
    """The first positive entry whose running sum reaches `target` (else the last one), and the sum before it."""
    last = tl.max(tl.where(amounts > 0, ids, 0))
    found = tl.min(tl.where((amounts > 0) & (tl.cumsum(amounts, 0) >= target), ids, last))
    return found, tl.sum(tl.where(ids < found, amounts, 0.0))


@triton.jit
def kept(values, ids, last, last_id, peak, sharpness, min_p, TIES: tl.constexpr):
    """The weight of each token up to the prefix's end; or with TIES, 1 for each token whose logit is `last`."""
    if TIES:
        amounts = (values == last).to(tl.float32)
    else:
        inside = (values > last) | ((values == last) & (ids <= last_id))
        amounts = tl.where(inside, weight(values, peak, sharpness, min_p), 0.0)
    return amounts
