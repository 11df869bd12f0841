"""The same rows give the same requests from JSON Lines, CSV, Parquet and a Ray dataset."""

import logging

import numpy as np
import pytest

from accel import RequestError
from accel.jobs import ray_data
from accel.jobs.recipe import make_recipe
from accel.jobs.work import Work
from tests.jobs.helpers import as_released, request

USER = {"role": "user", "content": "Hi"}
# Writes all that it is given, so any difference shows in the prompt.
TEMPLATE = "{{ messages | tojson }} {{ thinking is defined }} {{ style is defined }}"


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [USER, {"role": "assistant", "content": "", "tool_calls": [call]}, USER]


def object_of(name):
    return {"type": "object", "properties": {name: {"type": "boolean"}}}


PLAIN = [
    {"prompt": "text", "sampling_params": {"temperature": 0.5}, "logit_bias": {"7": 5}},
    {"prompt": "more", "sampling_params": {"top_k": 3}, "logit_bias": {"9": 5}},
    {"prompt": "a", "guided_json": object_of("a")},
    {"prompt": "b", "guided_json": object_of("b")},
    {"messages": calling(port="Oban"), "chat_template_kwargs": {"thinking": False}},
    {"messages": calling(day="Monday"), "chat_template_kwargs": {"style": "dry"}},
]
REQUESTS = [
    request("a", messages=calling(port="Oban"), logit_bias={"7": 5}),
    request("b", messages=calling(day="Monday"), logit_bias={"9": 5}, max_tokens=2),
    request("c", prompt="text"),
    {"prompt": "a plain row among them"},
]
TEMPLATED = [{"text": "a", "facts": {"size": 1}}, {"text": "b", "facts": {"tint": "red"}}, {"text": "c", "facts": None}]


@pytest.fixture
def pyarrow():
    return pytest.importorskip("pyarrow")


@pytest.fixture
def parquet(pyarrow, tmp_path):
    def parquet(table):
        pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "in.parquet")
        return tmp_path / "in.parquet"

    return parquet


@pytest.fixture
def on_ray(tiny_llm, monkeypatch):
    """Runs a batch through the stage that Ray would run."""
    monkeypatch.setattr("accel.jobs.worker.LLM", lambda: tiny_llm)

    def on_ray(table, template=None):
        work = Work({}, {"max_tokens": 4}, make_recipe(None, template, None, False), False, "tiny", 0)
        return ray_data._ColumnStage(work)(table).to_pylist()

    return on_ray


def requests_in(sent):
    """Empties `sent`. Seeds are left out, since a dataset draws them otherwise."""
    found = [(ids, vars(params) | {"seed": None}) for ids, params in sent]
    sent.clear()
    assert all(ids for ids, _ in found)
    return found


@pytest.mark.parametrize(("rows", "template"), [(PLAIN, None), (REQUESTS, None), (TEMPLATED, "{text}: {facts}")])
def test_keys_that_only_other_rows_have_are_not_seen(
    run, tiny_llm, sent, pyarrow, parquet, on_ray, monkeypatch, rows, template
):
    monkeypatch.setattr(tiny_llm.get_tokenizer(), "chat_template", TEMPLATE)
    run(rows, "a.jsonl", template=template)
    expected = requests_in(sent)
    table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
    run(parquet(table), "b.jsonl", template=template)
    assert requests_in(sent) == expected
    if rows is not REQUESTS:
        on_ray(table, template)
        assert requests_in(sent) == expected


def test_maps_and_unmarked_text_are_read_as_what_they_hold(run, sent, pyarrow, parquet):
    run([{"prompt": "café", "logit_bias": {"7": 5}}], "a.jsonl")
    expected = requests_in(sent)
    bias = pyarrow.array([[(7, 5.0)]], pyarrow.map_(pyarrow.int32(), pyarrow.float32()))
    run(parquet(pyarrow.table({"prompt": ["café".encode()], "logit_bias": bias})), "b.jsonl")
    assert requests_in(sent) == expected


def test_a_tensor_of_ids_in_a_dataset_is_not_read_as_text(sent, pyarrow, on_ray):
    tensors = pytest.importorskip("ray.data.extensions").ArrowTensorArray
    on_ray(pyarrow.table({"prompt": tensors.from_numpy(np.array([[5, 6, 7]]))}))
    assert [ids for ids, _ in sent] == [[5, 6, 7]]


def test_a_null_cell_is_an_empty_one(run, pyarrow, parquet, tmp_path):
    (tmp_path / "in.csv").write_text("title,text\n,Body\n")
    lines = [
        *run(tmp_path / "in.csv", "a.jsonl", template="{title}: {text}"),
        *run(parquet(pyarrow.table({"title": [None], "text": ["Body"]})), "b.jsonl", template="{title}: {text}"),
        *run(['{"title": NaN, "text": "Body"}'], "c.jsonl", template="{title}: {text}"),
        *run(['": Body"'], "d.jsonl"),
    ]
    assert len({line["generated_text"] for line in lines}) == 1 and lines[1]["title"] is None


def test_rows_that_a_table_loses_are_counted_in_the_log_once(run, tmp_path, caplog):
    (tmp_path / "in.csv").write_text("id,prompt\n1,a\n,\n , \nid,prompt\n2,b\n")
    with caplog.at_level(logging.INFO, "accel"):
        assert len(run(tmp_path / "in.csv")) == 2
    said = [message.partition(": ")[2] for message in caplog.messages if "skipped" in message]
    assert said == ["empty rows skipped: 2", "repeats of the header skipped: 1"]


def test_a_column_named_like_a_setting_can_be_declared_data(run, sent, tmp_path, caplog):
    (source := tmp_path / "in.csv").write_text("prompt,Temperature,System,tools\na,31,metric,hammer\n")
    with caplog.at_level(logging.INFO, "accel"):
        run(source, "a.jsonl", sampling={"temperature": 0.0})
    assert "Temperature, System, tools. If one is only data, pass --data-column" in caplog.text
    (line,) = run(source, "b.jsonl", sampling={"temperature": 0.0}, data_column=["temperature", "system", "tools"])
    assert line["generated_text"] == run(['"a"'], "c.jsonl")[0]["generated_text"] and line["Temperature"] == "31"
    with pytest.raises(RequestError, match="--data-column was"):
        run(source, "b.jsonl", sampling={"temperature": 0.0})


def test_a_table_saved_as_txt_is_a_table_but_for_a_job_of_version_one(run, tmp_path):
    (source := tmp_path / "in.txt").write_text("id\tprompt\n1\ta\n", "utf-16")
    assert [line["prompt"] for line in run(source, "new.jsonl")] == ["a"]
    as_lines = run(source, format="text")
    as_released(tmp_path / "out.jsonl")
    assert run(source) == as_lines
