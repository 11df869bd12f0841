"""What every implementation of `rope_append` is given."""

import dataclasses

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation:
    """What happens to a query or key head before it is used: RMS norm, then rotary embedding."""

    cos: jax.Array | None  # (table rows, pairs)
    sin: jax.Array | None
    positions: jax.Array  # int32 (T,) rows of the tables; clamped to them
    q_norm: jax.Array | None  # (head_dim,)
    k_norm: jax.Array | None
    norm_eps: float = dataclasses.field(metadata={"static": True})
    interleaved: bool = dataclasses.field(metadata={"static": True})
