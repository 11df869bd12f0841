"""`SamplingParams.prompt_logprobs` against onnxruntime's logits and transformers'."""

import numpy as np
import pytest

from accel import LLM, RequestError, UnsupportedError
from tests.conftest import TINY_OPTIONS
from tests.convert.test_encoders import TEXT
from tests.engine.checks import greedy, ids, random_prompts
from tests.engine.test_not_finite import BAD, with_bad_token
from tests.evaluate.reference import logprobs_of
from tests.peers import require
from tests.tiny_models import reference_generate

SHARED = list(range(10, 29))  # two pages and a part of a third


def check(result, expected, count):
    """`expected` has the distribution after each token of the prompt."""
    first, *entries = result.prompt_logprobs
    assert first is None and result.error is None
    for token, entry, row in zip(result.prompt_token_ids[1:], entries, expected[:-1], strict=True):
        order = np.argsort(-row, kind="stable").tolist()
        assert list(entry) == list(dict.fromkeys([token, *order[:count]]))
        np.testing.assert_allclose([x.logprob for x in entry.values()], row[list(entry)], atol=1e-4)
        assert [x.rank for x in entry.values()] == [order.index(other) + 1 for other in entry]


def test_a_mixed_batch_with_and_without_a_prefix_hit(tiny, tiny_llm):
    prompts = [[*SHARED, 5, 6], [7], [*SHARED, 9], SHARED[:12], [*SHARED, 5, 6], [4, 4]]
    counts = [3, 2, 0, None, 20, 1]
    tiny_llm.reset_prefix_cache()
    for _ in range(2):
        results = tiny_llm.generate(prompts, [greedy(3, prompt_logprobs=count) for count in counts])
        assert ids(results) == [reference_generate(tiny, prompt, 3) for prompt in prompts]
        for prompt, count, result in zip(prompts, counts, results, strict=True):
            if count is None:
                assert result.prompt_logprobs is None
            else:
                check(result, logprobs_of(tiny, prompt), count)


def test_chat_stream_and_the_text_of_tokens(tiny, tiny_llm):
    (result,) = tiny_llm.chat([{"role": "user", "content": "the cat"}], greedy(1, prompt_logprobs=1, n=2))
    check(result, logprobs_of(tiny, result.prompt_token_ids), 1)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    assert "the cat" in "".join(entry[token].decoded_token for token, entry in pairs)

    items = [(SHARED, greedy(2, prompt_logprobs=count)) for count in (None, 21, 2)]
    plain, refused, scored = sorted(tiny_llm.stream(items), key=lambda result: result.request_id)
    assert plain.prompt_logprobs is None and ids([plain]) == ids([scored])
    assert refused.error == "21 prompt_logprobs were asked for, and the most is 20"
    check(scored, logprobs_of(tiny, SHARED), 2)
    with pytest.raises(RequestError, match="prompt 0: 21 prompt_logprobs"):
        tiny_llm.generate([SHARED], greedy(1, prompt_logprobs=21))


def test_pages_are_handed_on_even_where_the_pool_holds_few_prompts(tiny, tiny_llm):
    sizes = tiny_llm.runtime.engine.sizes
    length = 8 * sizes.page_size + 1
    prompts = [[3 + index, *SHARED * 4][:length] for index in range(sizes.pages[0] // 4)]  # twice the pool
    tiny_llm.reset_prefix_cache()
    results = tiny_llm.generate(prompts, greedy(1, prompt_logprobs=0))
    assert (tiny_llm.stats.live_rows, tiny_llm.stats.admitted) == (length * len(prompts), len(prompts))
    check(results[-1], logprobs_of(tiny, prompts[-1]), 0)


@pytest.mark.slow
def test_a_prompt_that_is_not_finite_fails_alone_and_hands_on_no_page(tmp_path):
    llm = LLM(with_bad_token(tmp_path, tokenizer=True), **TINY_OPTIONS | {"max_num_batched_tokens": 32})
    params = greedy(2, prompt_logprobs=1, logit_bias={BAD: -100})
    bad, good = llm.generate([[*SHARED, BAD, 3], SHARED], params)
    assert "not finite" in bad.error and bad.prompt_logprobs is None
    check(good, logprobs_of(tmp_path, SHARED), 1)
    assert good.outputs[0].finish_reason == "length"

    bad, good = llm.label([[3, *SHARED, BAD], [3, *SHARED]], ["t5", "t6"])
    assert "not finite" in bad.error and bad.label is None
    assert llm.label([3, *SHARED], ["t5", "t6"]) == [good] and good.error is None


@pytest.mark.slow
def test_transformers_agrees(tmp_path):
    torch, transformers = require("torch"), require("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**TEXT, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    llm = LLM(tmp_path, **TINY_OPTIONS)
    (prompt,) = random_prompts(0, [27])
    expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1).numpy()
    check(llm.generate([prompt], greedy(1, prompt_logprobs=4))[0], expected, 4)
    llm.generate([prompt], greedy(1))
    assert llm.stats.prefix_hit_tokens == 24
    check(llm.generate([prompt], greedy(1, prompt_logprobs=4))[0], expected, 4)


def test_an_adapter_is_refused(tiny_llm, monkeypatch):
    monkeypatch.setattr(type(tiny_llm.runtime.adapters), "adapter", lambda self, lora: lora)
    with pytest.raises(UnsupportedError, match="prompt_logprobs cannot be given with a lora_request"):
        tiny_llm.generate([SHARED], greedy(1, prompt_logprobs=0), lora_request=object())
