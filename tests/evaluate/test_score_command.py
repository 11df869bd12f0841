"""`accel score` and the files that it reads."""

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
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (LINES.encode("utf-16-le").replace(b"\xe9", b"e"), "NUL"),
        (b'{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
        (b'{"text": "a"}\n"b"', 'line 2: "b" is not an object'),
        (b'{"text": null}', '"text" must be text or token ids, not null'),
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
