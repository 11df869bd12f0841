"""`LLM.beam_search` against transformers, and against a plain search over onnxruntime's logits."""

from functools import partial

import numpy as np
import pytest

from accel import LLM, AccelError, BeamSearchParams, RequestError
from tests.conftest import TINY_OPTIONS
from tests.convert.test_encoders import TEXT, saved_model, tensors
from tests.engine import test_recurrent
from tests.engine.checks import greedy, random_prompts
from tests.engine.test_not_finite import BAD, with_bad_token
from tests.evaluate.reference import logprobs_of
from tests.peers import require
from tests.tiny_models import reference_generate, save_tokenizer


def plain_search(logprobs, prompt, width, length):
    """With no stop token: (log-probability, tokens) of each beam, the best first."""
    beams = [(0.0, prompt)]
    for _ in range(length):
        longer = [(total + x, [*ids, token]) for total, ids in beams for token, x in enumerate(logprobs(ids)[-1])]
        beams = sorted(longer, reverse=True)[:width]
    return beams


def check(output, beams):
    assert [sequence.tokens for sequence in output.sequences] == [ids for _, ids in beams]
    np.testing.assert_allclose([x.cum_logprob for x in output.sequences], [total for total, _ in beams], atol=1e-3)


@pytest.mark.parametrize(("width", "limit"), [(2, None), (3, 3), (6, None)])
def test_beams_fork_in_and_across_pages(tiny, tiny_llm, width, limit):
    prompts = random_prompts(width, [13, 1, 8])
    tiny_llm.reset_prefix_cache()
    outputs = tiny_llm.beam_search(prompts, BeamSearchParams(width, 6, ignore_eos=True), concurrency_limit=limit)
    for prompt, output in zip(prompts, outputs, strict=True):
        check(output, plain_search(lambda ids: logprobs_of(tiny, ids), prompt, width, 6))
    assert tiny_llm.stats.live_rows == 22 + 3 * 5 * width  # each prompt once, and then a token for each beam


def test_results_have_vllms_shape(tiny, tiny_llm):
    tokenizer = tiny_llm.get_tokenizer()
    prompt = tokenizer.encode("the cat")
    (output,) = tiny_llm.beam_search([{"prompt": "the cat"}], BeamSearchParams(beam_width=2, max_tokens=3))
    assert len(output.sequences) == 2
    for sequence in output.sequences:
        assert sequence.text == tokenizer.decode(sequence.tokens, skip_special_tokens=True)
        assert sequence.tokens[:-3] == prompt and sequence.finish_reason == "length"
        rows = logprobs_of(tiny, sequence.tokens[:-1])[-3:]
        for token, entry, row in zip(sequence.tokens[-3:], sequence.logprobs, rows, strict=True):
            order = np.argsort(-row)[:4].tolist()
            assert next(iter(entry)) == token
            assert {other: x.rank for other, x in entry.items()} == {x: order.index(x) + 1 for x in order}
            assert entry[token].logprob == pytest.approx(row[token], abs=1e-4)


def test_a_temperature_divides_the_logits(tiny, tiny_llm):
    def tempered(ids):
        logits = logprobs_of(tiny, ids) / 0.25
        return logits - np.logaddexp.reduce(logits, 1, keepdims=True)

    (output,) = tiny_llm.beam_search([5, 6], BeamSearchParams(2, 3, ignore_eos=True, temperature=0.25))
    check(output, plain_search(tempered, [5, 6], 2, 3))


def test_the_prefix_cache_and_open_sequences_are_shared_and_left_right(tiny, tiny_llm):
    prompt, params = list(range(20, 39)), BeamSearchParams(2, 7, ignore_eos=True)
    tiny_llm.reset_prefix_cache()
    with tiny_llm.sequence([9, 8, 7]) as sequence:
        first = tiny_llm.beam_search([prompt], params)
        assert tiny_llm.beam_search([prompt], params) == first and tiny_llm.stats.prefix_hit_tokens == 16
        assert sequence.append(6).argmax() == logprobs_of(tiny, [9, 8, 7, 6])[-1].argmax()
    assert tiny_llm.generate([prompt], greedy(4))[0].outputs[0].token_ids == reference_generate(tiny, prompt, 4)
    assert tiny_llm.stats.prefix_hit_tokens == 16


@pytest.mark.parametrize(
    ("prompts", "settings", "options", "message"),
    [
        ("a", (0, 4), {}, "beam_width must be an integer at least 1"),
        ("a", (2, None), {}, "max_tokens must be an integer"),
        ("a", (1000, 200), {}, "prompt 0: 1000 beams after .* need up to .* raise num_pages"),
        (["a", ""], (2, 4), {}, "prompt 1: the prompt is empty"),
        ({"prompt": "a", "multi_modal_data": {"image": "a.png"}}, (2, 4), {}, "no images or audio"),
        ("a", (2, 4), {"concurrency_limit": 0}, "concurrency_limit must be"),
        ("a", (2, 4), {"lora_request": "x"}, "lora_request"),
    ],
)
def test_bad_input_is_refused(tiny_llm, prompts, settings, options, message):
    with pytest.raises(AccelError, match=message):
        tiny_llm.beam_search(prompts, BeamSearchParams(*settings), **options)


def check_against_transformers(model, llm, prompts, stop_ids):
    """Returns the lengths of the beams that stopped."""
    lengths = set()
    for width, penalty in ((3, 1.0), (4, 0.0), (2, 2.0)):
        params = BeamSearchParams(width, 10, length_penalty=penalty)
        options = {"num_beams": width, "num_return_sequences": width, "length_penalty": penalty, "max_new_tokens": 10}
        options |= {"do_sample": False, "use_cache": False, "output_scores": True, "return_dict_in_generate": True}
        for prompt, output in zip(prompts, llm.beam_search(prompts, params, concurrency_limit=3), strict=True):
            expected = model.generate(**tensors(input_ids=[prompt], attention_mask=[[1] * len(prompt)]), **options)
            for beam, tokens, score in zip(
                output.sequences, expected.sequences, expected.sequences_scores, strict=True
            ):
                assert beam.tokens == tokens.tolist()[: len(beam.tokens)]
                assert beam.cum_logprob / len(beam.logprobs) ** penalty == pytest.approx(score.item(), abs=1e-4)
                assert (beam.finish_reason == "stop") == (beam.tokens[-1] in stop_ids)
                lengths |= {len(beam.logprobs)} if beam.finish_reason == "stop" else set()
    return lengths


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_transformers_finds_the_same_beams(tmp_path, family, request):
    torch, transformers = require("torch"), require("transformers")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on such small products, threads only wait for each other
    if family == "llama":
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**TEXT, initializer_range=0.3)
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    else:
        model = saved_model(tmp_path, family, "AutoModelForSeq2SeqLM")
    prompts = random_prompts(0, [11, 3, 17, 2])
    model.generation_config.update(forced_eos_token_id=None, eos_token_id=None)
    seen = model.generate(**tensors(input_ids=prompts[:1]), max_new_tokens=10, num_beams=4, use_cache=False)[0]
    stop_ids = sorted({*seen[[-6, -1]].tolist()})  # tokens that it really writes
    model.generation_config.eos_token_id = model.config.eos_token_id = stop_ids
    model.save_pretrained(tmp_path)
    llm = LLM(tmp_path, **TINY_OPTIONS, num_pages=20)
    assert len(check_against_transformers(model, llm, prompts, stop_ids)) > 1


@pytest.mark.slow
def test_a_sliding_window_a_stop_token_and_a_prompt_that_is_not_finite(tmp_path):
    folder = with_bad_token(tmp_path, window=6)
    word, stop = 7, int(logprobs_of(folder, [7])[0].argmax())
    save_tokenizer(folder, eos=stop)
    llm = LLM(folder, **TINY_OPTIONS | {"page_size": 4})
    prompt = list(range(10, 33))
    bad, good = llm.beam_search([[*prompt, BAD], prompt], BeamSearchParams(2, 9, ignore_eos=True))
    assert "not finite" in bad.error and bad.sequences == []
    check(good, plain_search(lambda ids: logprobs_of(folder, ids), prompt, 2, 9))

    for includes, text in ((False, f"t{word}"), (True, f"t{word} t{stop}")):
        (output,) = llm.beam_search(f"t{word}", BeamSearchParams(1, 5, include_stop_str_in_output=includes))
        assert [(x.tokens, x.text, x.finish_reason) for x in output.sequences] == [([word, stop], text, "stop")]


@pytest.mark.slow
def test_recurrent_states_fork(tmp_path):
    folder = test_recurrent.converted(tmp_path, test_recurrent.HYBRID | {"num_hidden_layers": 2})
    llm = LLM(folder, **TINY_OPTIONS, num_saved_states=3)
    prompts = random_prompts(0, [9, 2])
    for prompt, output in zip(prompts, llm.beam_search(prompts, BeamSearchParams(3, 3, True)), strict=True):
        check(output, plain_search(lambda ids: test_recurrent.logprobs(folder, ids), prompt, 3, 3))
    with pytest.raises(RequestError, match="4 beams need a saved state each, and 3 are free"):
        llm.beam_search(prompts, BeamSearchParams(4, 3))
