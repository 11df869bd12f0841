"""`accel score` and the files that it reads."""

import gzip
import json
import math

import pytest
from typer.testing import CliRunner

from accel import LLM, RequestError
from accel.cli import build_app
from accel.evaluate import perplexity
from accel.evaluate.files import read_inputs

PAIRS = [("café", " au lait"), ([1, 2], [3])]
RECORDS = [{"id": 7, "context": a, "continuation": b} for a, b in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def run(*arguments):
    return CliRunner().invoke(build_app(), ["score", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.replace("\n", "\r\n \r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-le"),
        LINES.encode("utf-32"),
        LINES.replace(", ", ",\n").encode(),
        json.dumps(RECORDS, indent=2).encode(),
    ],
)
@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs"])
def test_pairs_however_they_are_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_inputs(str(tmp_path / name))[:2] == (True, PAIRS)


def test_a_text_file_is_one_document(tmp_path):
    (tmp_path / "a.txt").write_bytes('{"text": 1}\r\né'.encode("utf-8-sig"))
    assert read_inputs(str(tmp_path / "a.txt"))[:2] == (False, ['{"text": 1}\né'])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "nothing to score"),
        (b"[]", "nothing to score"),
        (b'{"text": "caf\xe9"}', "--encoding"),
        (b'{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
        (b'{"text": "a"}\n"b"', 'line 2: no "text"'),
        (b'{"text": 7}', '"text" must be text or token ids, not 7'),
        (b'{"context": "a", "text": "b"}', 'line 1: no "continuation"'),
        (LINES.encode() + b'{"text": "a"}', 'line 3: no "context"'),
    ],
)
def test_bad_files_are_named(tmp_path, data, message):
    (tmp_path / "in.jsonl").write_bytes(data)
    with pytest.raises(RequestError, match=rf"in\.jsonl.*{message}"):
        read_inputs(str(tmp_path / "in.jsonl"))


def test_the_command_prints_what_the_library_finds(tiny_llm, tmp_path, monkeypatch):
    monkeypatch.setattr("accel.LLM", lambda model: tiny_llm)
    (path := tmp_path / "in.jsonl").write_text(LINES, encoding="utf-8")
    expected = tiny_llm.score(PAIRS)
    records = map(json.loads, run("model", path, "--json").splitlines())
    assert [record["token_logprobs"] for record in records] == [output.token_logprobs for output in expected]
    assert run("model", path).splitlines()[2].startswith(f"{expected[1].loglikelihood:.4f}\t1\t")
    with pytest.raises(RequestError, match="are for documents"):
        run("model", path, "--window", 4)

    path.write_text('{"text": "one two three"}\n{"text": "four"}')
    figures = dict(map(str.split, run("model", path, "--window", 4, "--stride", 2).splitlines()))
    result = perplexity(tiny_llm, ["one two three", "four"], window=4, stride=2)
    assert (figures["words"], figures["stride"], figures["perplexity"]) == ("4", "2", f"{result.perplexity:.6g}")
    path.write_text('{"text": [4]}\n{"text": [999]}')
    with pytest.raises(RequestError, match="line 2: token id 999"):
        run("model", path)


@pytest.mark.parametrize(
    ("name", "data", "flags"),
    [
        ("pairs.csv", b'id,context,continuation\n7,caf\xc3\xa9," au lait"\n', []),
        ("pairs.csv", b"My pairs\r\n\r\nid;Context;CONTINUATION\r\n7;caf\xe9; au lait\r\n", ["--encoding=cp1252"]),
        ("pairs.txt", "id\tcontext\tcontinuation\n7\tcafé\t au lait\n".encode("utf-16"), []),
        ("pairs", gzip.compress("id|q|a\n7|café| au lait\n".encode()), ["--column=q", "--column=a"]),
    ],
    ids=["csv", "spreadsheet", "unicode text", "other columns"],
)
def test_a_table_of_pairs_is_scored_and_keeps_its_other_fields(tiny_llm, tmp_path, monkeypatch, name, data, flags):
    monkeypatch.setattr("accel.LLM", lambda model: tiny_llm)
    (path := tmp_path / name).write_bytes(data)
    (expected,) = tiny_llm.score(PAIRS[:1])
    record = json.loads(run("model", path, "--json", *flags))
    assert (record["id"], record["token_logprobs"]) == ("7", expected.token_logprobs)
    header, line = (line.split("\t") for line in run("model", path, *flags).splitlines())
    assert header == ["loglikelihood", "tokens", "is_greedy", "id"]
    assert (line[0], line[3]) == (f"{expected.loglikelihood:.4f}", "7")


def test_other_fields_hide_no_score_and_stay_text(tiny_llm, tmp_path, monkeypatch):
    monkeypatch.setattr("accel.LLM", lambda model: tiny_llm)
    others = {"is_greedy": "mine", "note": "a\tb\n", "sum": "=1+1", "change": "-3"}
    (path := tmp_path / "in.jsonl").write_text(json.dumps({"context": "a", "continuation": "b", **others}))
    record = json.loads(run("model", path, "--json"))
    assert record["input_is_greedy"] == "mine" and isinstance(record["is_greedy"], bool)
    header, line = (line.split("\t")[3:] for line in run("model", path).splitlines())
    assert (header, line) == (["input_is_greedy", "note", "sum", "change"], ["mine", '"a\\tb\\n"', "'=1+1", "-3"])


def test_documents_from_parquet_keep_their_fields(tiny_llm, tmp_path, monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr("accel.LLM", lambda model: tiny_llm)
    parquet.write_table(pyarrow.table({"id": [1, 2], "text": ["one two", None]}), path := tmp_path / "in.parquet")
    record = json.loads(run("model", path, "--json"))
    assert record["document_loglikelihoods"] == perplexity(tiny_llm, ["one two", ""]).document_loglikelihoods
    assert record["document_fields"] == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize(
    "text",
    [
        "Text\nis a heading.\n",
        "Of words, text, and more\n",
        "# Sizes\n|text|size|\n",
        "f(a,context,continuation,b)\n",
        "from rich import (\n    Text,\n    Tree,\n)\n",
        "type Page struct {\n\ttext\n}\n",
        "text;\nint size;\n",
        "Save it as:\n\ntext,label\nhello,1\n\nThen run it.\nIt is quick.\n",
        "PAR1 is a receptor.\n",
        "ARROW1 was a trial.\n",
    ],
)
def test_prose_that_mentions_a_column_is_still_one_document(tmp_path, text):
    (tmp_path / "book.md").write_text(text)
    assert read_inputs(str(tmp_path / "book.md")).items == [text]


def test_a_table_without_the_columns_is_not_scored_as_prose(tmp_path):
    (path := tmp_path / "in.csv").write_text("question,answer\na,b\n")
    with pytest.raises(RequestError, match=r"no header names context and continuation, or text.*--format text"):
        read_inputs(str(path))
    assert read_inputs(str(path), "text").items == [path.read_text()]


def test_an_int4_export_against_its_source(shared, tmp_path):
    int4, source = (shared / "exports" / f"llama-builder-{kind}" for kind in ("int4", "fp32"))
    case = json.loads((source / "expected.json").read_text())["cases"][2]
    (path := tmp_path / "in.jsonl").write_text(
        json.dumps({"context": case["prompt_ids"], "continuation": case["new_ids"]})
    )
    result = json.loads(run(int4, path, "--against", source, "--json", "--max-num-batched-tokens", 16))
    # The continuation is the source's greedy one, so the two agree just where the export finds it likeliest too.
    prefixes = [(case["prompt_ids"] + case["new_ids"][:n], [token]) for n, token in enumerate(case["new_ids"])]
    alone = LLM(int4, max_num_batched_tokens=16).score(prefixes)
    assert result["top1_agreement"] == sum(output.is_greedy for output in alone) / 24
    assert math.log(result["perplexity"]) == pytest.approx(-sum(x.loglikelihood for x in alone) / 24, abs=1e-4)
    assert 0 < result["kl_divergence"] < result["kl_divergence_max"]


def test_inputs_that_only_resemble_pairs_or_json(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"Context": "news", "text": "a"}\n')
    assert read_inputs(str(tmp_path / "rows.jsonl"))[:2] == (False, ["a"])
    (tmp_path / "play.md").write_text('["Enter a ghost"] Who is there?\n')
    assert read_inputs(str(tmp_path / "play.md"))[:2] == (False, ['["Enter a ghost"] Who is there?\n'])
