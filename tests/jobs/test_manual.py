"""The commands of docs/batch.md as they are written there, on the tiny model, with kills."""

import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from accel import RequestError
from accel.cli.schema_files import read_schema
from tests.jobs.helpers import TINY_FLAGS, run_command

pandas = pytest.importorskip("pandas")
pydantic = pytest.importorskip("pydantic")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

MANUAL = Path(__file__).parents[2] / "docs/batch.md"
KILLS = [
    {"at_byte": 60},  # in the first result
    {"at_byte": 250},  # in the second
    {"at_call": ("accel.jobs.table.layout.Column.value", 12)},  # while the table is written
    {"at_call": ("accel.jobs.table.file.Table.withdraw", 1)},  # when it is whole
    {"at_call": ("pathlib.Path.replace", 2)},  # when it is recorded, and not yet in place
]


def section(title):
    return MANUAL.read_text("utf-8").split(f"\n## {title}\n")[1].split("\n## ")[0]


def prepare(title, folder, model):
    """Writes the files of a section's shell code, and gives the arguments of its command."""
    code = re.search(r"```sh\n(.*?)```", section(title), re.DOTALL)[1]
    for name, text in re.findall(r"cat > (\S+) <<'END'\n(.*?)END\n", code, re.DOTALL):
        (folder / name).write_text(text, "utf-8")
    _, _, _, *arguments = shlex.split(code[code.index("accel batch") :].replace("\\\n", ""))
    return [model, *arguments, *TINY_FLAGS]


def run_with_kills(arguments, folder, output):
    """Gives the exit status, once the table has come out the same as without them."""
    status, log = run_command(arguments, folder)
    assert status in (0, 1), log
    undisturbed = output.read_bytes()
    output.unlink()
    shutil.rmtree(f"{output}.resume")
    for kill in KILLS:
        killed, log = run_command(arguments, folder, **kill)
        assert killed == -signal.SIGKILL and not output.exists(), (kill, log)
    assert run_command(arguments, folder)[0] == status and output.read_bytes() == undisturbed
    return status


@pytest.mark.slow
def test_a_messy_csv_is_labelled(tiny, tmp_path):
    arguments = prepare("Label a CSV", tmp_path, tiny)
    assert run_with_kills(arguments, tmp_path, tmp_path / "labelled.csv") == 1
    found = pandas.read_csv(tmp_path / "labelled.csv", dtype={"ID": str})
    assert found["ID"].tolist() == ["007", "008", "009", "010"] and found["Product"][2] == "Café press"
    assert found["Review"][1] == "Terrible; it caught fire.\nNever again." and "empty" in found["error"][2]
    good = found.drop(index=2)
    assert good["label"].isin(["Positive", "Negative"]).all() and good["confidence"].between(0.5, 1).all()
    assert f"| {' | '.join(found.columns)} |" in section("Label a CSV")


@pytest.mark.slow
def test_a_text_column_becomes_typed_columns(tiny, tmp_path, monkeypatch):
    arguments = prepare("Extract typed columns", tmp_path, tiny)
    assert run_with_kills(arguments, tmp_path, tmp_path / "orders.parquet") == 0
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(
        Path("models.py").read_text()
        + re.search(r"```python\n(.*?)```", section("Extract typed columns"), re.DOTALL)[1],
        names,
    )
    orders, model = names["orders"], names["Order"]
    assert orders["id"].tolist() == [1, 2, 3] and (orders["quantity"].dtype, orders["urgent"].dtype) == (
        "int64",
        "bool",
    )
    for row in names["results"].to_dict("records"):
        assert model.model_validate(row) == model.model_validate_json(row["generated_text"])


def test_a_models_file_may_import_its_neighbours_and_print(tmp_path, capsys):
    (tmp_path / "sizes_beside.py").write_text("Size = int")
    (tmp_path / "json.py").write_text(
        "from __future__ import annotations\nimport pydantic\nfrom sizes_beside import Size\nprint('hello')\n"
        "class Box(pydantic.BaseModel):\n    lid: Lid\nclass Lid(pydantic.BaseModel):\n    size: Size\n"
    )
    assert read_schema(tmp_path / "json.py:Box")["$defs"]["Lid"]["properties"]["size"]["type"] == "integer"
    assert capsys.readouterr().out == "" and str(tmp_path) not in sys.path


@pytest.mark.parametrize(
    ("code", "name", "cause"),
    [
        ("from pydantic import BaseModel\nclass A(BaseModel): ...", "m.py:B", "no Pydantic model B; it defines A$"),
        ("", "m.py", r"as in .*m\.py:Invoice"),
        ("", "other.py:A", "no such file"),
        ("\n1 / 0", "m.py:A", "line 2: ZeroDivisionError"),
        ("class", "m.py:A", "SyntaxError.*line 1"),
    ],
)
def test_a_fault_in_a_models_file_is_named(tmp_path, code, name, cause):
    (tmp_path / "m.py").write_text(code)
    with pytest.raises(RequestError, match=cause):
        read_schema(tmp_path / name)
