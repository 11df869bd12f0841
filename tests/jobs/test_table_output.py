"""Results as CSV and Parquet, read back with pandas and Arrow."""

import csv
import json
import random
import tracemalloc
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from accel import RequestError, StructuredOutputsParams
from accel.jobs.job import Job, run_job
from accel.jobs.results import extended_row, failure
from accel.jobs.table import parquet
from tests.conftest import TINY_OPTIONS
from tests.jobs.helpers import keep_first_lines, request, write_lines

pandas = pytest.importorskip("pandas")
pyarrow = pytest.importorskip("pyarrow")
read_table = pytest.importorskip("pyarrow.parquet").read_table

ROWS = [{"id": index, "prompt": f"row {index}"} for index in range(7)]


def echo(work, rows, count):
    """In place of an engine: answers each row with its prompt, a few at a time and backwards."""
    rows, echo.numbers = iter(rows), []
    while window := [row for _, row in zip(range(3), rows, strict=False)]:
        for row in reversed(window):
            echo.numbers.append(row.number)
            if text := row.fields.get("prompt"):
                reason = "length" if text.endswith(",") else "stop"
                yield extended_row(row, {"generated_text": text, "finish_reason": reason}, ["generated_text"])
            else:
                yield failure(row, row.error or "empty", ["generated_text"])


@pytest.fixture
def table(tiny, tmp_path):
    """Runs a job over rows or a file, and gives its table's path."""

    def table(rows, output="out.csv", runner=echo, schema=None, sampling=(), **flags):
        source = write_lines(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        sampling = dict(sampling) | ({"structured_outputs": StructuredOutputsParams(json=schema)} if schema else {})
        job = Job(str(tiny), str(source), str(tmp_path / output), sampling=sampling, engine=TINY_OPTIONS, **flags)
        echo.numbers = []
        table.tally = run_job(job, runner)
        return tmp_path / output

    return table


def cells(path, **options):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **options))


def column(path, name):
    return [row[name] for row in cells(path)]


def answers(*values):
    return [{"prompt": value if isinstance(value, str) else json.dumps(value)} for value in values]


def test_a_table_has_the_results_of_json_lines_in_the_inputs_order(table, run, on_tiny):
    rows = [*ROWS, {"id": 7, "prompt": ""}, "{bad", {"id": 9, "prompt": "a", "n": 2}]
    sampling = {"max_tokens": 4, "temperature": 1.0}
    lines = run(rows, sampling=sampling)
    found = read_table(table(rows, "out.parquet", on_tiny, sampling=sampling)).to_pylist()
    for name in ("row", "id", "generated_text", "finish_reason", "prompt_tokens", "completion_tokens"):
        assert [row[name] for row in found] == [line.get(name) for line in lines]
    assert [row["error"] for row in found] == [line["error"] and line["error"]["message"] for line in lines]
    assert json.loads(found[9]["outputs"]) == lines[9]["outputs"] and table.tally == (10, 2)


def test_requests_get_their_text_and_their_response(table, run, on_tiny):
    rows = [
        request("a", prompt="a", max_tokens=3),
        request("b", messages=[{"role": "user", "content": "b"}], max_tokens=3),
    ]
    bodies = [line["response"]["body"] for line in run(rows)]
    found = read_table(table([*rows, request("c")], "out.parquet", on_tiny)).to_pydict()
    assert found["custom_id"] == ["a", "b", "c"] and "needs prompt" in found["error"][2]
    assert found["generated_text"] == [
        bodies[0]["choices"][0]["text"],
        bodies[1]["choices"][0]["message"]["content"],
        None,
    ]
    assert list(map(json.loads, found["response"][:2])) == bodies


def test_cells_of_a_csv_stay_as_typed_and_join_in_pandas(table, tmp_path):
    source = tmp_path / "a.csv"
    source.write_text(
        'id,zip,price,weight,note,prompt\n1,007,1.50,2,-,"a\n""b"""\n2,12,3,0.5,@é,\n3,,4,,=1+1,c\n', "utf-8"
    )
    for output, delimiter in (("out.csv", ","), ("out.TSV", "\t")):
        written = cells(table(source, output), delimiter=delimiter)
        assert [row.items() >= given.items() for row, given in zip(written, cells(source), strict=True)] == [True] * 3
    typed = read_table(table(source, "out.parquet")).to_pydict()
    assert (typed["zip"], typed["price"], typed["weight"]) == (["007", "12", ""], ["1.50", "3", "4"], [2, 0.5, None])
    for results in (pandas.read_csv(tmp_path / "out.csv"), pandas.read_parquet(tmp_path / "out.parquet")):
        joined = pandas.read_csv(source).merge(results, on="id", validate="1:1")
        assert joined["generated_text"].fillna("").tolist() == ['a\n"b"', "", "c"]


def test_json_values_get_the_type_that_they_share(table):
    first = {
        "big": 2**60 + 1,
        "huge": 2**70,
        "mixed": 1,
        "real": 1,
        "tags": [],
        "at": {"x": 1},
        "none": None,
        "bare": {},
    }
    second = {"big": 1, "huge": 1, "mixed": "a", "real": 0.5, "tags": ["a"], "at": {"y": True}, "late": False}
    found = read_table(table([{"prompt": "a", **row} for row in (first, second)], "out.parquet")).to_pydict()
    expected = {"big": [2**60 + 1, 1], "huge": [str(2**70), "1"], "mixed": ["1", "a"], "real": [1.0, 0.5]}
    expected |= {"tags": [[], ["a"]], "at": [{"x": 1, "y": None}, {"x": None, "y": True}], "late": [None, False]}
    assert found.items() >= (expected | {"none": [None, None], "bare": ["{}", None]}).items()


@pytest.mark.parametrize(("flags", "chosen"), [({}, slice(None)), ({"shard": (1, 3), "limit": 9}, slice(1, 28, 3))])
def test_parquet_columns_come_back_as_they_were(table, tmp_path, flags, chosen):
    given = pandas.DataFrame(
        {"prompt": [f"p{i}" for i in range(40)]}, pandas.Index(range(500, 540), name="key").astype("int16")
    )
    given["error"] = pandas.array([None, 3] * 20, "Int8")
    given["when"] = pandas.date_range("2024-01-01 00:00:00.000000001", periods=40, tz="Europe/Oslo")
    given["kind"] = pandas.Categorical(["a", "b"] * 20)
    given["cost"], given["data"], given["real"] = Decimal("1.50"), b"\xff", pandas.array([float("inf")] * 40, "float32")
    given.to_parquet(tmp_path / "a.parquet")
    found = pandas.read_parquet(table(tmp_path / "a.parquet", "out.parquet", **flags))
    assert found["generated_text"].tolist() == given["prompt"].iloc[chosen].tolist() and found["error"].isna().all()
    kept = found.drop(columns="error").rename(columns={"input_error": "error"})[given.columns]
    pandas.testing.assert_frame_equal(kept, given.iloc[chosen], check_freq=False)


@pytest.mark.parametrize("index", [pandas.RangeIndex(100, 106), pandas.RangeIndex(6, name="id"), range(10, -2, -2)])
def test_an_index_that_pandas_stores_as_a_range_is_kept(table, tmp_path, index):
    given = pandas.DataFrame({"prompt": list("abcdef")}, index)
    given.to_parquet(tmp_path / "a.parquet")
    found = pandas.read_parquet(table(tmp_path / "a.parquet", "out.parquet", shard=(1, 2)))
    pandas.testing.assert_frame_equal(found[["prompt"]], given.iloc[1::2])
    name = given.index.name or "__index_level_0__"
    assert column(table(tmp_path / "a.parquet"), name) == [str(value) for value in given.index]


@pytest.mark.parametrize("name", ["id", None])
def test_the_ranges_of_several_files_are_read_as_pandas_would_join_them(table, tmp_path, name):
    given = pandas.DataFrame({"prompt": list("abcd")}).rename_axis(name)
    given[:2].to_parquet(tmp_path / "1.parquet")
    given[2:].to_parquet(tmp_path / "2.parquet")
    found = pandas.read_parquet(table(tmp_path / "*.parquet", "out.parquet"))
    pandas.testing.assert_frame_equal(found[["prompt"]], given)
    assert "__index_level_0__" not in found


def test_an_index_may_be_a_range_in_one_file_and_a_column_in_another(table, tmp_path):
    pandas.DataFrame({"prompt": ["a", "b"]}, pandas.RangeIndex(1, 3, name="id")).to_parquet(tmp_path / "1.parquet")
    pandas.DataFrame({"prompt": list("cde")}, pandas.Index([5, 9, 6], name="id")).to_parquet(tmp_path / "2.parquet")
    assert read_table(table(tmp_path / "*.parquet", "out.parquet"))["id"].to_pylist() == [1, 2, 5, 9, 6]


def test_pandas_metadata_that_is_not_json_costs_no_row(table, tmp_path):
    given = pyarrow.table({"prompt": ["a", "b"]}, metadata={"pandas": "{"})
    pyarrow.parquet.write_table(given, tmp_path / "a.parquet")
    assert column(table(tmp_path / "a.parquet"), "generated_text") == ["a", "b"]
    assert read_table(table(tmp_path / "a.parquet", "out.parquet"))["generated_text"].to_pylist() == ["a", "b"]


@pytest.mark.parametrize(("source", "output"), [("a.parquet", "out.csv"), ("a.csv", "out.parquet")])
def test_booleans_and_extreme_numbers_cross_formats(table, tmp_path, source, output):
    given = pandas.DataFrame({"prompt": ["a", "b"], "seen": [True, False], "rate": [1e-05, 2.5e20]})
    if source == "a.csv":
        given.to_csv(tmp_path / source, index=False)
        found = pandas.read_parquet(table(tmp_path / source, output))
    else:
        given["bound"] = [float("inf"), float("-inf")]
        given.to_parquet(tmp_path / source)
        found = pandas.read_csv(table(tmp_path / source, output))
    pandas.testing.assert_frame_equal(found[given.columns], given)


def test_generated_text_is_never_a_formula(table):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "\r=1", "\n=1", "\uff1d1"]
    plain = ["-5", "+1.5e3", "a=1", "a\r=1", 'a",=1']
    path = table(answers(*formulas, *plain))
    assert column(path, "generated_text") == column(path, "prompt") == [f"'{text}" for text in formulas] + plain
    (row,) = cells(table(answers({"=key": "=value", "number": -1}), "fields.csv", expand=True))
    assert (row["'=key"], row["number"]) == ("'=value", "-1")


def test_names_that_clash_are_all_kept(table):
    row = {"id": "key", "row": "r", "generated_text": "g", "input_generated_text": "i"}
    (found,) = cells(table([row | answers({"id": 1, "output_id": 2, "error": 3})[0]], expand=True))
    expected = {
        "id": "key",
        "row": "1",
        "input_row": "r",
        "input_input_generated_text": "g",
        "input_generated_text": "i",
    }
    assert (
        found.items()
        >= (expected | {"output_output_id": "1", "output_id": "2", "output_error": "3", "error": ""}).items()
    )


def test_expanded_fields_have_the_types_of_a_pydantic_model(table):
    pydantic = pytest.importorskip("pydantic")

    class Item(pydantic.BaseModel):
        count: int
        parts: list["Item"] | None = None

    class Invoice(pydantic.BaseModel):
        total: float
        due: date
        sent: datetime
        items: list[Item]
        paid: bool | None = None
        code: int | str = 0
        extra: dict[str, int] | None = None

    good = {"total": 3, "due": "2024-02-29", "sent": "2024-01-01T01:00:00+01:00", "items": [{"count": 2}], "code": 5}
    rows = answers(good | {"extra": {"a": 1}}, good | {"due": "2023-02-29"}, '{"total": 1,', "no", "")
    found = read_table(table(rows, "out.parquet", schema=Invoice, expand=True))
    item = pyarrow.struct({"count": pyarrow.int64(), "parts": pyarrow.list_(pyarrow.string())})
    types = ["double", "date32", pyarrow.timestamp("us", "UTC"), pyarrow.list_(item), "bool", "string", "string"]
    assert [found.schema.field(name).type for name in Invoice.model_fields] == types
    first, misfit, cut, prose, failed = found.to_pylist()
    assert (first["due"], first["sent"]) == (date(2024, 2, 29), datetime(2024, 1, 1, tzinfo=UTC))
    assert (first["items"], first["extra"], first["error"]) == ([{"count": 2, "parts": None}], '{"a":1}', None)
    assert (misfit["total"], misfit["due"]) == (3.0, None) and "line 2: the field due: 2023-02-29" in misfit["error"]
    assert "--max-tokens" in cut["error"] and "not valid JSON" in prose["error"] and "empty" in failed["error"]
    assert table.tally == (5, 4)


def test_a_finished_job_is_expanded_by_its_values_without_running(table):
    rows = answers({"a": 1}, '```json\n{"a": 1.5, "b": ["x"]}\n```', [1, 2])
    table(rows, "out.parquet")
    found = read_table(table(rows, "out.parquet", expand=True)).to_pydict()
    assert (found["a"], found["b"], found["value"]) == ([1, 1.5, None], [None, ["x"], None], [None, None, [1, 2]])
    assert echo.numbers == []


def test_the_full_job_goes_on_from_a_limit_and_from_a_kill(table, tmp_path):
    whole = table(ROWS, "whole.csv").read_bytes()
    assert column(table(ROWS, limit=3), "id") == ["0", "1", "2"] and table.tally == (3, 0)

    def failing(work, rows, count):
        yield next(echo(work, rows, count))
        raise MemoryError

    with pytest.raises(MemoryError):
        table(ROWS, runner=failing)
    assert not (tmp_path / "out.csv").exists()  # it would pass for the whole job's
    with pytest.raises(RequestError, match=r"another job.*remove .*out\.csv\.resume to start afresh"):
        table(ROWS, chat=True)
    keep_first_lines(tmp_path / "out.csv.resume/results.jsonl", 3)
    assert table(ROWS).read_bytes() == whole and sorted(echo.numbers) == [4, 5, 6, 7]


def test_a_limit_holds_for_json_lines_too(run):
    assert [line["id"] for line in run(ROWS, runner=echo, limit=2)] == [0, 1]
    assert len(run(ROWS, runner=echo, limit=99)) == 7 and sorted(echo.numbers) == [3, 4, 5, 6, 7]


def test_mended_rows_are_retried(table):
    assert column(table(answers("a", "", "c")), "error") == ["", "line 2: empty", ""]
    assert column(table(answers("a", "b", "c"), retry_errors=True), "generated_text") == ["a", "b", "c"]
    assert echo.numbers == [2]


def test_no_table_is_overwritten_and_no_result_is_lost(table, tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("mine")
    with pytest.raises(RequestError, match=r"out\.csv exists"):
        table(ROWS)
    assert path.read_text() == "mine" and not (tmp_path / "out.csv.resume").exists()
    path.unlink()
    written = table(ROWS).read_bytes()
    path.write_bytes(written.replace(b"row 1", b"row X"))
    with pytest.raises(RequestError, match="changed after the job wrote it"):
        table(ROWS)
    path.unlink()
    assert table(ROWS).read_bytes() == written and echo.numbers == []
    with pytest.raises(RequestError, match="--chat was unset"):
        table(ROWS, chat=True)
    table(ROWS, limit=1).unlink()  # it lacked some of the results
    with pytest.raises(RequestError, match="--chat was unset"):
        table(ROWS, chat=True)
    table(ROWS).unlink()
    assert column(table(ROWS[:2], chat=True), "id") == ["0", "1"] and len(echo.numbers) == 2


def test_what_cannot_be_written_is_refused_by_name(table, tmp_path):
    with pytest.raises(RequestError, match=r"--expand .*\.parquet"):
        table(ROWS, "out.jsonl", expand=True)
    record = table(ROWS).with_suffix(".csv.resume") / "table.json"
    record.write_text(record.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(RequestError, match="format version 2"):
        table(ROWS)


def test_a_folder_is_read_in_the_order_of_its_paths(table, run, tmp_path):
    folder = tmp_path / "data"
    (folder / "b").mkdir(parents=True)
    pandas.DataFrame({"prompt": ["four", ""], "size": [4, 5]}).to_parquet(folder / "c.parquet")
    write_lines(folder / "b/x.jsonl", [{"prompt": "three", "size": 3}])
    (folder / "a.csv").write_text("prompt;size\none;1\ntwo;2\n")
    for name in ("README.txt", ".hidden.csv", "_SUCCESS", "~$a.csv"):
        (folder / name).write_text("no rows")
    for _ in range(2):  # the second time, the output lies in the folder
        found = read_table(table(folder, "data/out.parquet")).to_pydict()
        assert (found["prompt"], found["size"]) == (["one", "two", "three", "four", ""], [1, 2, 3, 4, 5])
    assert found["error"][4] == f"{folder}/c.parquet, row 2: empty"
    lines = run(folder / "**/[ax].*", runner=echo)
    assert (
        [line["source_file"] for line in lines]
        == found["source_file"][:3]
        == [f"{folder}/a.csv"] * 2 + [f"{folder}/b/x.jsonl"]
    )
    with pytest.raises(RequestError, match="no file matches"):
        table(folder / "*.tsv")


def test_parquet_files_with_different_columns_keep_their_types(table, tmp_path):
    pandas.DataFrame({"prompt": ["a"], "day": [date(2024, 1, 2)], "size": [1]}).to_parquet(tmp_path / "1.parquet")
    pandas.DataFrame({"size": [0.5], "prompt": ["b"]}).to_parquet(tmp_path / "2.parquet")
    found = pandas.read_parquet(table(tmp_path / "*.parquet", "out.parquet"))
    assert (found["day"].tolist(), found["size"].tolist()) == ([date(2024, 1, 2), None], [1, 0.5])


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_table_is_written_in_far_less_memory_than_it_takes(table, tmp_path, monkeypatch, output):
    monkeypatch.setattr(parquet, "CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr(parquet, "GROUP_BYTES", 1 << 20)
    source = write_lines(tmp_path / "large.jsonl", answers(*["x" * 20_000] * 400))  # 16 MB with its results
    table(source, output)
    tracemalloc.start()
    try:
        path = table(source, output)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4_000_000
    assert output == "out.csv" or pyarrow.parquet.ParquetFile(path).num_row_groups > 10


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_full_disk_leaves_no_table_and_costs_no_result(table, tmp_path, output):
    resource = pytest.importorskip("resource")
    rows = [{"prompt": "a", "data": random.Random(seed).randbytes(1 << 20).hex()} for seed in range(4)]
    source, limits = write_lines(tmp_path / "large.jsonl", rows), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=f"File too large.*{output}'"):
            table(source, output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / output).exists() and not list(tmp_path.glob("*/*.partial"))
    assert table(source, output).stat().st_size > 4 << 20 and echo.numbers == []
