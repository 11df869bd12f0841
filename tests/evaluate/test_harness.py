"""The harness reports the same on our backend as on onnxruntime and on its own `hf` backend."""

import json
import shutil
from functools import partial
from importlib.resources import files
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from accel import LLM, RequestError, UnsupportedError
from accel.api.loading import open_model
from accel.cli import build_app
from accel.package.identity import model_fingerprint
from accel.text import Detokenizer
from tests.conftest import TINY_OPTIONS
from tests.convert.checkpoints import write_checkpoint
from tests.evaluate.reference import logprobs_of, token_logprobs
from tests.peers import require
from tests.tiny_models import reference_generate

lm_eval = require("lm_eval")
from lm_eval import utils  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from accel.evaluate.harness import AccelLM  # noqa: E402

QUESTIONS = ["is it red?", "", "who wrote the long letter that came in the morning? ", "2 + 2", "où?", "the end"]
DOCUMENTS = [{"q": q, "choices": ["no", "not now", "yes"], "label": n % 3, "a": "e"} for n, q in enumerate(QUESTIONS)]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_text": "{{q}}", "doc_to_choice": "choices"}
    | {"doc_to_target": "label", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "a {{q}}", "num_fewshot": 0}
    | {"metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}]},
    "writing": {"output_type": "generate_until", "doc_to_text": "Q: {{q}}", "doc_to_target": "a"}
    | {"generation_kwargs": {"until": ["e", "t"], "max_gen_toks": 10}, "metric_list": [{"metric": "exact_match"}]},
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(source | task))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # imports torch and runs pip
        yield folder


class Plain(TemplateLM):
    """One request at a time on onnxruntime, with the harness's own handling of pairs and windows."""

    eot_token_id, prefix_token_id = 2, 1

    def __init__(self, folder, tokenizer, max_length):
        super().__init__()
        self.folder, self.tokenizer, self.max_length = folder, tokenizer, max_length

    def tok_encode(self, string, add_special_tokens=None):
        return self.tokenizer.encode(string, add_special_tokens is not False)

    def score(self, context, continuation):
        ids, count = (context + continuation)[-self.max_length - 1 :], len(continuation)
        best = logprobs_of(self.folder, ids[:-1]).argmax(1)[-count:].tolist()
        return token_logprobs(self.folder, ids)[-count:].sum(), best == continuation

    def _loglikelihood_tokens(self, requests, **_):
        return [self.score(context, continuation) for _, context, continuation in requests]

    def loglikelihood_rolling(self, requests):
        windows = (utils.get_rolling_token_windows(self.tok_encode(*x.args), 1, self.max_length, 1) for x in requests)
        return [sum(self.score(*utils.make_disjoint_window(pair))[0] for pair in pairs) for pairs in windows]

    def generate_until(self, requests):
        prompts = [self.tok_encode(request.args[0])[10 - self.max_length :] for request in requests]
        outputs = [[*reference_generate(self.folder, prompt, 10), 2] for prompt in prompts]
        texts = [self.tokenizer.decode(ids[: ids.index(2)], skip_special_tokens=True) for ids in outputs]
        return [text.split("e")[0].split("t")[0] for text in texts]


def assert_same(tasks, ours, theirs, **options):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    found, expected = (
        lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)
        for model in (ours, theirs)
    )
    for task in TASKS:
        metrics = [f"{entry['metric']},none" for entry in TASKS[task]["metric_list"]]
        own, other = ([results["results"][task][name] for name in metrics] for results in (found, expected))
        assert own == pytest.approx(other, rel=1e-3)
        for own, other in zip(found["samples"][task], expected["samples"][task], strict=True):
            for answer, wanted in zip(own["filtered_resps"], other["filtered_resps"], strict=True):
                assert answer == (wanted if task == "writing" else pytest.approx(wanted, abs=1e-3))
    assert any(sample["filtered_resps"][0] for sample in found["samples"]["writing"])


@pytest.mark.parametrize("shots", [0, 2])
def test_same_as_onnxruntime(tasks, tiny, tiny_llm, shots):
    ours = AccelLM(tiny_llm, max_length=32, batch_size=1, device="cuda:0")
    assert_same(tasks, ours, Plain(tiny, ours.tokenizer, 32), num_fewshot=shots)


@pytest.mark.slow
def test_same_as_the_hf_backend(tasks, tiny, tmp_path):
    require("accelerate")
    from lm_eval.models.huggingface import HFLM

    config = json.loads((files("accel.configs") / "models" / "tiny.json").read_text())
    folder = write_checkpoint(tmp_path / "checkpoint", config | {"bos_token_id": 1, "eos_token_id": 2})
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(tiny / name, folder)
    llm, chat = LLM(folder, **TINY_OPTIONS), {"apply_chat_template": True, "num_fewshot": 1}
    for settings, options in (
        ({"max_length": 32}, {}),
        ({"max_length": 24, "add_bos_token": False}, {"num_fewshot": 1}),
        ({"add_bos_token": True}, {}),
        ({}, chat),
    ):
        theirs = HFLM(str(folder), device="cpu", **settings)
        theirs.get_model_info = dict  # it would ask the hub
        assert_same(tasks, AccelLM(llm, **settings), theirs, **options)


def test_the_command_records_the_model(tasks, tiny, tiny_llm, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    flags = ["--max-num-seqs=4", "--max-num-batched-tokens=8", "--page-size=8", "--deterministic", "--max-length=32"]
    flags += ["--tasks", "choice", "--include_path", tasks, "--output_path", tmp_path, "--model_args", "seed=3"]
    printed = CliRunner().invoke(build_app(), ["eval", str(tiny), *map(str, flags)], catch_exceptions=False).stdout
    results = json.loads(next(tmp_path.rglob("results*.json")).read_text())
    assert f"{results['results']['choice']['acc,none']:.4f}" in printed
    assert (results["max_length"], results["config"]["model_args"]["seed"]) == (32, 3)
    assert (results["config"]["model_dtype"], results["config"]["model_backend"]) == ("float32", "native")
    assert results["config"]["model_sha"] == model_fingerprint(open_model(tiny))


def test_a_continuation_that_merges_into_its_context_is_still_scored(tiny_llm):
    tokenizer = tiny_llm.get_tokenizer()
    word = next(
        token for token in sorted(tokenizer.get_vocab()) if token.isascii() and token.isalpha() and len(token) == 2
    )
    ((found, _),) = AccelLM(tiny_llm).loglikelihood([SimpleNamespace(args=(f".{word[0]}", word[1]))])
    assert found == tiny_llm.score([(".", word)])[0].loglikelihood


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"max_gen_toks": 32}, RequestError, "must be below max_length"),
        ({"max_gen_toks": 4, "num_beams": 2}, UnsupportedError, "beam search"),
        ({"max_gen_toks": 4, "typical_p": 0.5}, UnsupportedError, "typical_p"),
    ],
)
def test_generation_settings_are_honoured_or_refused(tiny_llm, settings, error, message):
    with pytest.raises(error, match=message):
        AccelLM(tiny_llm, max_length=32).generate_until([SimpleNamespace(args=("a", settings))])


def scripted(llm, monkeypatch, text):
    """Makes `llm` write `text` for every prompt, up to where the request's own settings stop it."""
    tokenizer = llm.get_tokenizer()

    def stream(jobs, **_):
        for index, (prompt, params) in enumerate(jobs):
            ids = tokenizer.encode(text)
            detokenizer = Detokenizer(
                tokenizer, prompt, stop=params.stop, skip_special_tokens=params.skip_special_tokens
            )
            output = SimpleNamespace(token_ids=ids[: detokenizer.extend(ids)])
            yield SimpleNamespace(request_id=index, error=None, outputs=[output])

    monkeypatch.setattr(llm, "stream", stream)


@pytest.mark.parametrize(
    ("marker", "written", "until"),
    [
        ("</think>", "Hm.\n\nSo.</think>\n\n42\n\nNext", ["\n\n"]),
        ("<pad>", "Hm.\n\nSo.<pad> 42</s>", ["\n\n", "s"]),  # a special token, which the decoded text lacks
        (0, "Hm.\n\nSo.<pad>42\n\nNext", ["\n\n"]),
        ("0", "10<pad>42", ["\n\n"]),
        ("</think>", "Hm.<s></think>42<s>user", ["<s>"]),
    ],
)
def test_stop_strings_apply_to_the_answer_and_not_to_the_thinking(tiny_llm, monkeypatch, marker, written, until):
    scripted(tiny_llm, monkeypatch, written)
    request = SimpleNamespace(args=("a", {"until": until}))
    assert AccelLM(tiny_llm, think_end_token=marker).generate_until([request]) == ["42"]


@pytest.mark.parametrize("thinking", [{"enable_thinking": True}, {"chat_template_args": {"enable_thinking": True}}])
def test_thinking_needs_its_end_marker_and_a_task_that_generates(tiny_llm, thinking):
    with pytest.raises(RequestError, match="enable_thinking needs think_end_token"):
        AccelLM(tiny_llm, **thinking)
    with pytest.raises(RequestError, match="enable_thinking is for tasks that generate"):
        AccelLM(tiny_llm, think_end_token="</think>", **thinking).loglikelihood([SimpleNamespace(args=("a", "b"))])


def test_a_refused_system_message_is_reported_once(tiny_llm, monkeypatch, caplog):
    template = "{{ raise_exception('no system') if messages[0].role == 'system' else messages[0].content }}"
    monkeypatch.setattr(tiny_llm.get_tokenizer(), "chat_template", template)
    model, history = AccelLM(tiny_llm), [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert [model.apply_chat_template(history) for _ in range(3)] == ["b"] * 3
    assert caplog.text.count("Leaving out the system message") == 1


def test_the_table_of_results_has_named_columns_and_one_line_a_metric():
    require("pytablewriter", minversion="1.0")
    results = {"results": {"choice": {"acc,none": 0.5, "acc_norm,none": 0.25}}, "versions": {}, "n-shot": {}}
    header, _, *rows = utils.make_table(results).splitlines()
    assert [name.strip() for name in header.split("|")[1:6]] == ["Tasks", "Version", "Filter", "n-shot", "Metric"]
    assert [row.split("|")[5].strip() for row in rows] == ["acc", "acc_norm"]
