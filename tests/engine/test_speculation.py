"""Speculative decoding gives the tokens of plain decoding, whatever is guessed."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel import LLM, AccelError, SamplingParams, StructuredOutputsParams
from accel.engine.loop import ngram
from accel.speculation import read_speculation
from accel.text.token_table import TokenTables
from tests.engine.checks import assert_greedy, greedy, ids, random_prompts, watching
from tests.engine.test_not_finite import BAD, healthy, with_bad_token
from tests.tiny_models import VOCAB, Reference, tiny_model

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
SIZES = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "page_size": 4, "num_pages": 18}  # so few that some wait
PROMPTS = random_prompts(0, [3, 30, 9, 1, 14, 5, 6, 7])
PARAMS = [
    greedy(40, logprobs=2),
    SamplingParams(max_tokens=30, seed=1, top_p=0.9, repetition_penalty=1.3, ignore_eos=True),
    SamplingParams(max_tokens=35, seed=2, top_k=5, frequency_penalty=0.5, presence_penalty=0.4, ignore_eos=True),
    SamplingParams(max_tokens=30, seed=3, min_tokens=9, stop_token_ids=list(range(1, 25)), logit_bias={7: 3.0}),
    SamplingParams(
        max_tokens=30, seed=4, structured_outputs=StructuredOutputsParams(regex="(t[1-4][0-9]t[5-8][0-9]){7}")
    ),
    SamplingParams(max_tokens=30, seed=5, stop=["7t"], ignore_eos=True),
    greedy(1),
    greedy(2),
]


class Oracle:
    """A proposer on the host, so that one compiled loop serves for every kind of guess."""

    def __init__(self):
        self.texts, self.spoil = [], lambda guesses: guesses

    def __call__(self, config, tokens, lengths):
        shape = jax.ShapeDtypeStruct((len(tokens), config.num_speculative_tokens), jnp.int32)
        return jax.pure_callback(lambda *rows: self.spoil(self.continuations(shape, *rows)), shape, tokens, lengths)

    def continuations(self, shape, tokens, lengths):
        found = np.zeros(shape.shape, np.int32)
        for own, row, length in zip(found, np.asarray(tokens).tolist(), np.asarray(lengths), strict=True):
            for text in (text for text in self.texts if text[:length] == row[:length]):
                rest = text[length : length + len(own)]
                own[: len(rest)] = rest
        return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), window=(None, 10), eos=0)
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}  # which a constraint needs
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"decoder": decoder}))
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    results = LLM(folder, **SIZES).generate(PROMPTS, PARAMS)
    assert_greedy(Reference(folder), results[:1])
    return results


def with_oracle(folder, **options):
    oracle, llm = Oracle(), LLM(folder, speculative_config=NGRAM, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngram, "propose", oracle)
        llm._engine.compile()
    return llm, oracle


@pytest.fixture(scope="module")
def guided(folder, plain):
    llm, oracle = with_oracle(folder, **SIZES)
    oracle.texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in plain]
    return llm, oracle


def assert_same(results, expected):
    for found, wanted in zip(*([result.outputs[0] for result in x] for x in (results, expected)), strict=True):
        assert (found.token_ids, found.text, found.finish_reason) == (
            wanted.token_ids,
            wanted.text,
            wanted.finish_reason,
        )
        assert found.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)
        assert [list(entry) for entry in found.logprobs or ()] == [list(entry) for entry in wanted.logprobs or ()]


def sometimes(guesses, rng=np.random.default_rng(0)):  # noqa: B008
    return np.where(rng.random(guesses.shape) < 0.4, rng.integers(-1, VOCAB, guesses.shape, np.int32), guesses)


@pytest.mark.parametrize(
    ("spoil", "least", "most"),
    [(lambda guesses: guesses, 0.8, 1), (lambda guesses: (guesses + 1) % VOCAB, 0, 0.02), (sometimes, 0.2, 0.7)],
    ids=["right", "wrong", "random"],
)
def test_any_guesses_give_plain_decodings_results(guided, plain, spoil, least, most):
    llm, oracle = guided
    oracle.spoil = spoil
    llm.reset_prefix_cache()
    with watching(llm, 3):
        assert_same(llm.generate(PROMPTS, PARAMS), plain)
    assert llm.stats.preemptions
    assert least <= llm.stats.accepted_tokens / llm.stats.guessed_tokens <= most


def test_right_guesses_save_their_steps(guided, plain):
    llm, oracle = guided
    oracle.spoil = lambda guesses: guesses
    assert ids(llm.generate(PROMPTS[:1], PARAMS[0])) == ids(plain[:1])
    assert llm.stats.sampled_rows == 40 == llm.stats.steps + llm.stats.accepted_tokens
    assert llm.stats.steps <= 15  # ten, but for the ends of pages under the window


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_ngram_guesses(folder, plain, backend):
    llm = LLM(folder, speculative_config=json.dumps(NGRAM), backend=backend, **SIZES | {"max_num_seqs": 9})
    assert_same(llm.generate(PROMPTS, PARAMS), plain)
    assert ids(llm.generate([[7]], greedy(20, logit_bias={7: 100}))) == [[7] * 20]
    assert llm.stats.accepted_tokens >= 12
    llm.generate([[7]] * 9, greedy(4, logit_bias={7: 100}))
    assert llm.stats.guessed_tokens == 0, "a full step has no spare row"


def test_a_forced_text_is_guessed(guided, folder):
    llm, oracle = guided
    oracle.spoil = lambda guesses: np.full_like(guesses, -1)
    text = "t41t52t63t74t85t16t27"
    params = SamplingParams(max_tokens=30, seed=1, structured_outputs=StructuredOutputsParams(choice=[text]))
    assert llm.generate([[1]], params)[0].outputs[0].text == text
    assert llm.stats.steps <= 3
    assert llm.stats.accepted_tokens == llm.stats.guessed_tokens >= 5


def test_which_tokens_are_forced():
    tokens = [b"", b"a", b"ab", b"abc", b"b", b"c", b"d", b"e"]
    by_byte = np.full((5, 256), -1)  # abc, then d or e, or the end
    for state, byte, after in [(0, "a", 1), (1, "b", 2), (2, "c", 3), (3, "d", 4), (3, "e", 4)]:
        by_byte[state, ord(byte)] = after
    constraint = TokenTables(tokens, [0]).build(by_byte, np.arange(5) >= 3)
    assert constraint.forced.tolist() == [3, 4, 5, -1, -1, -1]


def test_a_guess_that_is_not_finite_costs_the_request_nothing(tmp_path):
    llm, oracle = with_oracle(with_bad_token(tmp_path), **SIZES)
    oracle.spoil = lambda guesses: np.full_like(guesses, BAD)
    prompt = list(range(5))
    (result,) = llm.generate([prompt], healthy(8))
    assert llm.stats.guessed_tokens and result.error is None
    for token in result.outputs[0].token_ids:
        assert token == np.nanargmax(Reference(tmp_path)(prompt)[0][-1, :BAD])
        prompt.append(token)
    assert "not finite" in llm.generate([[1, BAD, 2]], healthy())[0].error


@pytest.mark.slow
def test_a_packages_own_loop(shared):
    folder = shared / "conformance" / "decoder-gqa"
    params = SamplingParams(max_tokens=12, seed=3, temperature=0.7, ignore_eos=True)
    expected = ids(LLM(folder).generate([[1, 2, 3]], params))
    llm, oracle = with_oracle(folder)
    oracle.texts = [[1, 2, 3, *expected[0]]]
    assert ids(llm.generate([[1, 2, 3]], params)) == expected
    assert not llm._engine.program.is_builtin and llm.stats.accepted_tokens


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 1, 2, 3], [4, 5, 9]),  # the longest match
        ([2, 3, 4, 5, 2, 3, 6, 7, 8, 2, 3], [6, 7, 8]),  # the latest
        ([5, 1, 2, 1, 2], [1, 2, 1]),  # a pattern goes on
        ([3, 4, 5, 3], [-1, -1, -1]),  # too short a match
        ([0], [-1, -1, -1]),
    ],
)
def test_what_the_lookup_proposes(history, expected):
    tokens = np.array([history + (history * 20)[: 20 - len(history)]], np.int32)  # with stale tokens after the end
    config = read_speculation(NGRAM | {"prompt_lookup_min": 2})
    assert ngram.propose(config, tokens, np.array([len(history)])).tolist() == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": NGRAM | {"method": "eagle"}}, "'eagle'"),
        ({"speculative_config": NGRAM | {"model": "small"}}, "ngram takes no model"),
        ({"speculative_config": NGRAM | {"prompt_lookup_min": 4}}, "must not exceed"),
        ({"speculative_config": {"method": "ngram"}}, "num_speculative_tokens"),
        ({"speculative_config": "{method: ngram}"}, "JSON is malformed"),
        ({"speculative_config": NGRAM, "deterministic": True}, "deterministic"),
        ({"speculative_config": NGRAM, "max_num_batched_tokens": 1}, "at least 2, not 1"),
        ({"speculative_config": '{"model": "\udcff", "num_speculative_tokens": 2}'}, "can't encode"),
    ],
)
def test_what_is_refused(folder, options, message):
    with pytest.raises(AccelError, match=f"^speculative_config.*{message}"):
        LLM(folder, **options)
