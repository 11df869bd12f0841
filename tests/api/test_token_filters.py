"""`bad_words`, `allowed_token_ids` and `truncate_prompt_tokens`."""

import itertools
import random
import re

import numpy as np
import pytest

from accel import RequestError, SamplingParams
from accel.text.token_filters import banning
from tests.tiny_models import Reference


def generate(llm, prompt="Hello", **params):
    return llm.generate([prompt], SamplingParams(**params), use_tqdm=False)[0]


@pytest.mark.parametrize("seed", range(20))
def test_the_automaton_bans_just_the_texts_that_hold_a_phrase(seed):
    draws = random.Random(seed)
    phrases = {tuple(draws.choices(range(3), k=draws.randint(1 + bool(seed % 4), 4))) for _ in range(4)}
    automaton = banning(phrases, 4)
    for text in itertools.product(range(4), repeat=5):
        state = 0
        for token in text:
            state = automaton.next_state[state, automaton.token_class[token]] if state >= 0 else -1
        assert (state < 0) == any(text[at : at + len(phrase)] == phrase for phrase in phrases for at in range(5))


def test_greedy_takes_the_best_token_that_the_filters_leave(tiny, tiny_llm):
    tokenizer, reference = tiny_llm.get_tokenizer(), Reference(tiny)
    allowed = [tokenizer.encode(letter)[0] for letter in "BCDFGHJ"]
    free = generate(tiny_llm, temperature=0, allowed_token_ids=allowed).outputs[0].text
    words = [free[:2], free[4:7]]
    text = ""
    for _ in range(16):
        logits = reference(tokenizer.encode("Hello") + tokenizer.encode(text))[0][-1]
        ranked = (tokenizer.decode([allowed[index]]) for index in np.argsort(-logits[allowed]))
        text += next(letter for letter in ranked if not (text + letter).endswith(tuple(words)))
    output = generate(tiny_llm, temperature=0, allowed_token_ids=allowed, bad_words=words).outputs[0]
    assert output.text == text != free


def test_a_word_is_banned_after_a_space_too(tiny_llm):
    tokenizer = tiny_llm.get_tokenizer()
    (bare,), (spaced,) = tokenizer.encode("a"), tokenizer.encode(" a")
    ids = generate(tiny_llm, bad_words=["a"], logit_bias={bare: 100, spaced: 100}).outputs[0].token_ids
    assert not {bare, spaced} & set(ids)


def test_a_list_may_be_as_long_as_the_vocabulary(tiny_llm):
    allowed = np.arange(5, 320)
    ids = generate(tiny_llm, allowed_token_ids=allowed, logit_bias={3: 100}, seed=0).outputs[0].token_ids
    assert len(ids) == 16 and min(ids) >= 5


def test_filters_combine_with_a_constraint_and_avoid_its_dead_ends(tiny_llm):
    allowed = tiny_llm.get_tokenizer().encode("BCDX")
    form = {"regex": "(BC|BD|CD|DF|F)X"}
    result = generate(
        tiny_llm, n=16, seed=0, temperature=9, structured_outputs=form, allowed_token_ids=allowed, bad_words=["CX"]
    )
    assert {(output.text, output.finish_reason) for output in result.outputs} == {("BDX", "stop"), ("CDX", "stop")}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"bad_words": ["B"], "structured_outputs": {"regex": "B"}}, "structured_outputs and bad_words leave nothing"),
        ({"bad_words": ["BB"], "allowed_token_ids": [ord("B") + 3]}, "allowed_token_ids and bad_words leave nothing"),
        ({"bad_words": [""]}, "non-empty strings"),
        ({"bad_words": ["\ud800"]}, "not valid Unicode"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": [1.5]}, "must be an integer"),
        ({"allowed_token_ids": [320]}, "outside the vocabulary"),
        ({"truncate_prompt_tokens": 0}, "at least 1"),
    ],
)
def test_bad_filters_are_refused(tiny_llm, params, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        generate(tiny_llm, **params)


def test_a_truncated_prompt_keeps_its_last_tokens(tiny_llm):
    text = "The tide is high. " * 400
    ids = tiny_llm.get_tokenizer().encode(text)
    assert len(ids) > tiny_llm.max_model_len
    params = SamplingParams(seed=0, truncate_prompt_tokens=5)
    expected = generate(tiny_llm, ids[-5:], seed=0)
    for result in [*tiny_llm.generate([text, ids], params), *tiny_llm.stream([text], params)]:
        assert (result.prompt_token_ids, result.outputs) == (ids[-5:], expected.outputs)
    fitted = generate(tiny_llm, text, truncate_prompt_tokens=-1, max_tokens=tiny_llm.max_model_len - 9, stop="e")
    assert fitted.prompt_token_ids == ids[-9:]
