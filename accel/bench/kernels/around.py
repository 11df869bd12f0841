"""The shapes of the kernels around attention."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import msgspec

from accel.bench.kernels.problem import Amount, Count, Judge, Problem, Shape, error_share, same_form
from accel_kernels import Backend, Constraints, Processors, process_logits
from accel_kernels.int4.layout import PLANE, STRIP, Int4Layout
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


class RepackedProduct(QuantisedProduct, frozen=True, kw_only=True):
    """The same product as the engine runs it on a GPU. It takes 16-bit activations, so float32 means bfloat16."""

    kernel: ClassVar[str] = "matmul_int4"

    bits: Literal[4] = 4
    block_size: Literal[32, 64, 128, 256, 512] = 32

    def __post_init__(self) -> None:
        if self.dtype == "float32":
            msgspec.structs.force_setattr(self, "dtype", "bfloat16")
        if self.sizes[1] % STRIP:
            raise ValueError(f"the product must have a multiple of {STRIP} columns")

    def problem(self, key: jax.Array) -> Problem:
        (depth, columns, _), keys = self.sizes, jax.random.split(key, 3)
        layout = Int4Layout(self.block_size, has_zero_points=False)
        units, _ = layout.shape(depth, columns)
        codes = jax.random.bits(keys[0], (units, columns // STRIP, PLANE, STRIP), jnp.uint16)
        (scales,) = self.normal(keys[1], (units, columns // STRIP, layout.scale_rows, STRIP), spread=0.1 / 16)
        weight = jnp.concatenate([codes, scales.view(jnp.uint16)], 2).reshape(units, -1)
        return Problem((*self.normal(keys[2], (self.rows, depth)), weight), options=(("layout", layout),))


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


class Processing(Shape, frozen=True, kw_only=True):
    """Every row asks for the same. Logits are float32 whatever the `dtype`."""

    kernel: ClassVar[str] = "process_logits"
    in_place: ClassVar[bool] = True

    rows: Count
    vocabulary: Count
    context: Count = 1024  # tokens of history, the first half of them the prompt
    penalties: bool = True
    constraint: bool = False

    def problem(self, key: jax.Array) -> Problem:
        keys, rows = jax.random.split(key, 3), jnp.arange(self.rows, dtype=jnp.int32)

        def each(value: float) -> jax.Array:
            return jnp.full(self.rows, value, jnp.float32 if isinstance(value, float) else jnp.int32)

        history = jax.random.randint(keys[0], (self.rows, self.context), 0, self.vocabulary, jnp.int32)
        repetition, presence = (1.1, 0.1) if self.penalties else (1.0, 0.0)
        processors = Processors(
            tokens=history,
            lengths=each(self.context),
            prompt_lengths=each(self.context // 2),
            repetition_penalty=each(repetition),
            presence_penalty=each(presence),
            frequency_penalty=each(presence),
            bias_ids=each(-1)[:, None],
            bias=each(0.0)[:, None],
            min_tokens=each(0),
            stop_ids=each(-1)[:, None],
            automaton=each(0 if self.constraint else -1),
            state=each(0),
            alternatives=each(-1),
        )
        token_class = jax.random.bernoulli(keys[1], shape=(1, self.vocabulary)).astype(jnp.uint16)  # half are legal
        constraints = Constraints(token_class, *(jnp.array(values, jnp.int32) for values in ([2], [0], [-1, 0])))
        logits = jax.random.normal(keys[2], (self.rows, self.vocabulary), jnp.float32)
        return Problem((logits, rows, processors, constraints))

    def ours(self, backend: Backend) -> Callable[..., Any]:
        return lambda *arguments: process_logits(*arguments, backend=backend)[:1]

    def bytes(self) -> int:
        return self.rows * (12 * self.context * self.penalties + 8 * self.vocabulary * self.constraint) + 4 * self.rows

    def judge(self, problem: Problem) -> Judge:
        """Forbidden tokens count as zeros, so that one which is wrongly kept or dropped is an error."""
        expected = jax.jit(lambda problem: problem.solve(self.ours("reference")))(problem)
        finite = partial(jax.tree.map, partial(jnp.nan_to_num, nan=jnp.nan, neginf=0))
        return lambda result: error_share(finite(result), finite(expected))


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
