"""Jobs for a speech model, against the tokens that onnxruntime gives."""

import json
import shutil
import signal

import pytest

from accel import LLM
from accel.errors import RequestError
from accel.jobs import worker
from tests.conftest import TINY_OPTIONS
from tests.jobs.helpers import (
    TINY_FLAGS,
    assert_errors,
    bodies,
    data_url,
    keep_first_lines,
    post,
    read_results,
    request,
    run_command,
    write_lines,
)

TRANSCRIBE, TRANSLATE = "/v1/audio/transcriptions", "/v1/audio/translations"
CLIPS = ["weather.wav", "train.wav", "spanish.flac"]
AS_GOLDEN = {"max_tokens": 24}


@pytest.fixture(scope="module")
def model(shared):
    return shared / "encoders" / "whisper-optimum"


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, **TINY_OPTIONS)


@pytest.fixture(scope="module")
def texts(llm, model):
    """Of each of the clips."""
    cases = json.loads((model / "expected.json").read_text())["cases"][:3]
    assert [case["audio"].removeprefix("../media/") for case in cases] == CLIPS
    end = llm.runtime.speech.end
    found = [llm.get_tokenizer().decode([token for token in case["new_ids"] if token < end]) for case in cases]
    assert len(set(found)) == 3
    return found


@pytest.fixture
def media(shared, tmp_path):
    return shutil.copytree(shared / "encoders" / "media", tmp_path / "media", copy_function=shutil.copyfile)


@pytest.fixture
def run(job_of, llm, model):
    return job_of(llm, model)


def test_requests_name_their_audio_in_each_way(run, media, texts):
    sources = [data_url((media / CLIPS[0]).read_bytes()), CLIPS[1], (media / CLIPS[2]).as_uri()]
    rows = [post(TRANSCRIBE, str(i), file_url=url, max_completion_tokens=24) for i, url in enumerate(sources)]
    found = bodies(run(rows, folder=media))
    assert [body["text"] for body in found] == texts
    pytest.importorskip("openai.types.audio").Transcription.model_validate(found[0])
    seconds = pytest.importorskip("soundfile").info(media / CLIPS[0]).duration
    assert found[0]["usage"] == {"type": "duration", "seconds": int(seconds) + 1}


def test_a_requests_settings_and_formats_are_those_of_transcribe(run, media, llm):
    settings = {"language": "es", "prompt": "the fox", "temperature": 0.8, "seed": 3}
    rows = [
        post(TRANSLATE, name, file_url=CLIPS[2], response_format=name, **settings) for name in ("verbose_json", "vtt")
    ]
    verbose, subtitles = bodies(run(rows, folder=media, sampling=AS_GOLDEN))
    (direct,) = llm.transcribe(media / CLIPS[2], task="translate", timestamps=True, max_tokens=24, **settings)
    parsed = pytest.importorskip("openai.types.audio").TranscriptionVerbose.model_validate(verbose)
    assert (parsed.text, parsed.language, parsed.duration) == (direct.text, "es", direct.duration)
    assert [(x.start, x.end, x.tokens) for x in parsed.segments] == [
        (x.start, x.end, x.tokens) for x in direct.segments
    ]
    assert subtitles["text"].startswith("WEBVTT") and subtitles["text"].count(" --> ") == len(direct.segments) > 0


def test_a_table_or_a_list_of_paths(run, media, texts, tmp_path):
    flags = {"folder": media, "sampling": AS_GOLDEN}
    table = write_lines(tmp_path / "a.csv", ["Audio;text;timestamps", f"{CLIPS[0]};said;", f"{CLIPS[1]};;TRUE"])
    plain, timed = run(table, "a.jsonl", **flags)
    assert plain == {
        "row": 1,
        "Audio": CLIPS[0],
        "text": "said",
        "timestamps": "",
        "generated_text": texts[0],
        "language": "en",
        "duration": plain["duration"],
        "completion_tokens": 24,
        "error": None,
    }
    assert "".join(segment["text"] for segment in timed["segments"]) == timed["generated_text"] != texts[1]
    listed = run(write_lines(tmp_path / "b.txt", CLIPS), "b.jsonl", **flags)
    assert [line["generated_text"] for line in listed] == texts
    shard = run([{"file": name} for name in CLIPS], "c.jsonl", media_column=["file"], shard=(1, 2), **flags)
    assert [line["generated_text"] for line in shard] == texts[1:2]


def test_a_parquet_file_may_hold_the_audio_itself(run, media, texts, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    cells = [{"bytes": (media / CLIPS[0]).read_bytes(), "path": "gone.wav"}, {"bytes": None, "path": CLIPS[1]}]
    parquet.write_table(pyarrow.table({"audio": cells}), tmp_path / "a.parquet")
    assert [line["generated_text"] for line in run(tmp_path / "a.parquet", folder=media, sampling=AS_GOLDEN)] == texts[
        :2
    ]


def test_a_bad_file_or_field_is_that_rows_error(run, media, tmp_path):
    media.chmod(0o755)
    (media / "empty.wav").touch()
    (media / "text.wav").write_text("not audio")
    (media / "cut.flac").write_bytes((media / CLIPS[2]).read_bytes()[:9000])
    outside = shutil.copyfile(media / CLIPS[0], tmp_path / "outside.wav")
    (media / "link.wav").symlink_to(outside)
    cases = [
        ({"audio": "missing.wav"}, "missing.wav.* No such file"),
        ({"audio": "empty.wav"}, "empty.wav is empty"),
        ({"audio": "text.wav"}, "text.wav"),
        ({"audio": "cut.flac"}, "cut.flac"),
        *(({"audio": name}, "outside the media folder") for name in ("../outside.wav", str(outside), "link.wav")),
        ({"audio": "https://example.invalid/a.wav"}, "fetches no URL"),
        ({"audio": "data:audio/wav;base64,"}, "empty"),
        ({"audio": ""}, "the audio's path is empty"),
        ({"audio": CLIPS[0], "language": "Klingon"}, "no language 'Klingon'"),
        (post(TRANSCRIBE, "a"), "needs file_url"),
        (post(TRANSCRIBE, "b", file_url=CLIPS[0], timestamp_granularities=["word"]), "is not implemented"),
        (post(TRANSCRIBE, "c", file_url=CLIPS[0], response_format="xml"), "response_format must be"),
        (post(TRANSLATE, "d", file_url=CLIPS[0], to_language="de"), "only into English"),
        (request("e", prompt="a"), "the model is a speech model"),
    ]
    assert_errors(run, cases, folder=media)


def test_a_forgotten_folder_is_added_with_retry_errors(run, media, texts, tmp_path):
    rows = [{"audio": name} for name in CLIPS]
    flags = {"column": "audio", "sampling": AS_GOLDEN}
    assert_errors(run, [(row, "--allowed-local-media-path") for row in rows], **flags)
    with pytest.raises(RequestError, match="--media-folder was unset"):
        run(rows, folder=media, **flags)
    whole = run(rows, folder=media, retry_errors=True, **flags)
    assert [line["generated_text"] for line in whole] == texts
    keep_first_lines(tmp_path / "out.jsonl", 1)
    assert run(rows, folder=media, **flags) == whole
    with pytest.raises(RequestError, match='--language was unset and is now "es"'):
        run(rows, folder=media, settings={"language": "es"}, **flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"sampling": {"top_k": 4}}, "--top-k does not apply to .* a speech model"),
        ({"template": "Say {audio}"}, "--template does not apply"),
        ({"settings": {"language": "Klingon"}}, "no language"),
        ({"folder": "no such folder"}, "is not a folder"),
    ],
)
def test_a_wrong_flag_fails_the_job_and_leaves_no_output(run, media, tmp_path, flags, cause):
    with pytest.raises(RequestError, match=cause):
        run([{"audio": CLIPS[0]}], **{"folder": media, **flags})
    assert not list(tmp_path.glob("out*"))


def test_data_urls_are_read_no_further_ahead_than_the_limit(run, media, monkeypatch):
    url = data_url((media / CLIPS[0]).read_bytes())
    monkeypatch.setattr(worker, "HELD_BYTES", 2 * len(url))
    run_rows, events = worker.Worker.run, []

    def counted(self, rows):
        for result in run_rows(self, (events.append(1) or row for row in rows)):
            events.append(-1)
            yield result

    monkeypatch.setattr(worker.Worker, "run", counted)
    assert len(bodies(run([post(TRANSCRIBE, str(i), file_url=url) for i in range(7)], sampling={"max_tokens": 2}))) == 7
    assert max(sum(events[:end]) for end in range(len(events))) == 2


@pytest.mark.slow
def test_a_killed_job_ends_as_a_whole_one(model, media, texts, tmp_path):
    source = write_lines(tmp_path / "in.txt", [*CLIPS * 4, "missing.wav"])
    output = tmp_path / "out.jsonl"
    arguments = [model, source, "-o", output, "--media-folder", media, "--max-tokens=24", "--language=en", *TINY_FLAGS]
    assert run_command(arguments, tmp_path, at_byte=700)[0] == -signal.SIGKILL
    status, log = run_command(arguments, tmp_path)
    assert status == 1 and "of 13 rows already" in log
    assert [line["generated_text"] for line in read_results(output)] == [*texts * 4, None]


def test_transcripts_as_a_table(run, media, texts):
    path = run([{"audio": clip} for clip in ("missing.wav", *CLIPS)], "out.parquet", media, sampling=AS_GOLDEN)
    found = pytest.importorskip("pyarrow.parquet").read_table(path).to_pydict()
    assert found["generated_text"] == [None, *texts] and "missing.wav" in found["error"][0]
    assert all(seconds > 0 for seconds in found["duration"][1:])
