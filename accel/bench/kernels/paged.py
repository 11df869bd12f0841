"""The shapes of the kernels that work on the paged pool."""

import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from accel.bench.kernels.problem import Amount, Count, Judge, Problem, Shape, error_share, same_form
from accel_kernels import KVPool, RaggedBatch, make_pool, paged_attention, ragged_batch
from accel_kernels.pool import from_stored, to_stored

CHECKED_ROWS = 1024  # the reference reads a row's whole context for each row, so more would take minutes
GPU_PAGE_SIZE, CPU_PAGE_SIZE = 16, 64  # the engine's defaults


class Paged(Shape, frozen=True, kw_only=True):
    """`batch` sequences that decode one token, then `prompts` sequences that have a chunk of `prompt` tokens."""

    heads: Count
    kv_heads: Count
    head_dim: Count
    batch: Amount = 0
    context: Count = 128  # keys of a decoding sequence, its new one included
    ragged: bool = False  # draw each context between an eighth of `context` and all of it
    prompts: Amount = 0
    prompt: Count = 128
    cached: Amount = 0  # tokens before each chunk
    page_size: Count = GPU_PAGE_SIZE

    def __post_init__(self) -> None:
        if not self.batch + self.prompts:
            raise ValueError("batch or prompts must be at least 1")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads = {self.kv_heads}, got {self.heads}")

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each sequence, its new tokens and its keys after the step."""
        shortest = max(self.context // 8, 1) if self.ragged else self.context
        contexts = np.random.default_rng(0).integers(shortest, self.context + 1, self.batch)
        new = np.array([1] * self.batch + [self.prompt] * self.prompts)
        return new, np.array([*contexts, *[self.cached + self.prompt] * self.prompts])

    def block_table(self) -> np.ndarray:
        """Every page of the pool, shuffled as after long use. Spare entries are 0."""
        needed = -(-self.lengths()[1] // self.page_size)
        table = np.zeros((len(needed), needed.max()), np.int32)
        table[np.arange(needed.max()) < needed[:, None]] = np.random.default_rng(1).permutation(needed.sum())
        return table

    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(keys - new, keys) for new, keys in zip(*self.lengths(), strict=True)])

    @property
    def tokens(self) -> int:
        return self.batch + self.prompts * self.prompt

    def cache(self, key: jax.Array, dtype: str) -> tuple[KVPool, RaggedBatch]:
        table, (new, keys) = self.block_table(), self.lengths()
        scale = 1 / 32 if dtype == "int8" else None
        sizes = 1, int(table.max()) + 1, self.kv_heads, self.page_size, self.head_dim
        empty = make_pool(*sizes, dtype, k_scale=scale, v_scale=scale)
        k, v = (to_stored(half, scale, empty.k.dtype) for half in self.normal(key, sizes, sizes))  # type: ignore[arg-type]
        limits = {"num_tokens": self.tokens, "page_size": self.page_size, "max_query_len": int(new.max())}
        return KVPool(k, v, empty.k_scale, empty.v_scale), ragged_batch(table, new, keys - new, **limits)  # type: ignore[arg-type]


class Attention(Paged, frozen=True, kw_only=True):
    kernel: ClassVar[str] = "paged_attention"

    window: Amount = 0
    kv_dtype: Literal["same", "float8_e4m3fn", "int8"] = "same"
    deterministic: bool = False

    def problem(self, key: jax.Array) -> Problem:
        cache_key, key = jax.random.split(key)
        cache = self.cache(cache_key, self.dtype if self.kv_dtype == "same" else self.kv_dtype)
        options = [("layer", 0)] + [
            (name, getattr(self, name)) for name in ("window", "deterministic") if getattr(self, name)
        ]
        return Problem((*self.normal(key, (self.tokens, self.heads, self.head_dim)), *cache), options=tuple(options))

    def bytes(self) -> int:
        new, keys = self.lengths()
        read = int((np.minimum(keys, new + self.window - 1) if self.window else keys).sum())
        cache = read * self.kv_heads * (self.itemsize if self.kv_dtype == "same" else 1)
        return 2 * self.head_dim * (cache + self.tokens * self.heads * self.itemsize)

    def flops(self) -> int:
        visible = np.minimum(self.positions() + 1, self.window or math.inf)
        return 4 * int(visible.sum()) * self.heads * self.head_dim

    def judge(self, problem: Problem) -> Judge:
        """All rows must be finite. Up to CHECKED_ROWS go to the reference, each as a sequence of its own."""
        q, pool, _ = problem.arguments
        new = self.lengths()[0]
        order = np.random.default_rng(2).random(self.tokens)
        order[np.cumsum(new) - 1] = order[np.cumsum(new) - new] = -1  # each sequence's first and last row come first
        rows = np.sort(np.argsort(order)[:CHECKED_ROWS])
        table, positions = np.repeat(self.block_table(), new, 0)[rows], self.positions()[rows]
        singles = ragged_batch(table, np.ones_like(rows), positions, num_tokens=len(rows), page_size=self.page_size)
        expected = paged_attention(q[rows], pool, singles, **dict(problem.options), backend="reference")

        def judge(result: Any) -> float:
            same_form(result, q)
            return error_share(result[rows], expected) if jnp.isfinite(result).all() else math.inf

        return judge


class LatentAttention(Paged, frozen=True, kw_only=True):
    """One head of keys for all heads of queries: `head_dim` rotary channels, and the latent."""

    kernel: ClassVar[str] = "latent_attention"

    kv_heads: Literal[1] = 1
    latent: Count

    def problem(self, key: jax.Array) -> Problem:
        keys, width = jax.random.split(key, 3), self.head_dim + self.latent
        pool, batch = self.cache(keys[0], self.dtype)
        (latents,) = self.normal(keys[1], (*pool.k.shape[:4], self.latent))
        pool = KVPool(pool.k, to_stored(latents, None, pool.k.dtype))
        (q,) = self.normal(keys[2], (self.tokens, self.heads, width))
        return Problem((q, pool, batch), options=(("layer", 0), ("scale", width**-0.5)))

    def bytes(self) -> int:
        width = self.head_dim + self.latent
        return (int(self.lengths()[1].sum()) * width + self.tokens * self.heads * (width + self.latent)) * self.itemsize

    def flops(self) -> int:
        return 2 * int((self.positions() + 1).sum()) * self.heads * (self.head_dim + 2 * self.latent)


class Append(Paged, frozen=True, kw_only=True):
    """Batch QKV, with Q/K norm and a full-width rotation."""

    kernel: ClassVar[str] = "rope_append"
    in_place: ClassVar[bool] = True

    def problem(self, key: jax.Array) -> Problem:
        cache_key, angle_key, key = jax.random.split(key, 3)
        width, head = (self.heads + 2 * self.kv_heads) * self.head_dim, (self.head_dim,)
        packed, q_norm, k_norm = self.normal(key, (self.tokens, width), head, head)
        angles = 7 * jax.random.uniform(angle_key, (int(self.lengths()[1].max()), self.head_dim // 2), jnp.float32)
        keywords = {"cos": jnp.cos(angles), "sin": jnp.sin(angles), "q_norm": q_norm, "k_norm": k_norm}
        return Problem(
            (*self.cache(cache_key, self.dtype), packed), keywords, (("layer", 0), ("num_heads", self.heads))
        )

    def bytes(self) -> int:
        tables = len(np.unique(self.positions())) * 4
        return self.head_dim * (2 * self.tokens * (self.heads + 2 * self.kv_heads) * self.itemsize + tables)

    def judge(self, problem: Problem) -> Judge:
        def numbers(result: Any) -> list[jax.Array]:
            q, pool = result
            return [q, from_stored(pool.k, self.dtype), from_stored(pool.v, self.dtype)]

        expected = numbers(problem.solve(self.ours("reference")))
        return lambda result: error_share(numbers(result), expected)
