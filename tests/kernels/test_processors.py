"""One suite for every implementation of `process_logits` and `top_logprobs`, against NumPy."""

import jax
import numpy as np
import pytest

from accel_kernels import Constraints, Processors, process_logits, top_logprobs
from tests.kernels.paged_cases import every_backend

# More groups than one step along a row takes, with a ragged last one; more history than one step along that.
VOCABULARY, WIDTH, BIASES, STOPS, MOST = 9001, 1500, 5, 3, 20
FREE = {
    "history": [],
    "prompt_lengths": 0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "bias": {},
    "min_tokens": 0,
    "stop_ids": [],
    "automaton": -1,
    "state": 0,
    "alternatives": -1,
}
STOP = 77
ROWS = 8


def automata(vocabulary=VOCABULARY):
    """The first allows a third of the tokens in its state 0, and two thirds in state 1. The second allows only STOP."""
    token_class = np.stack([np.arange(vocabulary) % 3, np.arange(vocabulary) == STOP]).astype(np.uint16)
    return Constraints(token_class, np.int32([3, 2]), np.int32([0, 6]), np.int32([1, -1, -1, -1, 0, 1, -1, 0]))


def packed(requests):
    def padded(lists, width, dtype=np.int32):
        return np.array([[*values, *[-1] * (width - len(values))] for values in lists], dtype)

    scalars = {
        name: np.array([own[name] for own in requests], np.float32 if "penalty" in name else np.int32)
        for name in FREE.keys() - {"history", "bias", "stop_ids"}
    }
    return Processors(
        tokens=np.abs(padded([own["history"] for own in requests], WIDTH)),  # what follows the history is not its own
        lengths=np.int32([len(own["history"]) for own in requests]),
        bias_ids=padded([list(own["bias"]) for own in requests], BIASES),
        bias=padded([list(own["bias"].values()) for own in requests], BIASES, np.float32),
        stop_ids=padded([own["stop_ids"] for own in requests], STOPS),
        **scalars,
    )


def expected_row(logits, own):
    logits, tables = logits.astype(np.float64), automata(len(logits))
    output = list(own["history"][own["prompt_lengths"] :])
    if (automaton := own["automaton"]) >= 0:
        entry = tables.start[automaton] + own["state"] * tables.classes[automaton]
        logits[tables.next_state[entry + tables.token_class[automaton]] < 0] = -np.inf
    for token, bias in own["bias"].items():
        logits[token] += bias
    if len(output) < own["min_tokens"] and (np.delete(logits, own["stop_ids"]) > -np.inf).any():
        logits[own["stop_ids"]] = -np.inf
    for token in set(own["history"]):
        logits[token] *= own["repetition_penalty"] ** (-1 if logits[token] > 0 else 1)
        logits[token] -= own["frequency_penalty"] * output.count(token) + own["presence_penalty"] * (token in output)
    return logits


def run(backend, logits, requests, tokens=None):
    """Row r gets `requests[r]`, through a permutation; the rows past those are idle."""
    requests = [FREE | own for own in requests]
    rows = np.int32([len(requests) - 1 - row if row < len(requests) else -1 for row in range(len(logits))])
    entries = (requests[::-1] + [FREE | {"automaton": 1, "bias": {0: 1.0}, "alternatives": 1}] * ROWS)[: ROWS + 1]
    result, raw = process_logits(logits, rows, packed(entries), automata(logits.shape[1]), backend=backend)
    tokens = np.zeros(len(logits), np.int32) if tokens is None else np.int32(tokens)
    return np.asarray(result), jax.device_get(top_logprobs(raw, tokens, most=MOST, backend=backend))


def check(backend, logits, requests, tokens=None):
    result, scores = run(backend, logits, requests, tokens)
    np.testing.assert_array_equal(result[len(requests) :], logits[len(requests) :])
    for row, own in enumerate(FREE | own for own in requests):
        np.testing.assert_allclose(result[row], expected_row(logits[row], own), rtol=1e-6, atol=1e-6, err_msg=str(row))
        if (count := own["alternatives"]) >= 0:
            values, token = logits[row].astype(np.float64), tokens[row]
            best = np.argsort(-values, kind="stable")[:count]
            assert scores.ids[row, :count].tolist() == best.tolist()
            assert scores.rank[row] == 1 + (values > values[token]).sum()
            expected = values[[token, *best]] - np.logaddexp.reduce(values)
            np.testing.assert_allclose(scores.logprobs[row, : 1 + count], expected, atol=1e-5)
    return result


def normal(seed, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).normal(size=(ROWS, vocabulary)).astype(np.float32) * 3


def history(seed, length):
    """Some tokens come many times, some once, and both ends of the vocabulary are among them."""
    tokens = np.random.default_rng(seed).zipf(1.3, length) % VOCABULARY
    return [0, *tokens.tolist()[2:], VOCABULARY - 1]


@every_backend
def test_each_processor_alone_and_all_together(backend):
    long = {"history": history(0, WIDTH), "prompt_lengths": 300}
    every = {"repetition_penalty": 0.7, "presence_penalty": -0.5, "frequency_penalty": 0.01, "alternatives": 3}
    every |= {"bias": {1: 5.0, 2: -9.0, 3: 1.0}, "automaton": 0, "state": 1, "min_tokens": WIDTH, "stop_ids": [4, 3]}
    requests = [
        long | {"repetition_penalty": 1.3},
        long | {"presence_penalty": 0.4},
        {"history": history(1, 40), "prompt_lengths": 30, "frequency_penalty": 0.25},
        {"bias": {0: 2.5, VOCABULARY - 1: -100.0, 17: 1.0, 18: 1.0, 19: 0.0}},
        {"automaton": 0},
        long,
        long | every,
    ]
    logits = normal(0)
    result = check(backend, logits, requests, tokens=range(ROWS))
    np.testing.assert_array_equal(result[5], logits[5])


@every_backend
def test_stop_tokens_wait_for_min_tokens_unless_nothing_else_is_possible(backend):
    early = {"history": [5, 6, 7], "prompt_lengths": 1, "min_tokens": 3, "stop_ids": [STOP, 9]}
    logits = normal(1)
    logits[3] = np.where(np.arange(VOCABULARY) == STOP, 1, -np.inf)
    requests = [early, early | {"min_tokens": 2}, early | {"automaton": 1}, early, early | {"automaton": 0, "state": 1}]
    result = check(backend, logits, requests)
    assert (result[:5, STOP] > -np.inf).tolist() == [False, True, True, True, False]


@every_backend
def test_alternatives_among_ties_and_masked_tokens(backend):
    logits = normal(2)
    logits[1] = np.round(logits[1] / 4)
    logits[2] = 0
    logits[3, 2:-1] = -np.inf
    logits[4, 300:330] += 20  # all in one group
    tokens = [logits[0].argmin(), 5, 4000, 1, logits[4].argmax(), 8, 9, 0]
    check(backend, logits, [{"alternatives": count} for count in (MOST, MOST, 5, 6, MOST, 0, 1)], tokens)


@every_backend
def test_a_vocabulary_smaller_than_the_alternatives_and_a_group(backend):
    requests = [{"alternatives": 7, "history": [6, 6], "repetition_penalty": 2.0}, {"alternatives": 2, "automaton": 0}]
    check(backend, normal(3, 7), requests, tokens=[6] * ROWS)


@every_backend
def test_what_is_finite_stays_so_and_what_is_not_shows(backend):
    logits = normal(4)
    logits[:2, :5] = 50, -50, np.nan, np.inf, -np.inf
    logits[2, 8000] = np.nan
    requests = [{"history": [0, 1, 2, 3, 4], "repetition_penalty": penalty} for penalty in (2e-38, 1e38)]
    result, scores = run(backend, logits, [*requests, {"alternatives": 2}, {"alternatives": 2}])
    assert np.isfinite(result[:2, :2]).all() and result[0, 0] > 1e38 and result[1, 1] < -1e38
    np.testing.assert_array_equal(result[:2, 2:5], logits[:2, 2:5])
    assert np.isnan(scores.logprobs[2, 0]) and np.isfinite(scores.logprobs[3, :3]).all()


@every_backend
def test_in_64_bit_mode(backend):
    with jax.enable_x64(True):
        own = {"history": [1, 1, 2], "frequency_penalty": 0.5, "automaton": 0, "state": 1, "alternatives": 2}
        check(backend, normal(5, 7), [own], tokens=[1] * ROWS)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("logits", {"logits": np.zeros((1, 7), np.float16)}),
        ("requests", {"requests": np.zeros(2, np.int32)}),
        ("processors.state", {"processors": packed([FREE])._replace(state=np.zeros(2, np.int32))}),
        ("processors.bias", {"processors": packed([FREE])._replace(bias=np.zeros((1, 1), np.float32))}),
        ("constraints.token_class", {"constraints": automata(8)}),
    ],
)
def test_a_wrong_argument_is_refused_by_name(name, change):
    arguments = {"logits": np.zeros((1, 7), np.float32), "requests": np.int32([0]), "processors": packed([FREE])}
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        process_logits(**arguments | {"constraints": automata(7)} | change)
