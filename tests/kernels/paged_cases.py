"""Random paged batches, and attention over them in float64 NumPy that knows nothing of pages."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import KVPool, ragged_batch, share_prefixes

LAYERS, LAYER = 3, 1
GARBAGE = np.array([-1, 2**31 - 1, -(2**31), 10**6], np.int32)
# Against float64, for outputs of about 1: rounding the weights and the output costs half a unit in the last place each.
TOLERANCE = {"float32": 5e-6, "float16": 2**-9, "bfloat16": 2**-6}

_needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")]
_needs_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="works on CPU buffers")
KERNELS = [
    "xla",
    *(pytest.param(name, marks=_needs_cpu) for name in ("native", "interpret")),
    pytest.param("triton", marks=_needs_gpu),
]
every_backend = pytest.mark.parametrize("backend", ["reference", *KERNELS])


def rounded(values, dtype):
    return np.asarray(values).astype(jnp.dtype(dtype))


def wide(array):
    return np.asarray(array).astype(np.float64)


@dataclasses.dataclass
class Case:
    """Sequences as (cached, new) tokens. Whatever a step must not read is NaN, or garbage in the block table."""

    sequences: list
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    v_head_dim: int | None = None
    page_size: int = 16
    padding: int = 0
    dtype: str = "float32"
    pool_dtype: str | None = None
    scales_each_token: bool = False
    window: int | None = None
    enabled: list | None = None
    max_query_len: int | None = None
    columns: int | None = None
    pages: int | None = None
    prefixes: tuple = ()  # (sequence, an earlier one, pages of its own that are that one's)
    seed: int = 0

    def __post_init__(self):
        self.rng = rng = np.random.default_rng(self.seed)
        self.v_head_dim = self.v_head_dim or self.head_dim
        self.pool_dtype = self.pool_dtype or self.dtype
        self.cached, self.new = np.array(self.sequences, np.int32).T
        self.tokens = int(self.new.sum()) + self.padding
        self.q = rounded(rng.normal(size=(self.tokens, self.heads, self.head_dim)), self.dtype)
        self.scales, self.keys, self.values = [], [], []  # the last two as stored: (length, kv_heads, size) each
        for size, stored in ((self.head_dim, self.keys), (self.v_head_dim, self.values)):
            spread = {"int8": 25, "float8_e4m3fn": 8}.get(self.pool_dtype)
            scale = spread and (rng.uniform(0.5, 1.5, (LAYERS, self.kv_heads, size)) / spread).astype(np.float32)
            self.scales.append(scale)
            for length in self.cached + self.new:
                stored.append(rounded(rng.normal(size=(length, self.kv_heads, size)) * (spread or 1), self.pool_dtype))
        if self.scales_each_token:  # (length, kv_heads) for each sequence, over three octaves
            self.scales = [None, None]
            self.own_scales = [
                [(2 ** rng.uniform(-7, -4, keys.shape[:2])).astype(np.float32) for keys in self.keys] for _ in "kv"
            ]

        needed = -(-(self.cached + self.new) // self.page_size)
        self.pages = self.pages or int(needed.sum()) + 2
        free = iter(1 + rng.permutation(self.pages - 2))  # the first and last page are guards
        self.table = rng.choice(GARBAGE, (len(needed), self.columns or needed.max() + 1))
        for s, count in enumerate(needed):
            for column in range(self.first_key(s) // self.page_size, count if self.is_live(s) else 0):
                self.table[s, column] = next(free)
        for s, source, pages in self.prefixes:
            self.table[s, :pages] = self.table[source, :pages]
            for stored in (self.keys, self.values, *(self.own_scales if self.scales_each_token else ())):
                stored[s][: pages * self.page_size] = stored[source][: pages * self.page_size]

    def is_live(self, s):
        return self.new[s] > 0 and (self.enabled is None or self.enabled[s])

    def first_key(self, s):
        return max(0, self.cached[s] + 1 - self.window) if self.window else 0

    def rows(self):
        """(row, sequence, position) of every live token."""
        starts = self.new.cumsum() - self.new
        live = filter(self.is_live, range(len(starts)))
        return [(starts[s] + i, s, self.cached[s] + i) for s in live for i in range(self.new[s])]

    def batch(self):
        sizes = {"num_tokens": self.tokens, "page_size": self.page_size, "max_query_len": self.max_query_len}
        batch = ragged_batch(self.table, self.new, self.cached, enabled=self.enabled, **sizes)
        return share_prefixes(batch) if self.prefixes else batch

    def paged(self, sequences, filling):
        """One of the pool's arrays, from a (length, kv_heads, ...) array for each sequence."""
        shape = LAYERS, self.pages, self.kv_heads, self.page_size, *sequences[0].shape[2:]
        array = np.full(shape, filling, sequences[0].dtype)
        for s in filter(self.is_live, range(len(sequences))):
            place = np.arange(self.first_key(s), len(sequences[s]))
            array[LAYER, self.table[s, place // self.page_size], :, place % self.page_size] = sequences[s][place]
        return jnp.asarray(array)

    def pool(self):
        halves = [self.paged(x, 127 if self.pool_dtype == "int8" else np.nan) for x in (self.keys, self.values)]
        scales = [self.paged(x, np.nan) for x in self.own_scales] if self.scales_each_token else self.scales
        return KVPool(*halves, *scales)

    def numbers(self, half, s):
        """The keys, half 0, or the values that a sequence's stored ones stand for."""
        stored = wide((self.keys, self.values)[half][s])
        if self.scales_each_token:
            return stored * self.own_scales[half][s][..., None]
        return stored if self.scales[half] is None else stored * self.scales[half][LAYER]

    def expected(self, scale=None, softcap=None, sinks=None, bias=None, query_scale=None, causal=True):
        """The output and the log-sum-exp."""
        out = np.zeros((self.tokens, self.heads, self.v_head_dim))
        lse = np.full((self.tokens, self.heads), -np.inf)
        for row, s, position in self.rows():
            last = position if causal else len(self.keys[s]) - 1
            seen = np.arange(max(0, position + 1 - self.window) if self.window else 0, last + 1)
            seen = seen if bias is None else seen[seen < bias.shape[2]]
            k, v = (np.repeat(self.numbers(half, s)[seen], self.heads // self.kv_heads, 1) for half in (0, 1))
            scores = np.einsum("nd,knd->nk", wide(self.q[row]), k) * (scale or self.head_dim**-0.5)
            if query_scale is not None:
                scores *= wide(query_scale)[row]
            if softcap:
                scores = softcap * np.tanh(scores / softcap)
            if bias is not None:
                added = np.where(bias, 0, -np.inf) if bias.dtype == bool else wide(bias)
                scores += added[row % len(added)][:, seen]
            sink = np.full(self.heads, -np.inf) if sinks is None else wide(sinks)
            lse[row] = np.logaddexp.reduce(np.column_stack([scores, sink]), axis=1)
            out[row] = np.einsum("nk,knd->nd", np.exp(scores - np.nan_to_num(lse[row], neginf=0)[:, None]), v)
        return out, lse
