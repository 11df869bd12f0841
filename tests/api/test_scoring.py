"""`LLM.score` against onnxruntime's logits."""

import json
from functools import partial

import jax
import numpy as np
import pytest

from accel import LLM, RequestError, SamplingParams, UnsupportedError
from accel.convert import convert
from accel.engine.planned import scoring
from accel.engine.planned.heads import score_rows
from accel.engine.planned.runner import pack
from accel.engine.step import run_model
from accel.evaluate import perplexity
from tests.conftest import TINY_OPTIONS
from tests.evaluate.reference import logprobs_of, rolling_logprobs, token_logprobs
from tests.tiny_models import VOCAB, reference_generate, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


def ids(seed, length, vocab=VOCAB):
    return np.random.default_rng(seed).integers(3, vocab, length).tolist()


def multiple_choice(questions, shots=21):
    """One prefix, then questions that fork in mid-page, each with choices of which some begin alike."""
    contexts = [ids(0, shots) + ids(1 + n, 2 + 3 * n) for n in range(questions)]
    return [(context, choice) for context in contexts for choice in ([5], [6], [5, 7, 9], [5, 7, 8, 4], [9] * 11)]


def check(llm, folder, pairs):
    for (context, continuation), result in zip(pairs, llm.score(pairs), strict=True):
        expected = token_logprobs(folder, context + continuation)[len(context) - 1 :]
        np.testing.assert_allclose(result.token_logprobs, expected, atol=1e-4)
        assert result.loglikelihood == pytest.approx(expected.sum(), abs=1e-3)
        assert result.token_ids == continuation


def test_each_distinct_prefix_is_computed_once(tiny, tiny_llm):
    pairs = multiple_choice(4)
    check(tiny_llm, tiny, pairs)
    inputs = [(a + b)[:-1] for a, b in pairs]
    assert tiny_llm.stats.live_rows == len({tuple(x[: n + 1]) for x in inputs for n in range(len(x))})
    assert tiny_llm.stats.live_rows > 0.85 * tiny_llm.stats.computed_rows


def test_only_the_likeliest_tokens_are_greedy(tiny, tiny_llm):
    context, best = ids(3, 6), []
    for _ in range(3):
        best.append(int(logprobs_of(tiny, context + best)[-1].argmax()))
    results = tiny_llm.score([(context, best), (context, [*best[:2], (best[2] + 1) % 320])])
    assert [result.is_greedy for result in results] == [True, False]


def test_new_pairs_compile_nothing_and_neighbours_change_no_bit(tiny_llm):
    tiny_llm.runtime.runner.program.cache_clear()  # sequences may have compiled it for their own shapes
    pairs = multiple_choice(3)
    alone = tiny_llm.score(pairs[7:8])
    assert tiny_llm.score(pairs)[7:8] == alone
    programs = tiny_llm.runtime.runner.program(()).step, tiny_llm.runtime.runner.head
    assert [program._cache_size() for program in programs] == [1, 1]


def test_text_is_encoded_whole_and_an_empty_context_is_bos(tiny_llm):
    tokenizer = tiny_llm.get_tokenizer()
    whole, context = tokenizer.encode("the cat sat"), tokenizer.encode("the cat")
    bare = tokenizer.encode("the cat", add_special_tokens=False)
    texts = tiny_llm.score([("the cat", " sat"), ("", "the cat"), (context, " sat")])
    rest = whole[len(context) :]
    assert texts == tiny_llm.score([(context, rest), ([tokenizer.bos_token_id], bare), (context, rest)])
    assert tiny_llm.score([]) == []


@pytest.fixture(scope="module")
def short(tiny):
    """A limit of 32 tokens, and a pool that holds no more."""
    return LLM(tiny, **TINY_OPTIONS | {"page_size": 16, "num_pages": 2, "max_model_len": 32})


def test_lengths_at_the_limit(tiny, short):
    """Fault 18. The last token is never fed, so a window of 32 scores 32 tokens after the first."""
    check(short, tiny, [([1], ids(n, n)) for n in (30, 31, 32)])
    for length in (31, 32, 100):
        tokens = [1, *ids(length, length)]
        expected = rolling_logprobs(tiny, tokens, 32, 32).sum()
        assert perplexity(short, [tokens[1:]]).loglikelihood == pytest.approx(expected, abs=1e-3)
    long = ids(0, 50)
    assert short.score([(long, [4, 5])], truncate=True) == short.score([(long[-31:], [4, 5])])
    with pytest.raises(RequestError, match="the continuation has 33 tokens, but max_model_len is 32"):
        short.score([([1], long[:33])], truncate=True)

    (output,) = short.generate([long[:31]], GREEDY)[0].outputs
    assert (output.token_ids, output.finish_reason) == ([logprobs_of(tiny, long[:31])[-1].argmax()], "length")
    with pytest.raises(RequestError, match="32 tokens, but max_model_len is 32"):
        short.generate([long[:32]], GREEDY)


def test_scoring_and_the_prefix_cache_leave_each_other_right(tiny, short):
    """Fault 19: scores are the same before and after their pages are cached, and no overwritten page is reused."""

    def generate():
        return short.generate([list(range(20))], GREEDY)[0].outputs[0].token_ids, short.stats.prefix_hit_tokens

    pair, tokens = ([0], list(range(1, 33))), reference_generate(tiny, range(20), 4)
    first, second = short.score([pair]), short.score([pair])
    np.testing.assert_allclose(first[0].token_logprobs, token_logprobs(tiny, list(range(33))), atol=1e-4)
    assert generate() == (tokens, 0)
    short.score([([9], [8, 7])])  # fits the page that holds no prefix
    assert generate() == (tokens, 16)
    assert first == second == short.score([pair])
    check(short, tiny, multiple_choice(3, shots=13))  # forks must give up their pages, and compute them again
    assert generate() == (tokens, 0)


def test_pinned_pages_are_neither_written_nor_counted_on(tiny, short):
    engine = short._engine

    def pin(*counts):
        state = engine.borrow()
        engine.give_back(state.cache, [state.pages[0]._replace(pinned=np.array(counts, np.int32))])
        return np.array(engine.state.cache[0].k[:, 0])

    before = pin(1, 0)
    try:
        check(short, tiny, multiple_choice(1, shots=3))
        with pytest.raises(RequestError, match="2 pages of 16 tokens, of which open sequences hold 1"):
            short.score([(ids(0, 17), [5])])
    finally:
        after = pin(0, 0)
    np.testing.assert_array_equal(after, before)


def test_sliding_groups_recycle_their_pages(tmp_path):
    folder = tiny_model(tmp_path, "gqa", window=(5, 12))
    llm = LLM(folder, **TINY_OPTIONS | {"page_size": 4, "num_pages": 8})
    check(llm, folder, [([4], ids(1, 90)), *multiple_choice(4, shots=45)])


def test_the_dense_path(tmp_path):
    folder = tiny_model(tmp_path, "primitives", quirk="alibi")
    llm = LLM(folder, max_num_seqs=4, max_model_len=48)
    assert llm._engine.model.path == "dense"
    check(llm, folder, multiple_choice(2, shots=5))


def test_capped_logits(shared):
    folder = shared / "exports" / "gemma2-builder-fp32"
    case = json.loads((folder / "expected.json").read_text())["cases"][2]
    prompt = case["prompt_ids"]
    whole, *firsts = LLM(folder, **TINY_OPTIONS).score([(prompt, case["new_ids"]), *((prompt, [n]) for n in range(8))])
    assert whole.is_greedy
    offsets = np.subtract([x.loglikelihood for x in firsts], case["prompt_last_logits_first8"])
    assert np.ptp(offsets) < 1e-3


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ("text", "a list of"),
        (("a", "b"), "pair 0: expected"),
        ([("a", "b"), ("a", "")], "pair 1: the continuation is empty"),
        ([([1], [320])], "pair 0: token id 320 at index 0 of the continuation"),
        ([([-1], [3])], "of the context is outside"),
        ([(None, "b")], "the context must be text or a list of token ids"),
        ([("a", "b"), ("a", "\ud800")], "pair 1: .* not valid Unicode"),
        ([([1] * 2048, [2, 3])], "2050 tokens, but max_model_len is 2048"),
    ],
)
def test_bad_pairs_are_named(tiny_llm, pairs, message):
    with pytest.raises(RequestError, match=message):
        tiny_llm.score(pairs)


def test_unknown_option(tiny_llm):
    with pytest.raises(UnsupportedError, match="batch_size"):
        tiny_llm.score([("a", "b")], batch_size=2)


def test_an_interrupted_run_leaves_the_engine_usable(tiny_llm):
    before, epoch = tiny_llm.score([([1], [4, 5])]), tiny_llm._engine.epoch

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scoring.score_spans(tiny_llm.runtime.runner, [scoring.Span(np.array(ids(0, 300), np.int32), 1)], interrupt)
    assert (tiny_llm.score([([1], [4, 5])]), tiny_llm._engine.epoch) == (before, epoch)


@pytest.mark.parametrize("tiled", [True, False])
def test_memory_has_no_term_of_tokens_by_vocabulary(tmp_path, monkeypatch, tiled):
    """The logits of 8,192 tokens over 151,936 ids would take 5 GB. Nor is the pool copied."""
    shape = {"model_type": "llama", "vocab_size": 151_936, "hidden_size": 32, "intermediate_size": 64}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 8192}
    (tmp_path / "shape.json").write_text(json.dumps(shape))
    engine = LLM(convert(tmp_path / "shape.json", tmp_path / "model"))._engine
    model, batch = engine.model, pack([], scoring.choose_shape([engine]), range(1), engine.sizes.columns)
    weights, cache = model.weight_shapes(), engine.arguments()[1].cache
    trunk = jax.jit(partial(run_model, model), donate_argnums=1).lower(weights, cache, batch)
    if tiled:
        used = trunk.compile().memory_analysis()
        pool = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))
        assert used.temp_size_in_bytes + used.output_size_in_bytes - pool < min(pool // 8, 2**26)
    else:
        monkeypatch.setattr(type(model), "head_product", lambda *_: None)
    rows = np.zeros(8192, np.int32)  # more than any one call is given
    hidden = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(rows), *x.shape[1:]), x.dtype), trunk.out_info.hidden)
    head = jax.jit(partial(score_rows, model)).lower(weights, hidden, rows)
    assert head.compile().memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.hub
def test_the_real_models_loglikelihoods(shared, smol):
    cases = json.loads((shared / "exports" / "smollm2-135m-instruct.json").read_text())["loglikelihoods"]
    for case, result in zip(cases, smol.score([(x["context"], x["continuation"]) for x in cases]), strict=True):
        assert (result.token_ids, result.is_greedy) == (case["continuation_ids"], case["is_greedy"])
        assert result.loglikelihood == pytest.approx(case["loglikelihood"], abs=1e-3)
        np.testing.assert_allclose(result.token_logprobs, case["token_logprobs"], atol=1e-3)
