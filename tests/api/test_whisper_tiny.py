"""openai/whisper-tiny, by its hub id, against transformers' and OpenAI's results."""

import json

import numpy as np
import pytest
import soundfile

from accel import LLM
from accel.api.transcription.stream import TranscribeOptions, stream_transcriptions

pytestmark = [pytest.mark.slow, pytest.mark.hub]
RATE = 16_000


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "encoders" / "whisper-tiny"


@pytest.fixture(scope="module")
def golden(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def llm(golden):
    return LLM(golden["model"], dtype="float32", max_num_seqs=4, max_num_batched_tokens=8)


def test_the_clips_as_one_mixed_batch(llm, folder, golden):
    cases = golden["cases"]
    items = [(folder / c["audio"], TranscribeOptions(task=c["task"], timestamps=c["timestamps"])) for c in cases]
    results = sorted(stream_transcriptions(llm.runtime, items), key=lambda result: int(result.request_id))
    for result, case in zip(results, cases, strict=True):
        assert (result.text, result.language) == (case["text"], case["language"])
        if "44k" not in case["audio"]:  # its golden went through another resampler
            assert result.token_ids == case["new_ids"]
            assert result.segments[0].avg_logprob == pytest.approx(case["avg_logprob"], abs=1e-3)
            assert result.segments[0].no_speech_prob == pytest.approx(case["no_speech_prob"], abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"condition_on_previous_text": True}], ids=["alone", "with earlier text"])
def test_the_long_clip_gives_its_segments(llm, folder, golden, tmp_path, options):
    samples = np.zeros(golden["long_audio"]["seconds"] * RATE, np.int16)
    for name, second in golden["long_audio"]["clips"]:
        clip, _ = soundfile.read(folder / name, dtype="int16")
        samples[second * RATE :][: len(clip)] = clip
    soundfile.write(tmp_path / "long.flac", samples, RATE)
    expected = next(form for form in golden["long_form"] if form["condition_on_previous_text"] == bool(options))

    (result,) = llm.transcribe(tmp_path / "long.flac", **options)
    found = [{"seek": s.seek, "start": s.start, "end": s.end, "ids": s.tokens, "text": s.text} for s in result.segments]
    assert found == expected["segments"]
    assert (result.text, result.language, result.duration) == (expected["text"], expected["language"], 70)
    assert result.token_ids == [token for window in expected["windows"] for token in window["new_ids"]]
