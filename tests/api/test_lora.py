"""Adapters on the rows of one batch, against NumPy with each adapter merged into the weights."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models
from typer.testing import CliRunner

from accel import LLM, LoRARequest
from accel.cli import build_app
from accel.errors import AccelError
from accel.jobs.adapters import read_flags
from tests.convert.checkpoints import BASE, make_weights, reference_logits, write_checkpoint
from tests.engine.checks import counting_compiles, greedy, random_prompts
from tests.jobs.helpers import read_results, request, write_lines

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "page_size": 4}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 4}
WEIGHTS = make_weights(BASE)
TARGETS = [("q_proj", "v_proj"), ("k_proj", "o_proj", "up_proj"), ("gate_proj", "down_proj"), ("v_proj",)]


def write_adapter(folder, targets, rank=2, seed=0, **config):
    """A PEFT folder. Returns the merged weights."""
    rng, merged, tensors = np.random.default_rng(seed), dict(WEIGHTS), {}
    for name, weight in WEIGHTS.items():
        if name.split(".")[-2] in targets:
            a, b = (rng.normal(0, 0.2, shape).astype("f4") for shape in ((rank, weight.shape[1]), (len(weight), rank)))
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            merged[name] = weight + 5 / rank * b @ a
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 5} | config))
    return merged


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("lora") / "base")


@pytest.fixture(scope="module")
def adapters(base):
    """(request, merged weights), the base model first."""
    folders = [base.parent / f"adapter{index}" for index in range(len(TARGETS))]
    merged = [write_adapter(folder, TARGETS[index], index + 1, index) for index, folder in enumerate(folders)]
    return [(None, WEIGHTS), *((LoRARequest(f.name, i, f), merged[i]) for i, f in enumerate(folders))]


@pytest.fixture(scope="module")
def llm(base):
    return LLM(base, **SIZES, **LORA)


def assert_right(result, weights):
    output = result.outputs[0]
    logits = reference_logits(BASE, weights, result.prompt_token_ids + output.token_ids[:-1])[-len(output.token_ids) :]
    assert logits.argmax(1).tolist() == output.token_ids
    found = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
    np.testing.assert_allclose(found, logits.max(1) - np.logaddexp.reduce(logits, 1), atol=2e-4)


def test_more_adapters_than_slots_with_one_prompt_and_no_compilation(llm, adapters):
    prompts, params = random_prompts(0, [13, 2, 9], vocab=50), greedy(6, logprobs=0)
    llm.generate(prompts, params, lora_request=adapters[1][0])
    rows = [(prompt, *adapter) for prompt in prompts for adapter in adapters]
    with counting_compiles() as compiles:
        results = list(llm.stream((prompt, params, lora) for prompt, lora, _ in rows))
    assert not compiles and len(results) == len(rows)
    for result in results:
        assert_right(result, rows[int(result.request_id)][2])


def test_a_prefix_is_shared_only_within_an_adapter(llm, adapters):
    prompts, hits = random_prompts(1, [14], vocab=50), []
    for lora, weights in (adapters[index] for index in (0, 1, 2, 3, 1, 0)):
        assert_right(*llm.generate(prompts, greedy(2, logprobs=0), lora_request=lora), weights)
        hits.append(llm.stats.prefix_hit_tokens)
    assert hits == [0, 0, 0, 0, 12, 12]


def test_an_adapter_that_is_saved_again_is_read_again(llm, tmp_path):
    for seed in (1, 2):
        weights = write_adapter(tmp_path, ["o_proj"], seed=seed, rank=seed)
        assert_right(
            *llm.generate([[7] * 9], greedy(3, logprobs=0), lora_request=LoRARequest("a", 1, tmp_path)), weights
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"r": 3}, "has rank 2, and adapter_config.json says 3"),
        ({"rank": 5}, "max_lora_rank"),
        ({"targets": ["lm_head"]}, "lm_head' is not a projection in a layer"),
    ],
    ids=str,
)
def test_what_cannot_be_applied_is_named(llm, tmp_path, options, message):
    write_adapter(tmp_path, **{"targets": ["q_proj"]} | options)
    with pytest.raises(AccelError, match=message):
        llm.generate([[1]], lora_request=LoRARequest("a", 1, tmp_path))


@pytest.mark.parametrize("path", ["~no-such-user/adapter", "a" * 300], ids=["no such home", "too long"])
def test_a_path_that_cannot_exist_is_named(llm, path):
    with pytest.raises(AccelError, match=path):
        llm.generate([[1]], lora_request=LoRARequest("a", 1, path))


def test_factors_of_a_vision_tower_are_not_taken_for_the_decoders(llm, tmp_path, caplog):
    weights, file = write_adapter(tmp_path, ["q_proj"]), tmp_path / "adapter_model.safetensors"
    text, lora = load_file(file), LoRARequest("a", 1, tmp_path)
    vision = {name.replace(".layers.", ".vision_tower.layers."): 2 * factor for name, factor in text.items()}
    save_file(text | vision, file)
    assert_right(*llm.generate([[7] * 9], greedy(3, logprobs=0), lora_request=lora), weights)
    assert "go unused" in caplog.text

    save_file(vision, file)
    with pytest.raises(AccelError, match="no LoRA factors for a decoder"):
        llm.generate([[1]], lora_request=lora)


def test_a_job_never_takes_an_adapter_that_changed_after_it_began(llm, tmp_path):
    weights = write_adapter(tmp_path, ["q_proj"])
    (lora,) = read_flags([f"a={tmp_path}"]).requests.values()
    write_adapter(tmp_path, ["q_proj"], lora_alpha=50)
    (refused,) = llm.stream([([7], greedy(1), lora)])
    assert "has changed since the job began" in refused.error

    write_adapter(tmp_path, ["q_proj"])
    assert_right(*llm.generate([[7] * 9], greedy(3, logprobs=0), lora_request=lora), weights)


def test_adapters_must_be_enabled(tiny_llm, adapters):
    with pytest.raises(AccelError, match="enable_lora=True"):
        tiny_llm.generate([[1]], lora_request=adapters[1][0])


@pytest.mark.slow
def test_a_batch_file_names_its_adapters(tmp_path, adapters):
    base = write_checkpoint(tmp_path / "base")
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(50)}, "w0"))
    words.save(str(base / "tokenizer.json"))
    names, prompt = ["base", "adapter0", "adapter1", "missing"], [7, 8, 9]
    rows = [request(name, model=name, prompt=prompt, max_tokens=1, temperature=0, logprobs=0) for name in names]
    flags = [f"--lora={lora.lora_name}={lora.lora_path}" for lora, _ in adapters[1:3]]
    files = [str(write_lines(tmp_path / "in.jsonl", rows)), "-o", str(tmp_path / "out.jsonl")]
    with pytest.raises(AccelError, match="max_lora_rank"):
        CliRunner().invoke(
            build_app(), ["batch", str(base), *files, *flags, "--max-lora-rank=1"], catch_exceptions=False
        )
    assert not list(tmp_path.glob("out*"))
    CliRunner().invoke(build_app(), ["batch", str(base), *files, *flags], catch_exceptions=False)

    *good, bad = read_results(tmp_path / "out.jsonl")
    for line, (_, weights) in zip(good, adapters[:3], strict=True):
        logits, (choice,) = reference_logits(BASE, weights, prompt)[-1], line["response"]["body"]["choices"]
        expected = logits.max() - np.logaddexp.reduce(logits)
        assert choice["logprobs"]["token_logprobs"] == [pytest.approx(expected, abs=2e-4)]
    assert "model is 'missing'; the job has adapter0, adapter1" in json.dumps(bad)
