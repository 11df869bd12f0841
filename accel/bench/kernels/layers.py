"""The shapes of the kernels of experts, adapters and recurrent layers."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

import accel_kernels as kernels
from accel.bench.kernels.problem import Amount, Count, Problem, Shape
from accel_kernels import Backend


def _even_choice(rows: int, chosen: int, groups: int) -> np.ndarray:
    return np.random.default_rng(0).random((rows, groups)).argsort(1)[:, :chosen].astype(np.int32)


class ExpertProduct(Shape, frozen=True, kw_only=True):
    """The first product of a mixture of experts, with its sort. Each row chooses at random."""

    kernel: ClassVar[str] = "grouped_matmul"

    rows: Count
    hidden: Count
    expert_ffn: Count
    experts: Count
    chosen: Count
    bits: Literal[0, 4, 8] = 0  # in blocks of 32

    def __post_init__(self) -> None:
        if self.chosen > self.experts:
            raise ValueError(f"chosen must be at most experts = {self.experts}, got {self.chosen}")

    def problem(self, key: jax.Array) -> Problem:
        keys, stack = jax.random.split(key, 3), (self.experts, 2 * self.expert_ffn)
        arguments = *self.normal(keys[0], (self.rows, self.hidden)), jnp.asarray(self._groups())
        if not self.bits:
            return Problem((*arguments, *self.normal(keys[1], (*stack, self.hidden), spread=self.hidden**-0.5)))
        blocks = *stack, -(-self.hidden // 32)
        codes = jax.random.bits(keys[1], (*blocks, 4 * self.bits), jnp.uint8)
        scales = self.normal(keys[2], blocks, spread=0.1 / 2**self.bits)
        return Problem((*arguments, codes, *scales), options=(("bits", self.bits), ("block_size", 32)))

    def ours(self, backend: Backend) -> Callable[..., Any]:
        def product(x: jax.Array, groups: jax.Array, weight: jax.Array, *scales: jax.Array, **form: Any) -> jax.Array:
            routes = kernels.route(groups, self.experts, backend=backend)
            return kernels.grouped_matmul(x, weight, routes, *scales, **form, backend=backend)

        return product

    def _groups(self) -> np.ndarray:
        return _even_choice(self.rows, self.chosen, self.experts)

    def bytes(self) -> int:
        each = self.bits / 8 + self.itemsize / 32 if self.bits else self.itemsize
        weights = len(np.unique(self._groups())) * 2 * self.expert_ffn * self.hidden * each
        return int(weights) + self.rows * (self.hidden + 2 * self.chosen * self.expert_ffn) * self.itemsize

    def flops(self) -> int:
        return 4 * self.rows * self.chosen * self.hidden * self.expert_ffn


class LowRankUpdate(Shape, frozen=True, kw_only=True):
    """LoRA on a square projection, with its sort. Each row has one of the adapters."""

    kernel: ClassVar[str] = "add_low_rank"
    in_place: ClassVar[bool] = True

    rows: Count
    hidden: Count
    rank: Count = 16
    adapters: Count = 4

    def problem(self, key: jax.Array) -> Problem:
        keys, rows, factor = jax.random.split(key), (self.rows, self.hidden), (1, self.adapters, self.rank, self.hidden)
        factors = self.normal(keys[0], factor, factor, spread=self.hidden**-0.5)
        return Problem(
            (*self.normal(keys[1], rows, rows), *factors, jnp.asarray(_even_choice(self.rows, 1, self.adapters)))
        )

    def ours(self, backend: Backend) -> Callable[..., Any]:
        def update(y: jax.Array, x: jax.Array, down: jax.Array, up: jax.Array, groups: jax.Array) -> Any:
            routes = kernels.route(groups, self.adapters, backend=backend)
            return (kernels.add_low_rank(y, x, down, up, routes, backend=backend),)

        return update

    def bytes(self) -> int:
        return (3 * self.rows + 2 * min(self.rows, self.adapters) * self.rank) * self.hidden * self.itemsize

    def flops(self) -> int:
        return 4 * self.rows * self.hidden * self.rank


class Recurrent(Shape, frozen=True, kw_only=True):
    """`batch` sequences that decode one token, then `prompts` sequences that have a chunk of `prompt` tokens."""

    in_place: ClassVar[bool] = True

    state_heads: Count
    state_dim: Count
    batch: Amount = 0
    prompts: Amount = 0
    prompt: Count = 128

    def __post_init__(self) -> None:
        if not self.sequences:
            raise ValueError("batch or prompts must be at least 1")

    @property
    def sequences(self) -> int:
        return self.batch + self.prompts

    @property
    def tokens(self) -> int:
        return self.batch + self.prompts * self.prompt

    def states(self, key: jax.Array, *shape: int) -> tuple[jax.Array, kernels.StateBatch]:
        rows, counts = np.arange(self.sequences), np.array([1] * self.batch + [self.prompt] * self.prompts)
        sizes = {"num_tokens": self.tokens, "num_rows": self.sequences}
        batch = kernels.state_batch(counts, rows, rows, **sizes, decoding=not self.prompts)
        return jax.random.normal(key, (1, self.sequences, *shape), jnp.float32), batch


class DeltaRule(Recurrent, frozen=True, kw_only=True):
    kernel: ClassVar[str] = "linear_attention"

    def problem(self, key: jax.Array) -> Problem:
        keys, heads = jax.random.split(key, 3), (self.tokens, self.state_heads)
        qkv = self.normal(keys[0], *[(*heads, self.state_dim)] * 3, spread=self.state_dim**-0.5)
        decay, beta = jax.random.uniform(keys[1], (2, *heads), jnp.float32)
        states = self.states(keys[2], self.state_heads, self.state_dim, self.state_dim)
        return Problem((*states, *qkv, -0.1 * decay[..., None], beta))

    def ours(self, backend: Backend) -> Callable[..., Any]:
        return lambda states, batch, q, k, v, *gates: kernels.linear_attention(
            q, k, v, states, batch, *gates, layer=0, backend=backend
        )

    def bytes(self) -> int:
        return (
            self.state_heads * self.state_dim * (8 * self.sequences * self.state_dim + 4 * self.tokens * self.itemsize)
        )

    def flops(self) -> int:
        return 6 * self.tokens * self.state_heads * self.state_dim**2


class Convolution(Recurrent, frozen=True, kw_only=True):
    """Over a delta net's queries, keys and values."""

    kernel: ClassVar[str] = "causal_conv"

    taps: Literal[2, 3, 4] = 4

    @property
    def channels(self) -> int:
        return 3 * self.state_heads * self.state_dim

    def problem(self, key: jax.Array) -> Problem:
        keys = jax.random.split(key)
        inputs = self.normal(keys[0], (self.tokens, self.channels), (self.channels, self.taps))
        return Problem((*self.states(keys[1], self.taps - 1, self.channels), *inputs))

    def ours(self, backend: Backend) -> Callable[..., Any]:
        return lambda states, batch, x, weight: kernels.causal_conv(
            x, weight, states, batch, layer=0, silu=True, backend=backend
        )

    def bytes(self) -> int:
        return self.channels * (8 * self.sequences * (self.taps - 1) + (2 * self.tokens + self.taps) * self.itemsize)
