"""`LLM.label` against onnxruntime's logits, and against `LLM.score`."""

import enum
import itertools

import numpy as np
import pytest

from accel import LLM, AccelError, RequestError
from accel.api.label_prompts import Content, RowMaker
from accel.api.labels import stream_labels
from accel.api.scoring import Scorer
from tests.conftest import TINY_OPTIONS
from tests.evaluate.reference import token_logprobs
from tests.text.bpe_files import BYTE_LEVEL, write_bpe
from tests.text.templates import MAY_THINK, OPENS_THINKING
from tests.tiny_models import tiny_model

LABELS = [" yes", " no", " not sure", "?", " maybe so"]
RULES = "Read the text and say whether it is about a cat. Answer in a word. Text: "


def softmax(totals):
    return np.exp(totals - np.logaddexp.reduce(totals))


def from_score(llm, prompt, labels):
    return softmax(np.array([x.loglikelihood for x in llm.score([(prompt, label) for label in labels])]))


def check(result, labels, expected):
    assert list(result.probabilities) == labels and result.error is None
    np.testing.assert_allclose(list(result.probabilities.values()), expected, rtol=2e-4)
    assert result.label == labels[expected.argmax()]
    assert result.confidence == result.probabilities[result.label]


def test_probabilities_are_those_of_score_and_of_onnxruntime(tiny, tiny_llm):
    tokenizer = tiny_llm.get_tokenizer()
    prompts = [RULES + text for text in ("the cat sat", "a dog", "the cat sat", "the cat", "it ends in a space ")]
    prompts.append(tokenizer.encode("as ids"))
    results = tiny_llm.label(prompts, LABELS)
    for prompt, result in zip(prompts, results, strict=True):
        check(result, LABELS, from_score(tiny_llm, prompt, LABELS))
    context = prompts[-1]
    totals = [token_logprobs(tiny, context + tokenizer.encode(x, False))[len(context) - 1 :].sum() for x in LABELS]
    check(results[-1], LABELS, softmax(np.array(totals)))
    assert results[0].prompt_tokens == len(tokenizer.encode(prompts[0]))


def test_more_labels_than_a_row_of_the_head_takes(tiny_llm):
    labels = [*"ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"]
    (result,) = tiny_llm.label("Pick:", labels)
    assert tiny_llm.stats.live_rows == result.prompt_tokens  # a label of one token adds no row
    check(result, labels, from_score(tiny_llm, "Pick:", labels))


def test_the_labels_may_be_a_plain_enum(tiny_llm):
    answer = enum.Enum("Answer", {"YES": " yes", "NO": " no"})
    assert tiny_llm.label("Pick:", answer) == tiny_llm.label("Pick:", [" yes", " no"])


def test_a_data_frame_is_not_taken_for_the_names_of_its_columns(tiny_llm):
    table = pytest.importorskip("pandas").DataFrame({"text": ["the cat", "a dog"]})
    assert len(tiny_llm.label(table["text"], LABELS)) == 2
    for call in (lambda x: tiny_llm.label(x, LABELS), tiny_llm.generate, lambda x: list(tiny_llm.stream(x))):
        with pytest.raises(RequestError, match="pass one of its columns"):
            call(table)


def test_a_conversation_goes_through_its_template(tiny_llm, caplog):
    tokenizer = tiny_llm.get_tokenizer()
    asked = [{"role": "user", "content": "Is it a cat?"}]
    begun = [*asked, {"role": "assistant", "content": "I say"}]
    for conversation, options in ((asked, {}), (begun, {"continue_final_message": True})):
        text = tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=not options, **options)
        (result,) = tiny_llm.label(conversation, ["A", "B"], **options)
        check(result, ["A", "B"], from_score(tiny_llm, tokenizer.encode(text, False), ["A", "B"]))
        assert tiny_llm.label([conversation, conversation], ["A", "B"], **options) == [result, result]
    caplog.clear()
    tiny_llm.label(asked, ["A", "B"], chat_template="Asked: {{ messages[0].content }} ")
    assert not caplog.messages


@pytest.mark.parametrize("template", [MAY_THINK, OPENS_THINKING], ids=["may think", "opens"])
def test_thinking_is_switched_off(tiny_llm, caplog, template):
    asked = [{"role": "user", "content": "Is it a cat?"}]
    closed = "<s>user\nIs it a cat?</s><s>assistant\n<think>\n\n</think>\n\n"
    (result,) = tiny_llm.label(asked, ["A", "B"], chat_template=template)
    check(result, ["A", "B"], from_score(tiny_llm, tiny_llm.get_tokenizer().encode(closed, False), ["A", "B"]))
    assert not caplog.messages
    tiny_llm.label(asked, ["A", "B"], chat_template=template, chat_template_kwargs={"enable_thinking": True})
    assert ("opens the model's reasoning" in caplog.text) == (template == OPENS_THINKING)


def test_a_stream_reads_a_window_ahead_and_computes_the_instructions_once(tiny_llm):
    rules = list(range(10, 34))  # three pages
    read = []

    def prompts():
        for index in itertools.count():
            read.append(index)
            yield [] if index == 3 else [*rules, 40 + index]

    tiny_llm.reset_prefix_cache()
    results = list(itertools.islice(stream_labels(tiny_llm.runtime, prompts(), ["A", "B"]), 96))
    assert len(read) == 96 and tiny_llm.stats.live_rows == len(rules) + 95
    assert (results[3].label, results[3].error) == (None, "the prompt is empty")
    check(results[70], ["A", "B"], from_score(tiny_llm, [*rules, 110], ["A", "B"]))
    tiny_llm.reset_prefix_cache()
    assert tiny_llm.label([*rules, 110], ["A", "B"]) == results[70:71]  # a prefix hit changes no bit


@pytest.mark.slow
def test_a_sliding_window_and_a_head_that_is_taken_in_tiles(tmp_path):
    llm = LLM(tiny_model(tmp_path, tokenizer=True, window=12), backend="xla", **TINY_OPTIONS)
    labels = ["t5", "t6 t7", "t6 t8"]
    for last in (50, 51):
        prompt = [*range(10, 44), last]
        (result,) = llm.label(prompt, labels)
        assert (llm.stats.live_rows == 4) == (last == 51)
        totals = [token_logprobs(tmp_path, prompt + ids)[len(prompt) - 1 :].sum() for ids in ([5], [6, 7], [6, 8])]
        check(result, labels, softmax(np.array(totals)))


@pytest.mark.parametrize("style", ["byte_level", "one_piece"])
def test_labels_join_prompts_as_score_joins_them(tmp_path, style):
    """Also where the tokens after one prompt are reused for another that ends like it."""
    rng = np.random.default_rng(0)

    def text(length):
        return "".join(rng.choice([*"aab  1\n"], length))

    if style == "byte_level":
        symbols, steps = "abĠ1Ċ", {"pre_tokenizer": BYTE_LEVEL}
    else:
        spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        symbols, steps = "ab▁1\n", {"normalizer": {"type": "Sequence", "normalizers": spaces}}
    merges = list(itertools.product(symbols[:3], symbols))
    merges += itertools.product(map("".join, merges[::2]), symbols[:2])
    start = {"<s>": {"id": "<s>", "ids": [len(symbols) + len(merges)], "tokens": ["<s>"]}}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    framing = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": start}
    folder = tiny_model(tmp_path)
    write_bpe(folder, symbols, merges, ["<s>"], **steps, post_processor=framing)
    runtime = LLM(folder, **TINY_OPTIONS).runtime
    labels = ["a", " a", "b1", "\n", "aa b"]
    prompts = [text(12) + ending for ending in [text(12) for _ in range(40)] for _ in range(8)]
    maker = RowMaker(runtime, labels, {})
    rows = maker.rows([Content(prompt) for prompt in prompts])
    assert len({id(row.endings) for row in rows}) < len(rows) / 2
    assert any(ending.replaced for row in rows for ending in row.endings)
    expected = Scorer(runtime).pair_spans(itertools.product(prompts, labels))
    found = [span for row in rows for span in row.spans()]
    assert [(x.tokens.tolist(), x.first) for x in found] == [(x.tokens.tolist(), x.first) for x in expected]


def test_a_label_that_extends_another_is_pointed_out_once(tiny_llm, caplog):
    class Kind(enum.StrEnum):
        SHORT = "A"
        LONG = "A, B"

    results = tiny_llm.label(["one:", "two:"], Kind)
    assert caplog.text.count("The label 'A, B' begins with the tokens of 'A'") == 1
    assert [type(result.label) for result in results] == [str, str] and results[0].label == "A"


@pytest.mark.parametrize(
    ("prompts", "labels", "message"),
    [
        ("a", "yes", "labels must be a list of texts"),
        ("a", ["yes"], "at least two labels"),
        ("a", ["yes", ""], "label 1 must be text that is not empty"),
        ("a", [1, 2], "label 0 must be text"),
        ("a", ["yes", "no", "yes"], "the label 'yes' is given more than once"),
        (["a"] * 40 + [""], LABELS, "prompt 40: the prompt is empty"),
        (["a", None], LABELS, "prompt 1: the prompt must be text or a list of token ids"),
        ([[5] * 5000], LABELS, "prompt 0: the prompt and its longest label have 50.* tokens, but"),
        ({"prompt": "a", "multi_modal_data": {"image": "a.png"}}, LABELS, "prompt 0: label takes text"),
    ],
)
def test_bad_input_is_refused(tiny_llm, prompts, labels, message):
    with pytest.raises(AccelError, match=message):
        tiny_llm.label(prompts, labels)


def test_a_stream_refuses_bad_labels_before_it_is_read(tiny_llm):
    with pytest.raises(RequestError, match="at least two labels"):
        stream_labels(tiny_llm.runtime, [], [])
    assert tiny_llm.label([], LABELS) == []
