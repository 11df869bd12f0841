import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from accel.cli.run import run
from accel.errors import RequestError
from accel.workflow.files import read_inputs
from tests.workflow.literal_packages import build, emit, loop


@pytest.mark.parametrize("form", ["lists", "tensors", "npz"])
def test_the_command(tmp_path, form):
    steps = [loop([emit("x", "rows", "append", when="on")], "limit"), emit("x", "whole")]
    outputs = dict.fromkeys(["rows", "whole"], "int64 batch n")
    build(tmp_path, inputs={"x": "int64 batch 1", "on": "bool batch", "limit": "int64 1"}, outputs=outputs, steps=steps)
    values = {"x": [[2**60 + 1], [4]], "on": [True, False], "limit": [2]}
    x = {"dtype": "int64", "shape": [2, 1], "data": [2**60 + 1, 4]}
    path = tmp_path / ("inputs.npz" if form == "npz" else "inputs.json")
    if form == "npz":
        np.savez(path, **values)
    else:
        path.write_text(json.dumps(values | ({"x": x} if form == "tensors" else {})))
    app = typer.Typer()
    app.command()(run)
    result = CliRunner().invoke(app, [str(tmp_path), "--inputs", str(path)], catch_exceptions=False)
    rows = [{"dtype": "int64", "shape": [1, 2], "data": [2**60 + 1] * 2}, None]
    assert json.loads(result.stdout) == {"outputs": {"rows": {"rows": rows}, "whole": x}, "loop_trips": [2]}


def test_a_file_beside_the_inputs_is_read_as_bytes(tmp_path):
    (tmp_path / "cat.png").write_bytes(b"\x89PNG")
    (tmp_path / "inputs.json").write_text('{"image": {"file": "cat.png"}}')
    assert read_inputs(tmp_path / "inputs.json")["image"].tolist() == [0x89, 80, 78, 71]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", None, "cannot be read"),
        ("a.json", "{", "not valid JSON"),
        ("a.npz", "{}", "not valid .npz"),
        ("a.json", "[1]", "must hold an object"),
        ("a.json", '{"x": {"data": [1]}}', "'x': an object has either"),
        ("a.json", '{"x": {"dtype": "int64", "shape": [2], "data": [1]}}', "'x': cannot reshape"),
        ("a.json", '{"x": {"dtype": "int64", "shape": [1], "data": [1.5]}}', "'x': the data is not all int64"),
        ("a.json", '{"x": {"file": "none.png"}}', "'x': .*none.png"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(RequestError, match=f"{name}: {message}"):
        read_inputs(tmp_path / name)
