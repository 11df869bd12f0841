"""Another program changes the output or its resume file while the job runs."""

import os
import re
import shutil

import pytest

from accel import PackageError, RequestError
from accel.jobs.job import run_here
from tests.api.test_changed_files import overwrite

ROWS = [{"id": index, "prompt": f"row {index}", "temperature": 1} for index in range(6)]


def replace(path):
    """As `sed -i` and editors do."""
    path.with_name("new").write_bytes(path.read_bytes())
    path.with_name("new").replace(path)


def append(path):
    with path.open("ab") as file:
        file.write(b"my note\n")


def edit_in_place(path):
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(b"row ") if path.suffix == ".jsonl" else path.stat().st_size - 4)
        file.write(b"ROW")


CHANGES = {
    "deleted": os.unlink,
    "replaced": replace,
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 20),
    "edited": edit_in_place,
    "added to": append,
}


@pytest.fixture
def meddling(on_tiny):
    """A runner that calls `change` once `lines` results are written."""

    def make(change, lines):
        def runner(*arguments):
            results = list(on_tiny(*arguments))
            yield from results[:lines]
            change()
            yield from results[lines:]

        return runner

    return make


@pytest.mark.parametrize("lines", [3, len(ROWS)])
@pytest.mark.parametrize("how", ["deleted", "replaced", "cut short"])
def test_a_lost_output_stops_the_job_and_the_same_command_finishes_it(run, meddling, tmp_path, how, lines):
    expected = run(ROWS, "clean.jsonl")
    with pytest.raises(RequestError, match=rf"out\.jsonl was {how}.*same command again"):
        run(ROWS, runner=meddling(lambda: CHANGES[how](tmp_path / "out.jsonl"), lines))
    assert run(ROWS) == expected


@pytest.mark.parametrize(("how", "trace"), [("edited", b"ROW"), ("added to", b"my note")])
def test_an_edit_in_place_is_noticed_and_left_as_it_is(run, meddling, tmp_path, how, trace):
    with pytest.raises(RequestError, match=f"was {how}"):
        run(ROWS, runner=meddling(lambda: CHANGES[how](tmp_path / "out.jsonl"), 3))
    assert trace in (tmp_path / "out.jsonl").read_bytes()


@pytest.mark.parametrize("how", ["deleted", "cut short"])
def test_a_change_while_a_resumed_job_loads_its_model_is_noticed(run, meddling, tmp_path, how):
    expected, output = run(ROWS), tmp_path / "out.jsonl"
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:3]))
    with pytest.raises(RequestError, match=f"was {how}"):
        run(ROWS, runner=meddling(lambda: CHANGES[how](output), 0))
    assert run(ROWS) == expected


def test_an_output_that_was_moved_away_can_be_moved_back(run, meddling, tmp_path):
    output, away = tmp_path / "out.jsonl", tmp_path / "away.jsonl"
    with pytest.raises(RequestError, match="deleted or moved"):
        run(ROWS, runner=meddling(lambda: output.rename(away), 3))
    away.rename(output)
    assert run(ROWS) == run(ROWS, "clean.jsonl")


@pytest.mark.parametrize("how", ["deleted", "cut short", "edited"])
def test_a_changed_resume_file_is_put_back(run, meddling, tmp_path, how):
    with pytest.raises(RequestError, match=r"out\.jsonl\.resume was changed or deleted.*same command again"):
        run(ROWS, runner=meddling(lambda: CHANGES[how](tmp_path / "out.jsonl.resume"), 3))
    assert run(ROWS) == run(ROWS, "clean.jsonl")


def test_a_resume_file_cut_between_runs_is_named_as_the_cause(run, tmp_path):
    run(ROWS)
    CHANGES["cut short"](tmp_path / "out.jsonl.resume")
    with pytest.raises(RequestError, match=re.escape("out.jsonl.resume is damaged: it lists 4 of the job's 6 rows")):
        run(ROWS)


def test_weights_that_change_between_the_fingerprint_and_the_load_stop_the_job(run, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")

    def change_then_run(*arguments):
        overwrite(model / "model.onnx.data")
        return run_here(*arguments)

    with pytest.raises(PackageError, match="weights changed while the job was starting"):
        run(ROWS, model=model, runner=change_then_run)
    assert not (tmp_path / "out.jsonl").exists()
