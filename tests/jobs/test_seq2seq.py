"""Jobs for a model whose encoder reads the prompt, against the tokens that onnxruntime gives."""

import pytest

from accel import LLM
from tests.engine.encoder_goldens import SMALL, golden_cases
from tests.jobs.helpers import assert_errors, request

GREEDY = {"sampling": {"temperature": 0.0, "max_tokens": 24}}
LIMIT = 192


@pytest.fixture(scope="module")
def model(shared):
    return shared / "encoders" / "t5-optimum"


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, **SMALL, max_model_len=LIMIT)


@pytest.fixture
def run(job_of, llm, model):
    return job_of(llm, model)


def test_a_prompt_goes_to_the_encoder(run, llm, model):
    cases = [case for case in golden_cases(model) if len(case["prompt_ids"]) == 1]
    rows = [{"prompt": case["encoder_prompt"]} for case in cases]
    *plain, ids, posted = run(
        [*rows, {"prompt": cases[0]["encoder_prompt_ids"]}, request("a", prompt=cases[1]["encoder_prompt"])], **GREEDY
    )
    texts = [llm.get_tokenizer().decode(case["new_ids"], skip_special_tokens=True) for case in cases]
    assert [line["generated_text"] for line in plain] == texts
    assert [line["prompt_tokens"] for line in plain] == [len(case["encoder_prompt_ids"]) for case in cases]
    assert ids["outputs"][0]["token_ids"] == cases[0]["new_ids"]
    assert posted["response"]["body"]["choices"][0]["text"] == texts[1]


def test_a_prompt_has_the_whole_context_to_itself(run):
    cases = [({"prompt": "x" * 400}, f"the encoder's limit is {LIMIT}; --truncate"), ({"prompt": ""}, "empty")]
    assert_errors(run, cases, **GREEDY)
    (line,) = run([cases[0][0]], output="cut.jsonl", truncate=True, **GREEDY)
    assert (line["truncated"], line["prompt_tokens"], line["completion_tokens"]) == (True, LIMIT, 24)
