"""`accel transcribe`: where results go, in which form, and what a bad file or flag does."""

import io
import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from accel import LLM
from accel.media.subtitles import one_line
from tests.cli.test_commands import accel  # noqa: F401
from tests.conftest import TINY_OPTIONS


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "encoders" / "whisper-optimum"


@pytest.fixture(scope="module")
def llm(folder):
    llm = LLM(folder, **TINY_OPTIONS)
    llm.transcribe(([0.0], 16_000), max_tokens=1)  # what a first run logs is not under test
    return llm


@pytest.fixture(scope="module")
def cases(folder):
    return json.loads((folder / "expected.json").read_text())["cases"]


@pytest.fixture
def transcribe(accel, llm, folder, monkeypatch, tmp_path):  # noqa: F811
    """Runs the command on the loaded model, in a folder with two clips and a damaged one."""
    monkeypatch.setattr("accel.LLM", lambda model, **options: llm)
    monkeypatch.chdir(tmp_path)
    for name in ("weather.wav", "train.wav"):
        shutil.copyfile(folder.parent / "media" / name, name)
    (tmp_path / "cut.flac").write_bytes((folder.parent / "media" / "spanish.flac").read_bytes()[:20_000])
    return lambda *arguments: accel("transcribe", folder, "--max-tokens", 24, *arguments)


def test_text_goes_to_standard_output_in_the_order_given(transcribe, llm, cases, monkeypatch, tmp_path):
    texts = [one_line(llm.get_tokenizer().decode([i for i in case["new_ids"] if i < 320])) for case in cases]
    assert transcribe("weather.wav")[:2] == (0, f"{texts[0]}\n")
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO((tmp_path / "weather.wav").read_bytes())))
    assert transcribe("train.wav", "-")[1] == f"train.wav\t{texts[1]}\n-\t{texts[0]}\n"


def test_json_is_an_object_a_list_or_lines(transcribe, cases, tmp_path):
    one = json.loads(transcribe("weather.wav", "--json")[1])
    assert list(one) == ["file", "text", "language", "token_ids", "segments", "duration"]
    assert (one["file"], one["token_ids"]) == ("weather.wav", cases[0]["new_ids"])
    for name in ("all.json", "all.jsonl"):
        assert transcribe("weather.wav", "cut.flac", "train.wav", "-o", name)[:2] == (1, "")
    records = json.loads((tmp_path / "all.json").read_bytes())
    assert [record["token_ids"] for record in records] == [case["new_ids"] for case in cases[:2]]
    assert [json.loads(line) for line in (tmp_path / "all.jsonl").read_bytes().splitlines()] == records


def test_a_folder_gets_subtitles_for_each_file_that_can_be_read(transcribe, tmp_path):
    status, _, log = transcribe("cut.flac", "weather.wav", "gone.mp3", "train.wav", "-o", "out", "--format", "vtt")
    assert status == 1
    assert [line.split(": ")[2] for line in log.splitlines()] == ["cut.flac", "gone.mp3"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["train.vtt", "weather.vtt"]
    assert (tmp_path / "out" / "weather.vtt").read_bytes().startswith(b"WEBVTT\n\n00:00:01.000 --> 00:00:27.640\n")
    assert transcribe("train.wav", "-o", "train.SRT")[0] == 0
    assert (tmp_path / "train.SRT").read_bytes().startswith(b"1\n00:00:00,500 --> 00:00:27,640\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cut.flac -o kept.txt", "cut.flac: it is damaged or cut short"),
        ("gone.wav -o kept.txt", "gone.wav: No such file"),
        ("train.wav -o weather.wav", "its suffix names no format"),
        ("train.wav -o ./train.wav --format srt", "would be overwritten"),
        ("train.wav --format doc", "no format 'doc'"),
        ("train.wav -o a.srt --json", "named as srt, but the format is json"),
        ("train.wav -o nowhere/a.txt", "cannot be written"),
        ("train.wav weather.wav -o a.srt", "give --output a folder"),
        ("train.wav other/train.mp3 -o .", "would both be written to train.txt"),
        ("train.wav --format srt --no-timestamps", "srt needs timestamps"),
        ("train.wav weather.wav --language xx -o kept.txt", "no language 'xx'"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(transcribe, tmp_path, arguments, message):
    (tmp_path / "kept.txt").write_text("earlier work")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, output, log = transcribe(*arguments.split())
    assert (status, output, log.count("\n")) == (2, "", 1)
    assert message in log
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
