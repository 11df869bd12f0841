"""The generating cases of ../shared/encoders, as prompts."""

import json

import numpy as np

from accel import SamplingParams

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "page_size": 8}
GREEDY = SamplingParams(temperature=0, max_tokens=24)


def golden_cases(folder):
    """The folder's cases, each with its `request`."""
    golden = json.loads((folder / "expected.json").read_text())
    return [case | {"request": _request(folder, golden["kind"], case)} for case in golden["cases"]]


def _request(folder, kind, case):
    if kind == "vision":
        return {"prompt": case["prompt"], "multi_modal_data": {"image": [folder / name for name in case["images"]]}}
    audio = kind == "speech" and {"prompt": "", "multi_modal_data": {"audio": folder / case["audio"]}}
    return {
        "encoder_prompt": audio or case["encoder_prompt"],
        "decoder_prompt": {"prompt_token_ids": case["prompt_ids"]},
    }


def assert_golden_tokens(llm, cases, tokens=24):
    params = SamplingParams(temperature=0, max_tokens=tokens)
    results = llm.generate([case["request"] for case in cases], params, use_tqdm=False)
    assert [result.prompt_token_ids for result in results] == [case["prompt_ids"] for case in cases]
    assert [result.outputs[0].token_ids for result in results] == [case["new_ids"][:tokens] for case in cases]


def assert_golden_logits(logits, case):
    np.testing.assert_allclose(logits[:8], case["prompt_last_logits_first8"], atol=1e-3)
