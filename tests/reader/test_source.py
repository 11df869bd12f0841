import datetime
import gzip
import io
import json
import sys

import pytest

from accel import RequestError
from accel.jobs.rows import prompt_columns
from accel.reader import open_source
from accel.reader.records import MAX_DEPTH, MAX_ROW_CHARS

ROWS = [{"id": "1", "prompt": "Héllo, 世界"}, {"id": "2", "prompt": 'Say "hi"\nplease'}]
CSV = 'id,prompt\n1,"Héllo, 世界"\n2,"Say ""hi""\nplease"\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAMPLES = {"a.csv": CSV, "a.jsonl": JSONL, "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False)}
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32 without a mark": lambda text: text.encode("utf-32-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, form=None, encoding=None, columns=()):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with open_source(str(tmp_path / name), form, encoding, prompt_columns(columns)) as source:
            return list(source)

    return read


def outcomes(rows):
    return [row.error or row.fields for row in rows]


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("name", SAMPLES)
def test_however_a_file_is_saved(read, name, saved):
    assert outcomes(read(name, SAVED_AS[saved](SAMPLES[name]))) == ROWS


@pytest.mark.parametrize("text", SAMPLES.values())
def test_standard_input_is_told_by_its_content(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(text.encode()))))
    with open_source("-", None, None, prompt_columns(())) as source:
        assert outcomes(source) == outcomes(source) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        'id;prompt\n1;Héllo, 世界\n2;"Say ""hi""\nplease"\n',
        'id\tprompt\n1\tHéllo, 世界\n2\t"Say ""hi""\nplease"\n',
        'id, prompt\n1, "Héllo, 世界"\n2, "Say ""hi""\nplease"\n',
        'id,prompt,,\n1,"Héllo, 世界",,\n,,,\nid,prompt,,\n2,"Say ""hi""\nplease"\n',
        f"My prompts,\nExported on Monday\n\n{CSV}",
        f"sep=,\n{CSV}",
    ],
)
def test_tables_as_spreadsheets_save_them(read, text):
    assert outcomes(read("a.csv", text)) == ROWS


def test_a_table_without_a_telling_name_is_found_below_its_title(read):
    assert outcomes(read("export", f"My prompts\n\n{CSV}")) == ROWS
    assert len(read("questions", "Why?\nExplain f(id,prompt,n)\n")) == 2


def test_spaces_that_are_dropped_are_warned_of(read, caplog):
    assert outcomes(read("a.csv", 'id, prompt\n1,  a\n2, " b"\n')) == [
        {"id": "1", "prompt": "a"},
        {"id": "2", "prompt": " b"},
    ]
    assert "spaces that open a cell are dropped" in caplog.text


def test_a_single_column_keeps_its_commas_and_quotes(read):
    rows = read("a.csv", 'Text\nHello, you\n"a, ""b"""\n"Yes" he said\n', columns=["text"])
    assert outcomes(rows) == [{"Text": "Hello, you"}, {"Text": 'a, "b"'}, {"Text": '"Yes" he said'}]


def test_a_bad_record_costs_only_itself(read):
    rows = read("a.csv", b'id,prompt\n1,"open\n2,two\n3,a,b\n4\n5,caf\xe9\n6,"six\nlines"\n7,seven\n')
    assert [(row.line, row.number) for row in rows] == [(2, 1), (3, 2), (4, 3), (5, 4), (6, 5), (7, 6), (9, 7)]
    assert [row.fields["prompt"] for row in rows if not row.error] == ["two", "six\nlines", "seven"]
    causes = ["not closed", "3 cells", "1 of the header's 2", "--encoding"]
    assert all(cause in row.error for cause, row in zip(causes, [row for row in rows if row.error], strict=True))


def test_a_named_encoding(read):
    assert outcomes(read("a.txt", b"caf\xe9\n", encoding="cp1252")) == [{"prompt": "café"}]
    assert outcomes(read("a.txt", "一é".encode("utf-16-le"), encoding="utf-16-le")) == [{"prompt": "一é"}]
    assert outcomes(read("a.txt", "é".encode("utf-8-sig"), encoding="cp1252")) == [{"prompt": "é"}]  # a mark is sure


def test_text_lines_are_taken_as_they_are(read):
    rows = read("a", "[INST] a, b \n\n{c}\u2028d\n")
    assert [(row.line, row.fields["prompt"]) for row in rows] == [(1, "[INST] a, b "), (3, "{c}\u2028d")]


def test_json_is_told_by_its_content(read):
    assert outcomes(read("a.json", JSONL)) == outcomes(read("a.jsonl", SAMPLES["a.json"])) == ROWS
    assert outcomes(read("a.json", "\n".join(json.dumps(row, indent=1) for row in ROWS))) == ROWS
    assert outcomes(read("a.json", '["a", "b"]')) == [{"prompt": "a"}, {"prompt": "b"}]


def test_an_array_larger_than_a_read(read):
    rows = [{"prompt": '],"' * (i * 37 % 500), "n": 10**i % 9973} for i in range(400)] + [{"prompt": "x" * 300_000}]
    assert outcomes(read("a.json", json.dumps(rows))) == rows
    assert [row.line for row in read("a.json", json.dumps(rows, indent=1))] == list(range(2, 1606, 4))


def nested(depth):
    return '{"prompt": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (lambda: '{"prompt": "a"', "not valid JSON"),
        (lambda: '{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        (lambda: '{"prompt": "\\ud83d"}', "surrogate"),
        (lambda: "17", "object or a string"),
        (lambda: nested(MAX_DEPTH + 1), "nested deeper"),
        (lambda: nested(200_000), "nested deeper"),
        (lambda: '"' + "a" * (MAX_ROW_CHARS + 100_000) + '"', "longer than the limit"),
    ],
)
def test_a_bad_line_costs_only_itself(read, line, cause):
    first, bad, last = read("a.jsonl", f'{nested(MAX_DEPTH)}\n{line()}\n"z"\n')
    assert first.error is None and cause in bad.error and (last.line, last.fields) == (3, {"prompt": "z"})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}]', "line 3: not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},', "ends before the array is closed"),
        ("a.json", '// note\n[{"prompt": "a"}]', "line 1: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "gzip data is damaged"),
        ("a.csv", "id,text\n1,a\n", "--column"),
        ("a.csv", "prompt,x,x\na,b,c\n", "two columns are named 'x'"),
        ("a.xlsx", b"PK\x03\x04", "spreadsheet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_is_refused(read, name, content, cause):
    with pytest.raises(RequestError, match=f"{name}: .*{cause}"):
        read(name, content)


def test_parquet(read):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    file = io.BytesIO()
    parquet.write_table(pyarrow.table({"text": ["a", None], "day": [datetime.date(2024, 1, 2), None]}), file)
    rows = read("data", file.getvalue(), columns=["text"])
    assert outcomes(rows) == [{"text": "a", "day": "2024-01-02"}, {"text": None, "day": None}]
    with pytest.raises(RequestError, match="it has text, day"):
        read("data", file.getvalue())
    with pytest.raises(RequestError, match="not a Parquet file"):
        read("a.parquet", file.getvalue()[:-20])
