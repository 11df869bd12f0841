"""`--label`, against the likelihoods of `LLM.score`."""

import numpy as np
import pytest

from accel import RequestError
from tests.jobs.helpers import assert_errors, keep_first_lines, request
from tests.text.templates import MAY_THINK

LABELS = ["yes", "no", "not sure"]
FLAGS = {"settings": {"label": LABELS}, "max_tokens": None}


def probabilities(llm, text):
    weights = np.exp([result.loglikelihood for result in llm.score([(text, label) for label in LABELS])])
    return pytest.approx(dict(zip(LABELS, weights / weights.sum(), strict=True)), rel=1e-3)


def test_each_row_gets_the_probabilities_of_its_own_prompt(run, tiny_llm, tmp_path):
    messages = [{"role": "user", "content": "Is it?"}, {"role": "assistant", "content": "I say: "}]
    rows = [
        {"prompt": "Is it? ", "label": "mine", "temperature": "hot"},
        {"messages": messages[:1]},
        {"messages": messages, "continue_final_message": True},
        {"prompt": "Is it?", "system": "Be brief"},
    ]
    render = tiny_llm.get_tokenizer().apply_chat_template
    texts = [
        "Is it? ",
        render(messages[:1], tokenize=False, add_generation_prompt=True),
        render(messages, tokenize=False, continue_final_message=True),
        render([{"role": "system", "content": "Be brief"}, messages[0]], tokenize=False, add_generation_prompt=True),
    ]
    lines = run(rows, **FLAGS)
    for line, text in zip(lines, texts, strict=True):
        assert line["probabilities"] == probabilities(tiny_llm, text)
        assert line["confidence"] == line["probabilities"][line["label"]] == max(line["probabilities"].values())
    assert (lines[0]["input_label"], lines[0]["temperature"]) == ("mine", "hot")
    keep_first_lines(tmp_path / "out.jsonl", 2)
    assert run(rows, **FLAGS) == lines
    with pytest.raises(RequestError, match="--label was"):
        run(rows, **FLAGS | {"settings": {"label": LABELS[:2]}})


def test_a_bad_row_is_an_error_and_a_long_one_can_be_cut(run, tiny_llm):
    long = {"prompt": "x" * 3 * tiny_llm.max_model_len}
    cases = [
        (long, "--truncate"),
        ({"prompt": ""}, "empty"),
        ("{bad", "JSON"),
        (request("a", prompt="a"), "plain rows"),
    ]
    assert_errors(run, cases, **FLAGS)
    (line,) = run([long], "cut.jsonl", truncate=True, **FLAGS)
    assert line["truncated"] and line["label"] in LABELS and 0 < tiny_llm.max_model_len - line["prompt_tokens"] < 10


def test_a_cut_prompt_has_room_for_the_words_that_switch_thinking_off(run, use_template, tiny_llm):
    use_template(MAY_THINK)
    (line,) = run([{"prompt": "x" * 3 * tiny_llm.max_model_len}], chat=True, truncate=True, **FLAGS)
    frame = "<s>user\n{}</s><s>assistant\n<think>\n\n</think>\n\n"
    kept = line["prompt_tokens"] - len(tiny_llm.get_tokenizer().encode(frame.format(""), False))
    assert line["truncated"] and tiny_llm.max_model_len - line["prompt_tokens"] < 10
    assert line["probabilities"] == probabilities(tiny_llm, frame.format("x" * kept))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"settings": {"label": ["yes"]}}, "--label: .*at least two"), ({"sampling": {"n": 2}}, "--n does not apply")],
)
def test_a_wrong_flag_fails_the_job(run, tmp_path, flags, cause):
    with pytest.raises(RequestError, match=cause):
        run(['"a"'], "out.csv", **FLAGS | flags)
    assert not list(tmp_path.glob("out*"))
