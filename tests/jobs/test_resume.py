import json
import shutil

import pytest

from accel import RequestError, StructuredOutputsParams
from accel.jobs.journal import open_journal
from tests.jobs.helpers import as_released, write_lines

ROWS = [{"id": index, "prompt": f"row {index}", "temperature": 1} for index in range(6)]


def no_engine(work, rows, count):
    raise AssertionError("an engine was started")


@pytest.fixture
def spy(on_tiny):
    def runner(work, rows, count):
        rows = list(rows)
        runner.numbers = [row.number for row in rows]
        return on_tiny(work, rows, count)

    return runner


def test_a_finished_job_starts_no_engine(run):
    assert run(ROWS) == run(ROWS, runner=no_engine)


@pytest.mark.parametrize(
    "tear", [lambda line: b"", lambda line: line[:3], lambda line: line[:-1], lambda line: line[:20] + bytes(99) + line]
)
def test_a_torn_end_is_mended_and_only_missing_rows_run(run, spy, tmp_path, tear):
    whole = run(ROWS)
    lines = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_bytes(b"".join(lines[:4]) + tear(lines[4]))
    assert run(ROWS, runner=spy) == whole
    assert spy.numbers == sorted(json.loads(line)["row"] for line in lines[4:])


@pytest.mark.parametrize(
    ("rows", "flags", "difference"),
    [
        (ROWS, {"sampling": {"max_tokens": 5}}, "--max-tokens was 4 and is now 5"),
        (ROWS, {"sampling": {"temperature": 0.0}}, "--temperature was unset and is now 0.0"),
        (ROWS, {"sampling": {"seed": 1}, "retry_errors": True}, "--seed was 0 and is now 1"),
        (ROWS, {"system": "Hi"}, '--system was unset and is now "Hi"'),
        (ROWS, {"truncate": True}, "--truncate was unset"),
        (ROWS, {"shard": (0, 2)}, "--shard"),
        (ROWS, {"engine": {"dtype": "bfloat16"}}, "--dtype"),
        (ROWS, {"engine": {"max_num_seqs": 2}}, "--max-num-seqs was 4 and is now 2"),
        ([*ROWS[:3], {"prompt": "new"}, *ROWS[4:]], {}, "line 4: the input changed"),
        ([*ROWS[:3], {"prompt": "new"}, *ROWS[4:]], {"retry_errors": True}, "line 4: the input changed"),
        (ROWS + ROWS, {}, "it had 6 rows and has 12"),
        (ROWS[:5], {}, "it had 6 rows and has 5"),
    ],
)
def test_another_job_is_refused_with_the_difference(run, tmp_path, rows, flags, difference):
    run(ROWS)
    before = {path: path.read_bytes() for path in tmp_path.glob("out*")}
    with pytest.raises(RequestError, match=difference):
        run(rows, runner=no_engine, **flags)
    assert {path: path.read_bytes() for path in tmp_path.glob("out*")} == before


def test_the_model_is_known_by_its_content(run, tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert run(ROWS) == run(ROWS, model=copy, runner=no_engine)
    (copy / "chat_template.jinja").write_text("{{ messages }}")
    with (copy / "model.onnx.data").open("r+b") as weights:
        weights.write(b"1234")
    with pytest.raises(RequestError, match="graph or weights changed; the chat template changed"):
        run(ROWS, model=copy)


def test_a_template_sees_the_day_on_which_the_job_began(run, tiny_llm, monkeypatch, tmp_path):
    monkeypatch.setattr(tiny_llm.get_tokenizer(), "chat_template", "{{ strftime_now('%Y') }}")
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: 1e9)
        run(ROWS[:2], chat=True)
    output = tmp_path / "out.jsonl"
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    prompts, encode = [], tiny_llm.get_tokenizer().encode
    monkeypatch.setattr(tiny_llm.get_tokenizer(), "encode", lambda text, *rest: prompts.append(text) or encode(text))
    run(ROWS[:2], chat=True)
    assert prompts[-1] == "2001"


def test_capacity_may_change_unless_results_must_be_exact(run):
    first = run(ROWS, engine={"deterministic": False})
    assert run(ROWS, engine={"deterministic": False, "max_num_seqs": 2}, runner=no_engine) == first


def test_retrying_runs_just_the_failed_rows_as_mended(run, spy):
    expected = run(ROWS, "clean.jsonl")
    run([ROWS[0], "{oops", *ROWS[2:4], {"prompt": ""}, ROWS[5]])
    with pytest.raises(RequestError, match=r"line 2: .*--retry-errors"):
        run(ROWS)
    assert run(ROWS, runner=spy, retry_errors=True) == expected and spy.numbers == [2, 5]
    assert run(ROWS, runner=no_engine) == expected and run.tally == (6, 0)


def test_retrying_may_add_truncation(run):
    rows = [ROWS[0], {"prompt": "x" * 3000, "max_tokens": 2040, "stop": list(map(chr, range(32, 127)))}]
    assert run(rows)[1]["error"] and run(rows, retry_errors=True, truncate=True)[1]["truncated"]


@pytest.mark.parametrize("content", ["my notes", '{"row": 1, "error": null}\n'])
def test_an_unrelated_file_is_never_overwritten(run, tmp_path, content):
    for name, output, cause in [
        ("a.jsonl", "a.jsonl", "is not the output of a job"),
        ("b.jsonl.resume", "b.jsonl", "is not a job's resume state"),
        ("c.jsonl", "c.jsonl", "line 1: not a result of this job"),
    ]:
        if name == "c.jsonl":
            run(ROWS, name)
        (tmp_path / name).write_text(content)
        with pytest.raises(RequestError, match=cause):
            run(ROWS, output)
        assert (tmp_path / name).read_text() == content
    with pytest.raises(RequestError, match="is the input"):
        run(ROWS, "in.jsonl")


def test_a_repeated_result_and_another_format_version_are_refused(run, tmp_path):
    run(ROWS)
    output, state = tmp_path / "out.jsonl", tmp_path / "out.jsonl.resume"
    output.write_bytes(output.read_bytes() * 2)
    with pytest.raises(RequestError, match="line 7: a second result"):
        run(ROWS)
    state.write_text(state.read_text().replace('"version":2', '"version":3'))
    with pytest.raises(RequestError, match="format version 3"):
        run(ROWS)


def test_removing_the_output_starts_afresh(run, tmp_path):
    run(ROWS)
    (tmp_path / "out.jsonl").unlink()
    assert len(run(ROWS[:2], chat=True)) == 2


def test_two_jobs_cannot_write_one_output(run, tmp_path):
    (tmp_path / "link.jsonl").symlink_to("out.jsonl")
    with open_journal(str(tmp_path / "link.jsonl")), pytest.raises(RequestError, match="another job is writing"):
        run(ROWS)
    assert len(run(ROWS)) == 6


def test_an_input_that_changes_under_the_job_stops_it(run, on_tiny, tmp_path):
    def runner(work, rows, count):
        write_lines(tmp_path / "in.jsonl", ['"other"'] * 9000)
        return on_tiny(work, rows, count)

    with pytest.raises(RequestError, match="changed while the job was reading it"):
        run(['"first"'] * 9000, runner=runner)


def test_a_job_of_version_one_goes_on_when_its_model_shows_more_templates(run, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    whole = run([{"prompt": "a"}], model=model)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    with pytest.raises(RequestError, match="the chat template changed"):
        run([{"prompt": "a"}], model=model)
    as_released(tmp_path / "out.jsonl")
    assert run([{"prompt": "a"}], model=model) == whole


def test_a_constraint_is_stored_without_the_options_that_older_jobs_lack(run, tmp_path):
    run(ROWS, sampling={"structured_outputs": StructuredOutputsParams(choice=["a"])})
    header = json.loads((tmp_path / "out.jsonl.resume").read_text().splitlines()[0])
    unset = dict.fromkeys(["json", "regex", "json_object", "whitespace_pattern"])
    switches = {"disable_any_whitespace": False, "disable_additional_properties": False}
    assert header["settings"]["--structured-outputs"] == {"choice": ["a"], **unset, **switches}
