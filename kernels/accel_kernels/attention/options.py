"""What every implementation of `paged_attention` is given."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from accel_kernels.pool import KVPool

FLOOR = -1e30  # where a running maximum starts: finite, so that a row with no visible key makes no NaN


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Options:
    """The checked keyword arguments of `paged_attention`."""

    sinks: jax.Array | None
    bias: jax.Array | None
    query_scale: jax.Array | None
    scale: float = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})
    softcap: float | None = dataclasses.field(metadata={"static": True})
    causal: bool = dataclasses.field(metadata={"static": True})
    deterministic: bool = dataclasses.field(metadata={"static": True})
    allow_tf32: bool = dataclasses.field(metadata={"static": True})
    return_lse: bool = dataclasses.field(metadata={"static": True})
    latent: bool = dataclasses.field(default=False, metadata={"static": True})  # a key is `pool.k` and then `pool.v`


def product_dtype(q: jax.Array, pool: KVPool) -> np.dtype:
    """The type of the operands of both products: one that holds queries and keys exactly. Sums are float32."""
    return q.dtype if pool.dtype == q.dtype or pool.dtype.itemsize == 1 else jnp.dtype(jnp.float32)
