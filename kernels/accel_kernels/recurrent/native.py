"""The recurrent kernels through native.cc."""

from typing import Any

import jax
import jax.numpy as jnp

from accel_kernels import native
from accel_kernels.recurrent.batch import StateBatch


def linear_attention(states: jax.Array, batch: StateBatch, layer: jax.Array, *inputs: Any, **options: Any) -> Any:
    q, _, v, _, _ = inputs
    shape = len(q), max(q.shape[1], v.shape[1]), v.shape[2]
    return _call("linear_attention", shape, [states, batch.work, layer], inputs, options)


def causal_conv(states: jax.Array, batch: StateBatch, layer: jax.Array, *inputs: Any, **options: Any) -> Any:
    return _call("causal_conv", inputs[0].shape, [states, batch.work, layer], inputs, options)


def _call(kernel: str, shape: tuple[int, ...], common: list[jax.Array], inputs: Any, options: dict[str, Any]) -> Any:
    floats = jax.tree.map(lambda array: array.astype(jnp.float32), inputs)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32), common[0]]
    return native.call(kernel, results, [*common, *floats], in_place={0: 1}, **options)
