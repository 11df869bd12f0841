"""Threefry-2x64 with 20 rounds, on pairs of 32-bit words so that it needs no 64-bit mode."""

import jax
import jax.numpy as jnp
from jax import lax

Word = tuple[jax.Array, jax.Array]  # the low and high half of a 64-bit value

ROUNDS = 20
ROTATIONS = (16, 42, 12, 31, 16, 32, 24, 21)
KEY_PARITY = 0x1BD11BDAA9FC1A22


def _add(a: Word, b: Word) -> Word:
    low = a[0] + b[0]
    return low, a[1] + b[1] + (low < a[0]).astype(jnp.uint32)


def _rotate(word: Word, bits: jax.Array) -> Word:
    low, high = jnp.where(bits < 32, word[0], word[1]), jnp.where(bits < 32, word[1], word[0])
    bits = bits & 31  # XLA defines a shift by 32 as zero
    return low << bits | high >> (32 - bits), high << bits | low >> (32 - bits)


def first_word(seed: jax.Array, counter: jax.Array) -> Word:
    """Output word 0 for key (seed, 0) and counter (counter, 0). Both arguments are uint32[B, 2]."""
    parity = jnp.array([KEY_PARITY & 0xFFFFFFFF, KEY_PARITY >> 32], jnp.uint32)
    keys = jnp.stack([seed, jnp.zeros_like(seed), seed ^ parity])
    rotations = jnp.array(ROTATIONS, jnp.uint32)
    zero = jnp.zeros_like(seed[:, 0])

    def key(index: jax.Array) -> Word:
        word = keys[index % 3]
        return word[:, 0], word[:, 1]

    def mix(index: jax.Array, state: tuple[Word, Word]) -> tuple[Word, Word]:
        x = _add(*state)
        low, high = _rotate(state[1], rotations[index % 8])
        y = low ^ x[0], high ^ x[1]
        injection = index // 4 + 1
        keyed = _add(x, key(injection)), _add(_add(y, key(injection + 1)), (injection, zero))
        return jax.tree.map(lambda a, b: jnp.where(index % 4 == 3, a, b), keyed, (x, y))

    start = _add((counter[:, 0], counter[:, 1]), (seed[:, 0], seed[:, 1])), (zero, zero)
    return lax.fori_loop(jnp.uint32(0), jnp.uint32(ROUNDS), mix, start)[0]


def uniform(seed: jax.Array, counter: jax.Array) -> jax.Array:
    """The top 53 bits of `first_word` as a fraction, rounded once to float32. It can be 0 or 1."""
    low, high = first_word(seed, counter)
    low = low >> 11 << 11
    shift = lax.clz(high)
    # The leading 32 bits, with the last one set if any later bit is, round as the whole value would.
    leading = high << shift | low >> (32 - shift) | (low << shift != 0).astype(jnp.uint32)
    return leading.astype(jnp.float32) * lax.bitcast_convert_type((127 - 32 - shift) << 23, jnp.float32)
