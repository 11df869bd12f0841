"""One suite for every implementation of `sample`, against the standard sampler graph's results and NumPy."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_kernels import sample
from accel_kernels.sampling import threefry
from tests import mock_cuda
from tests.kernels.paged_cases import every_backend

# Few shapes, since each is compiled. The large one has more groups than the shortlist holds, and a ragged last one.
ROWS, SMALL, LARGE = 16, 16, 20_011


def halves(values):
    return np.array([[value % 2**32, value % 2**64 >> 32] for value in map(int, values)], np.uint32)


def uniform(seed, counter):
    """Threefry-2x64-20 of Salmon et al. (2011), on Python integers."""
    mask = 2**64 - 1
    keys = [seed & mask, 0, seed & mask ^ 0x1BD11BDAA9FC1A22]
    x, y = counter + keys[0] & mask, 0
    for injection, rotations in enumerate([(16, 42, 12, 31), (16, 32, 24, 21)] * 2 + [(16, 42, 12, 31)], 1):
        for bits in rotations:
            x = x + y & mask
            y = (y << bits & mask | y >> 64 - bits) ^ x
        x, y = x + keys[injection % 3] & mask, y + keys[(injection + 1) % 3] + injection & mask
    return np.float32((x >> 11) / 2**53)


def settings(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=None, counter=0):
    def full(values, dtype):
        return np.resize(np.array(values, dtype), rows)

    return {
        "temperature": full(temperature, np.float32),
        "top_k": full(top_k, np.int32),
        "top_p": full(top_p, np.float32),
        "min_p": full(min_p, np.float32),
        "seed": halves(range(rows) if seed is None else full(seed, np.int64)),
        "counter": halves(full(counter, np.int64)),
    }


def acceptable(logits, temperature, top_k, top_p, min_p, seed, counter):
    """The float64 answer, and its neighbours if the draw or top-p is within float32 rounding of a boundary."""
    logits = logits.astype(np.float64)
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order] - logits.max()) / max(temperature, 1e-6))
    weights[weights < min_p] = 0
    if top_k > 0:
        weights[top_k:] = 0
    draw = uniform(*(int(low) | int(high) << 32 for low, high in (seed, counter)))
    tokens = set()
    for slack_p, slack_draw in itertools.product((-1e-6, 0, 1e-6), repeat=2):
        before = np.cumsum(weights) - weights
        kept = np.zeros(len(logits))
        kept[order] = weights * ((top_p >= 1) | (before < max(top_p, 1e-6) * (1 + slack_p) * weights.sum()))
        running = np.cumsum(kept)
        tokens.add(np.flatnonzero((kept > 0) & (running >= min(draw + slack_draw, 1) * running[-1]))[0])
    return tokens


def check(logits, backend, **values):
    options = settings(len(logits), **values)
    tokens = np.asarray(sample(logits, **options, backend=backend))
    assert tokens.dtype == np.int32
    for row, token in enumerate(tokens):
        own = {name: value[row] for name, value in options.items()}
        assert token in acceptable(logits[row], **own), (row, own)
    return tokens


def normal(seed, spread=1.0, shape=(ROWS, LARGE)):
    return (np.random.default_rng(seed).normal(size=shape) * spread).astype(np.float32)


def test_generator_matches_the_standard_vectors(shared):
    for vector in json.loads((shared / "conformance/decoder/sampler_expected.json").read_text())["rng"]:
        words = halves([vector["seed"]]), halves([vector["counter"]])
        low, high = threefry.first_word(*words)
        assert int(high[0]) << 32 | int(low[0]) == int(vector["word0"], 16)
        expected = np.float32(vector["uniform"])
        assert threefry.uniform(*words)[0] == expected == uniform(vector["seed"], vector["counter"])


def test_uniform_is_rounded_once():
    seeds, counters = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 5000)).tolist()
    expected = list(map(uniform, seeds, counters))
    np.testing.assert_array_equal(jax.jit(threefry.uniform)(halves(seeds), halves(counters)), expected)


@every_backend
def test_matches_the_standard_sampler_graph(backend, shared):
    (case,) = json.loads((shared / "conformance/decoder/sampler_expected.json").read_text())["cases"]
    inputs = {name: np.reshape(tensor["data"], tensor["shape"]) for name, tensor in case["inputs"].items()}
    logits, on = inputs.pop("logits").astype(np.float32), inputs.pop("active") & ~inputs.pop("done")
    tokens = sample(logits, **settings(len(logits), **inputs), backend=backend)
    np.testing.assert_array_equal(np.where(on, tokens, -1), case["outputs"]["token"]["data"])


@pytest.mark.parametrize(("spread", "step"), [(1, None), (5, None), (2, 0.5)], ids=["flat", "peaked", "tied"])
@every_backend
def test_every_mix_of_filters(backend, spread, step):
    top_k, top_p, min_p = zip(*itertools.product((0, 7, 64, 900), (1, 0.6), (0, 0.02)), strict=True)
    logits = normal(spread, spread)
    logits = np.round(logits / step) * step if step else logits
    seeds = np.random.default_rng(spread).integers(-(2**63), 2**63, (2, ROWS))
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    check(logits, backend, temperature=(0.7, 1, 1.6), seed=seeds[0], counter=seeds[1], **filters)


@pytest.mark.parametrize(("spread", "step"), [(0.02, None), (1, None), (2.5, None), (1, 1 / 32), (0.3, 1)])
@every_backend
def test_top_p_alone_on_a_flat_row(backend, spread, step):
    logits = normal(8, spread)
    logits = np.round(logits / step) * step if step else logits
    logits[::4, 5000:9000] = -np.inf
    check(logits, backend, temperature=(0.7, 1, 1.6), top_p=(0.9, 0.3, 0.99, 0.6, 0.95))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter works on CPU buffers")
@pytest.mark.parametrize("spread", [0.05, 1, 2.5])
def test_it_reads_such_a_row_four_times(monkeypatch, spread):
    interpret = pytest.importorskip("accel_kernels.interpret")
    vocabulary, locate, read = 151_936, interpret._Memory.locate, []

    def counting(memory, addresses, action):
        buffer, offsets = locate(memory, addresses, action)
        read.append(len(offsets) * (buffer.name == "logits_ptr"))
        return buffer, offsets

    monkeypatch.setattr(interpret._Memory, "locate", counting)
    check(normal(9, spread, (1, vocabulary)), "interpret", top_p=0.9)
    assert vocabulary < sum(read) <= 4 * vocabulary + (64 + 1) * 128  # and the shortlist, and the token's own group


@pytest.mark.parametrize(("tied", "top_p", "kept"), [(5, 0.8, 4), (5, 0.2, 1), (10, 0.1, 1), (10, 0.3, 3)])
@every_backend
def test_top_p_that_ends_exactly_between_ties(backend, tied, top_p, kept):
    logits = np.tile(np.where(np.arange(SMALL) < tied, 0, -np.inf).astype(np.float32), (ROWS, 1))
    expected = [max(int(np.ceil(uniform(seed, 0) * kept)) - 1, 0) for seed in range(ROWS)]
    assert sample(logits, **settings(ROWS, top_p=top_p), backend=backend).tolist() == expected


@every_backend
def test_ties_go_to_the_lower_id(backend):
    logits = np.zeros((ROWS, LARGE), np.float32)
    logits[:, ::2] = -0.0
    tokens = check(logits, backend, top_k=(3, 0, 9000, 300), top_p=(1, 0.00012, 1, 0.0075))
    assert set(tokens[0::4]) | set(tokens[1::4]) | set(tokens[3::4]) == {0, 1, 2}


@every_backend
def test_greedy_is_the_first_maximum_and_temperature_zero_alone_draws_among_them(backend):
    logits = normal(0)
    logits[:, [130, 131, LARGE - 1]] = 9
    assert (check(logits, backend, temperature=0, top_k=1) == 130).all()
    assert set(check(logits, backend, temperature=0)) == {130, 131, LARGE - 1}


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
@every_backend
def test_masked_tokens_are_never_drawn(backend, masked):
    allowed = [129, 5000, 5001, LARGE - 1]
    logits = np.full((ROWS, LARGE), masked, np.float32)
    logits[:, allowed] = normal(1, shape=(ROWS, 4))
    assert set(check(logits, backend, temperature=(0.5, 50, 0), top_k=(0, 2, 50, 500), top_p=(1, 0.9, 0.999))) <= {
        *allowed
    }


@every_backend
def test_values_that_are_not_numbers_give_a_token_of_the_vocabulary(backend):
    logits = np.full((ROWS, LARGE), np.nan, np.float32)
    logits[4:8], logits[8:12, 777], logits[12:] = -np.inf, -3, normal(2)[12:]
    logits[12:, 999] = np.inf
    options = settings(ROWS, (1, 0, np.nan, np.inf), (0, 1, 5, 1), (np.nan, 1, 0.5, -1), (np.nan, 0, 2, -1))
    np.testing.assert_array_equal(sample(logits, **options, backend=backend), [0] * 8 + [777] * 4 + [999] * 4)


@every_backend
def test_extreme_draws_pick_the_first_and_last_kept_token(backend):
    near_zero, one = 24_168_942, 25_791_375  # counters found by search
    assert uniform(0, near_zero) < 1e-7 and uniform(0, one) == 1
    logits = normal(3, 0.3)
    logits[:, :200] = logits[:, -200:] = -np.inf
    options = settings(ROWS, top_k=np.repeat([0, 30], 8), top_p=(1, 1, 0.999, 0.999), seed=0, counter=(near_zero, one))
    tokens = np.asarray(sample(logits, **options, backend=backend))
    assert (tokens[0], tokens[1]) == (200, LARGE - 201)
    for row in range(8, ROWS):
        best = np.sort(np.argsort(-logits[row])[:30])
        assert tokens[row] == best[-1 if row % 2 else 0]


@pytest.mark.parametrize("top_p", [1, 1e-9])
@every_backend
def test_all_mass_on_one_token_always_gives_it(backend, top_p):
    """flashinfer#384: a huge top-k or a tiny top-p gave an id outside the vocabulary."""
    rows = 64 if backend == "interpret" else 1000
    logits = np.where(np.arange(SMALL) == 1, 0, -np.inf).astype(np.float32) + np.zeros((rows, 1), np.float32)
    assert (sample(logits, **settings(rows, top_k=2**30, top_p=top_p), backend=backend) == 1).all()


@every_backend
def test_a_row_does_not_depend_on_its_neighbours(backend):
    """vllm#22180: a greedy row with -inf logits turned to NaN beside a sampled one."""
    logits = normal(4, 3)
    logits[::2, ::3] = -np.inf
    values = {"temperature": (0, 0.8), "top_k": (1, 0), "top_p": (1, 0.9)}
    tokens = check(logits, backend, **values)
    for row in range(4):
        alone = {name: value[row : row + 1] for name, value in settings(ROWS, **values).items()}
        assert sample(logits[row : row + 1], **alone, backend=backend)[0] == tokens[row]


@every_backend
def test_bfloat16_logits_under_vmap_and_64_bit_mode(backend):
    logits = normal(5, 3, (4, 300)).astype(jnp.bfloat16)
    options = settings(4, top_k=(1, 0, 20, 0), top_p=(1, 1, 0.9, 0.7))
    with jax.enable_x64(True):
        rows = jax.tree.map(lambda array: array[:, None], (logits, options))
        tokens = jax.vmap(lambda logits, options: sample(logits, **options, backend=backend))(*rows)
    assert tokens.dtype == np.int32
    for row, (token,) in enumerate(np.asarray(tokens)):
        assert token in acceptable(logits[row], **{name: value[row] for name, value in options.items()})


@pytest.mark.gpu
@pytest.mark.skipif(not mock_cuda.active(), reason="needs the mock GPU")
def test_the_lanes_of_a_warp_agree_on_every_sum():
    """A GPU keeps the store of any one lane, so otherwise a seed's token could differ from run to run."""
    mock_cuda.counts()
    check(normal(6, shape=(4, LARGE)), "triton", top_k=(0, 0, 50, 0), top_p=(1, 0.9, 1, 1), min_p=(0, 0, 0, 0.1))
    assert not mock_cuda.counts().ambiguous_stores


def test_the_cpu_path_has_no_sort():
    with jax.default_device("cpu"):
        program = str(jax.make_jaxpr(lambda logits: sample(logits, **settings(ROWS), backend="xla"))(normal(0)))
    assert "while" in program and " sort[" not in program and " top_k[" not in program


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", np.zeros(SMALL, np.float32)),
        ("logits", np.zeros((2, SMALL), np.int32)),
        ("logits", np.zeros((2, 2**20 + 1), np.float16)),
        ("temperature", 1.0),
        ("top_k", np.ones(2, np.float32)),
        ("top_p", np.ones(3, np.float32)),
        ("seed", np.ones(2, np.uint32)),
        ("counter", np.ones((2, 2), np.int32)),
        ("backend", "cuda"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        sample(**{"logits": np.zeros((2, SMALL), np.float32), **settings(2), name: value})
