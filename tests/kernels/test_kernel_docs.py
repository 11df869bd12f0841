"""What docs/kernels.md promises: its example, its signatures and its table of transforms."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accel_kernels
from accel_kernels import paged_attention, rope_append
from tests.kernels.paged_cases import LAYER, Case, wide
from tests.kernels.test_append import turned

PAGE = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text()


def test_the_example_generates_what_an_uncached_model_does():
    example = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], example)
    weights = jax.tree.map(wide, example["weights"])
    for prompt, generated in zip(([11, 12, 13, 14, 15], [21, 22]), example["tokens"].tolist(), strict=True):
        x = weights["embedding"][prompt + generated]
        angles = example["cos"][: len(x)], example["sin"][: len(x)]
        for qkv, out in zip(weights["qkv"], weights["out"], strict=True):
            q, k, v = np.split((x @ qkv).reshape(len(x), 8, 16), [4, 6], axis=1)
            q, k = turned(q, None, angles, False), turned(k, None, angles, False)
            shares = np.tril(np.exp(np.einsum("qnd,knd->nqk", q, k.repeat(2, 1)) / 4))
            mixed = np.einsum("nqk,knd->qnd", shares / shares.sum(-1, keepdims=True), v.repeat(2, 1))
            x = x + mixed.reshape(len(x), -1) @ out
        assert (x @ weights["head"]).argmax(-1)[len(prompt) - 1 : -1].tolist() == generated
        assert len(set(generated)) > 3


@pytest.mark.parametrize("name", ["make_pool", "ragged_batch", "rope_append", "paged_attention"])
def test_the_signatures_are_the_real_ones(name):
    documented = eval(f"lambda {re.search(rf'^{name}[(](.*?)[)] ->', PAGE, re.MULTILINE)[1]}: None")
    ours, theirs = (inspect.signature(function).parameters for function in (getattr(accel_kernels, name), documented))
    assert [parameter.replace(annotation=parameter.empty) for parameter in ours.values()] == list(theirs.values())


CASE = Case([(5, 2), (3, 1)], padding=1)


def attend(q, backend):
    return paged_attention(q, CASE.pool(), CASE.batch(), layer=LAYER, backend=backend)


@pytest.mark.parametrize("backend", ["xla", "reference", *["native"] * (jax.default_backend() == "cpu")])
def test_vmap(backend):
    out = jax.vmap(lambda q: attend(q, backend))(np.stack([CASE.q, 2 * CASE.q]))
    np.testing.assert_allclose(out, [CASE.expected(scale=scale)[0] for scale in (0.25, 0.5)], atol=5e-6)


def test_the_gradient_of_the_reference():
    def total(scale):
        return CASE.expected(scale=0.25 * scale)[0].sum()

    slope = jax.jit(jax.grad(lambda scale: attend(scale * CASE.q, "reference").sum()))(jnp.float32(1))
    np.testing.assert_allclose(slope, (total(1.0001) - total(0.9999)) / 0.0002, rtol=1e-4)


@pytest.mark.parametrize("backend", ["xla", "reference"])
def test_the_gradient_of_append(backend):
    def energy(x):  # a rotation keeps it, so each live token's gradient is 2x through both q and k
        turns = {"cos": np.full((8, 8), 0.6, np.float32), "sin": np.full((8, 8), 0.8, np.float32)}
        q, pool = rope_append(
            jax.tree.map(jnp.zeros_like, CASE.pool()), CASE.batch(), x, x, x, layer=0, backend=backend, **turns
        )
        return jnp.square(q).sum() + jnp.square(pool.k).sum()

    x = CASE.q[:, :2]
    np.testing.assert_allclose(jax.jit(jax.grad(energy))(x), x * np.array([4, 4, 4, 2])[:, None, None], atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter works on CPU buffers")
def test_the_interpreter_refuses_transforms():
    with pytest.raises(NotImplementedError, match="vmap"):
        jax.vmap(lambda q: attend(q, "interpret"))(CASE.q[None])
    with pytest.raises(ValueError, match="JVP"):
        jax.grad(lambda q: attend(q, "interpret").sum())(CASE.q)
