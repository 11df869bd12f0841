"""Vision-language models from end to end, against the shared goldens."""

import base64
import json
from types import SimpleNamespace

import pytest
from PIL import Image

from accel import LLM, SamplingParams
from accel.errors import AccelError

PAGE = 8
TEXT, RED, BLUE, SIGN, BOTH = range(5)  # the cases; the second and third have equal ids


def golden_cases(folder):
    """The cases, each with its images as absolute paths."""
    cases = json.loads((folder / "expected.json").read_text())["cases"]
    for case in cases:
        case["images"] = [(folder / name).resolve() for name in case["images"]]
    return cases


def as_prompt(case, **keys):
    images = {"multi_modal_data": {"image": list(map(Image.open, case["images"]))}} if case["images"] else {}
    return (keys or {"prompt_token_ids": case["prompt_ids"]}) | images


def as_conversation(case, image_part):
    paths = iter(case["images"])
    (message,) = case["messages"]
    parts = [image_part(next(paths)) if part["type"] == "image" else part for part in message["content"]]
    return [{**message, "content": parts}]


def data_url(path):
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def file_url(path):
    return {"type": "image_url", "image_url": {"url": path.as_uri()}}


def greedy(count=24):
    return SamplingParams(temperature=0, max_tokens=count)


def assert_golden(results, cases):
    assert [list(result.prompt_token_ids) for result in results] == [case["prompt_ids"] for case in cases]
    assert [list(result.outputs[0].token_ids) for result in results] == [case["new_ids"] for case in cases]


@pytest.fixture(
    scope="module",
    params=["smolvlm-dynamo", "qwen2.5-vl-mobius", pytest.param("gemma3-vision-mobius", marks=pytest.mark.slow)],
)
def model(request, shared):
    """The pool holds the longest case and little more, so a batch of them preempts."""
    folder = shared / "encoders" / request.param
    cases = golden_cases(folder)
    pages = max(len(case["prompt_ids"]) + len(case["new_ids"]) for case in cases) // PAGE + 3
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "page_size": PAGE, "num_pages": pages}
    llm = LLM(folder, **sizes, allowed_local_media_path=shared / "encoders", limit_mm_per_prompt={"image": 2})
    config = json.loads((folder / "config.json").read_text())
    return SimpleNamespace(
        llm=llm, cases=cases, image_token=config.get("image_token_id") or config["image_token_index"]
    )


def test_each_case_alone(model):
    for case in model.cases:
        assert_golden(model.llm.generate(as_prompt(case), greedy()), [case])
        assert_golden(model.llm.chat(as_conversation(case, file_url), greedy()), [case])


def test_one_mixed_batch_under_preemption(model):
    cases = [model.cases[index] for index in (TEXT, SIGN, SIGN, RED, TEXT, BLUE, BOTH, SIGN, RED, TEXT)]
    assert_golden(model.llm.chat([as_conversation(case, data_url) for case in cases], greedy()), cases)
    assert model.llm.stats.preemptions > 0
    assert_golden(model.llm.generate([as_prompt(case) for case in cases], greedy()), cases)


def test_pages_are_shared_by_equal_images_only(model):
    red, blue = model.cases[RED], model.cases[BLUE]

    def hits(case, **keys):
        (result,) = model.llm.generate(as_prompt(case) | keys, greedy(1))
        assert keys or list(result.outputs[0].token_ids) == case["new_ids"][:1]
        return model.llm.stats.prefix_hit_tokens

    ids = red["prompt_ids"]
    before_image = ids.index(model.image_token) // PAGE * PAGE
    model.llm.reset_prefix_cache()
    assert hits(red) == 0
    assert hits(red) == (len(ids) - 1) // PAGE * PAGE
    assert hits(blue) == before_image > 0
    assert hits(blue, mm_processor_kwargs={"resample": 0}) == before_image


def test_a_bad_image_is_the_error_of_its_own_prompt(model):
    sign = model.cases[SIGN]
    damaged = as_prompt(sign) | {"multi_modal_data": {"image": sign["images"][0].read_bytes()[:500]}}
    results = sorted(model.llm.stream([damaged, as_prompt(sign)], greedy()), key=lambda result: result.request_id)
    assert "image 0: the image cannot be decoded" in results[0].error
    assert_golden(results[1:], [sign])

    parts = [data_url(sign["images"][0])] * 3
    with pytest.raises(AccelError, match="limit_mm_per_prompt allows 2"):
        model.llm.chat([{"role": "user", "content": parts}])


def test_a_model_of_text_refuses_images(tiny_llm):
    image = Image.new("RGB", (8, 8))
    with pytest.raises(AccelError, match=r"part 0 is an image, which is not text, and .* has no image encoder"):
        tiny_llm.chat([{"role": "user", "content": [{"type": "image_pil", "image_pil": image}]}])
    with pytest.raises(AccelError, match="image"):
        tiny_llm.generate({"prompt": "a", "multi_modal_data": {"image": image}})


@pytest.mark.slow
@pytest.mark.hub
def test_smolvlm_by_its_hub_id(shared):
    case = golden_cases(shared / "encoders" / "smolvlm-256m-instruct")[0]
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 128}
    llm = LLM("HuggingFaceTB/SmolVLM-256M-Instruct", **sizes, mm_processor_kwargs=case["mm_processor_kwargs"])
    results = llm.chat(as_conversation(case, data_url), greedy())
    assert_golden(results, [case])
