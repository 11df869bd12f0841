"""The shapes of the kernels around attention."""

import math
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import msgspec

from accel.bench.kernels.problem import Amount, Count, Judge, Problem, Shape, same_form
from accel_kernels.sampling.reference import Controls, kept_weights

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
DRAW_TOLERANCE = 1e-4  # of probability: float32 sums over a vocabulary, and the few tokens by which they move top-p


class Norm(Shape, frozen=True, kw_only=True):
    kernel: ClassVar[str] = "add_rms_norm"

    rows: Count
    hidden: Count

    def problem(self, key: jax.Array) -> Problem:
        shape = self.rows, self.hidden
        return Problem(tuple(self.normal(key, shape, shape, shape[1:])), options=(("eps", 1e-6),))

    def bytes(self) -> int:
        return (4 * self.rows + 1) * self.hidden * self.itemsize


class Activation(Shape, frozen=True, kw_only=True):
    """SiLU, with the gate and its partner in one array."""

    kernel: ClassVar[str] = "gated_activation"

    rows: Count
    ffn: Count

    def problem(self, key: jax.Array) -> Problem:
        return Problem(tuple(self.normal(key, (self.rows, 2 * self.ffn))))

    def bytes(self) -> int:
        return 3 * self.rows * self.ffn * self.itemsize


class QuantisedProduct(Shape, frozen=True, kw_only=True):
    """A feed-forward layer's product: `up` from hidden to ffn columns, or `down` back."""

    kernel: ClassVar[str] = "matmul_nbits"

    rows: Count
    hidden: Count
    ffn: Count
    direction: Literal["up", "down"] = "up"
    bits: Literal[2, 4, 8] = 4
    block_size: Literal[16, 32, 64, 128, 256, 512] = 32

    @property
    def sizes(self) -> tuple[int, int, int]:
        """K, N and the blocks along K."""
        depth, columns = (self.hidden, self.ffn) if self.direction == "up" else (self.ffn, self.hidden)
        return depth, columns, -(-depth // self.block_size)

    def problem(self, key: jax.Array) -> Problem:
        (depth, columns, blocks), keys = self.sizes, jax.random.split(key, 3)
        codes = jax.random.bits(keys[0], (columns, blocks, self.block_size * self.bits // 8), jnp.uint8)
        (scales,) = self.normal(keys[1], (columns, blocks), spread=0.1 / 2**self.bits)
        options = ("bits", self.bits), ("block_size", self.block_size)
        return Problem((*self.normal(keys[2], (self.rows, depth)), codes, scales), options=options)

    def bytes(self) -> int:
        depth, columns, blocks = self.sizes
        weight = columns * blocks * (self.block_size * self.bits // 8 + self.itemsize)
        return weight + self.rows * (depth + columns) * self.itemsize

    def flops(self) -> int:
        return 2 * self.rows * self.hidden * self.ffn


class Scoring(Shape, frozen=True, kw_only=True):
    kernel: ClassVar[str] = "token_logprobs"

    rows: Count
    hidden: Count
    vocabulary: Count

    def problem(self, key: jax.Array) -> Problem:
        token_key, key = jax.random.split(key)
        shapes = (self.rows, self.hidden), (self.vocabulary, self.hidden)
        tokens = jax.random.randint(token_key, (self.rows,), 0, self.vocabulary, jnp.int32)
        return Problem((*self.normal(key, *shapes, spread=self.hidden**-0.25), tokens))

    def bytes(self) -> int:
        return (self.rows + self.vocabulary) * self.hidden * self.itemsize + 16 * self.rows

    def flops(self) -> int:
        return 2 * self.rows * self.hidden * self.vocabulary


class Sampling(Shape, frozen=True, kw_only=True):
    kernel: ClassVar[str] = "sample"

    rows: Count
    vocabulary: Count
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_k: Amount = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    spread: Annotated[float, msgspec.Meta(gt=0)] = 5.0  # of the Gaussian logits; at 1 a nucleus is most of the row

    def problem(self, key: jax.Array) -> Problem:
        seed_key, key = jax.random.split(key)
        types = {"temperature": "float32", "top_k": "int32", "top_p": "float32", "min_p": "float32"}
        keywords = {name: jnp.full(self.rows, getattr(self, name), dtype) for name, dtype in types.items()}
        keywords["seed"], keywords["counter"] = jax.random.bits(seed_key, (2, self.rows, 2), jnp.uint32)
        return Problem(tuple(self.normal(key, (self.rows, self.vocabulary), spread=self.spread)), keywords)

    def bytes(self) -> int:
        return self.rows * self.vocabulary * self.itemsize

    def judge(self, problem: Problem) -> Judge:
        """A token must be one that the filters keep, with the row's draw in its step of the running probability."""
        controls = Controls(**problem.keywords)
        weights, draws = jax.jit(kept_weights)(*problem.arguments, controls), jax.jit(Controls.draws)(controls)

        @jax.jit
        def distance(tokens: jax.Array, weights: jax.Array, draws: jax.Array) -> jax.Array:
            offsets = jnp.arange(self.vocabulary, dtype=jnp.int32) - tokens[:, None]
            before, own = (jnp.where(part, weights, 0).sum(1) / weights.sum(1) for part in (offsets < 0, offsets == 0))
            return jnp.where(own > 0, jnp.maximum(before - draws, draws - before - own), math.inf).max()

        def judge(result: Any) -> float:
            same_form(result, controls.top_k)
            return max(float(distance(result, weights, draws)), 0) / DRAW_TOLERANCE

        return judge
