"""`llm.transcribe` on the tiny Whisper exports: the goldens, long audio in a batch, and what is refused."""

import json
import shutil
import zlib
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from accel import LLM, AccelError, RequestError, SamplingParams
from accel.api.transcription.stream import TranscribeOptions, Transcription, stream_transcriptions
from accel.api.transcription.windows import Transcriber
from accel.engine import Update
from accel.media.audio import open_audio
from accel.media.mel import MelSettings
from tests.conftest import TINY_OPTIONS

RATE = 16_000
END, START, SPANISH, TRANSCRIBE, NO_TIMESTAMPS = 320, 321, 325, 331, 335


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "encoders" / "whisper-optimum"


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **TINY_OPTIONS)


@pytest.fixture(scope="module")
def clips(shared):
    return [shared / "encoders" / "media" / name for name in ("weather.wav", "train.wav", "spanish.flac")]


def noise(seconds):
    return np.random.default_rng(seconds).uniform(-0.3, 0.3, seconds * RATE).astype(np.float32), RATE


def check_goldens(llm, folder):
    golden = json.loads((folder / "expected.json").read_text())
    items = []
    for case in golden["cases"]:
        earlier = case["prompt_ids"][1 : case["prompt_ids"].index(START)]
        options = TranscribeOptions(timestamps=case["timestamps"], max_tokens=golden["max_new_tokens"], prompt=earlier)
        items.append((folder / case["audio"], options))
    results = sorted(stream_transcriptions(llm.runtime, items), key=lambda result: int(result.request_id))
    for result, case in zip(results, golden["cases"], strict=True):
        assert (result.error, result.language, result.token_ids) == (None, case["language"], case["new_ids"])
        if case["prompt_ids"][0] == START:  # the golden is that of the start token alone
            assert result.segments[0].no_speech_prob == pytest.approx(case["no_speech_prob"], rel=1e-2)
    assert llm.transcribe(items[0][0], max_tokens=golden["max_new_tokens"]) == results[:1]


def test_a_mixed_batch_gives_the_goldens(llm, folder):
    check_goldens(llm, folder)


def test_a_path_its_bytes_and_its_samples_give_one_result(llm, clips):
    path = clips[0]
    results = llm.transcribe([str(path), path.read_bytes(), soundfile.read(path, dtype="int16")], max_tokens=8)
    results += llm.transcribe(soundfile.read(path), "English", max_tokens=8)
    assert [result.request_id for result in results] == ["0", "1", "2", "0"]
    assert len({(result.text, tuple(result.token_ids), result.duration) for result in results}) == 1
    assert results[0].duration == soundfile.info(path).duration
    assert [(segment.start, segment.end) for segment in results[0].segments] == [(0, 4.6)]
    assert llm.transcribe([]) == []


def test_long_and_short_audio_in_a_batch_give_what_each_gives_alone(llm, clips):
    audios = [noise(70), *clips, noise(31), noise(30), noise(45), *clips, noise(62)]
    options = {"max_tokens": 12, "condition_on_previous_text": True, "temperature": (0, 0.4), "seed": 3}
    options["logprob_threshold"] = 0  # which every window fails
    together = llm.transcribe(audios, **options)
    assert llm.stats.busy_slots > 2 * llm.stats.steps
    for audio, result in zip(audios, together, strict=True):
        (alone,) = llm.transcribe(audio, **options)
        assert (result.error, result.token_ids) == (None, alone.token_ids)
    assert len({segment.seek for segment in together[0].segments}) >= 3
    assert {segment.temperature for segment in together[0].segments} == {0.4}
    assert llm.transcribe(audios[0], **options | {"seed": 4})[0].token_ids != together[0].token_ids


def test_a_stream_reads_a_bounded_way_ahead_and_goes_on_after_bad_audio(llm, clips):
    options, read = TranscribeOptions(max_tokens=2), []

    def source():
        for index in range(40):
            read.append(index)
            yield {5: b"not audio", 6: ([np.nan], RATE)}.get(index, clips[index % 3]), options

    errors = {}
    for done, result in enumerate(stream_transcriptions(llm.runtime, source())):
        assert len(read) - done <= 4 * TINY_OPTIONS["max_num_seqs"]
        errors[int(result.request_id)] = result.error
    assert sorted(errors) == list(range(40))
    assert sorted(index for index, error in errors.items() if error) == [5, 6]


def test_a_later_call_ends_a_stream_and_is_itself_unharmed(llm, clips):
    expected = llm.transcribe(clips[1], max_tokens=4)
    stream = stream_transcriptions(llm.runtime, [(clips[0], TranscribeOptions(max_tokens=n)) for n in range(1, 20)])
    next(stream)
    assert llm.transcribe(clips[1], max_tokens=4) == expected
    with pytest.raises(RequestError, match="ended by a later call"):
        list(stream)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "klingon"}, "no language 'klingon'; it has de, en, es"),
        ({"task": "sing"}, "task must be"),
        ({"timestamps": "word"}, "timestamps must be true or false"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"temperature": []}, "temperature must be"),
        ({"temperature": (0, -1)}, "temperature must be"),
        ({"prompt": [10**6]}, "outside the vocabulary"),
        ({"beam_size": 5}, "no option beam_size"),
    ],
)
def test_a_bad_option_is_refused(llm, clips, options, message):
    with pytest.raises(AccelError, match=message):
        llm.transcribe(clips[0], **options)


def test_bad_audio_and_a_model_of_text_are_refused(llm, tiny_llm, clips):
    with clips[0].open("rb") as file, pytest.raises(RequestError, match=r"audio 0: it must be a path.* BufferedReader"):
        llm.transcribe(file)
    with pytest.raises(RequestError, match="audio 1: it is damaged or cut short"):
        llm.transcribe([clips[0], clips[2].read_bytes()[:20_000]])
    with pytest.raises(RequestError, match="cannot transcribe"):
        tiny_llm.transcribe(clips[0])


@pytest.mark.slow
def test_an_english_only_model_opens_with_no_language_or_task(folder, clips, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "english", copy_function=shutil.copyfile)
    config = json.loads((copy / "generation_config.json").read_text())
    (copy / "generation_config.json").write_text(json.dumps(config | {"is_multilingual": False}))
    llm = LLM(copy, **TINY_OPTIONS)
    prompt = {"prompt_token_ids": [START, NO_TIMESTAMPS], "multi_modal_data": {"audio": soundfile.read(clips[0])}}
    expected = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].token_ids
    (result,) = llm.transcribe(clips[0], max_tokens=8)
    assert (result.language, result.token_ids) == ("en", expected)
    assert len({segment.seek for segment in llm.transcribe(noise(40), "en", max_tokens=8)[0].segments}) > 1
    for options, message in (({"language": "es"}, "it has en$"), ({"task": "translate"}, "cannot translate")):
        with pytest.raises(RequestError, match=message):
            llm.transcribe(clips[0], **options)


def at(seconds):
    return NO_TIMESTAMPS + 1 + round(seconds * 50)


def scripted(llm, seconds, windows, **options):
    """Transcribes as if the model wrote `windows`: (tokens, log-probability, no-speech). -> result, prompts."""
    audio, result = open_audio(noise(seconds)), Transcription("0")
    transcriber = Transcriber(llm.runtime, MelSettings(), audio, TranscribeOptions(timestamps=True, **options), result)
    prompts, done = [], []
    for tokens, logprob, no_speech in windows:
        request = transcriber.next_request()
        prompts.append(request.prompt[1 : request.prompt.tolist().index(START)].tolist())
        logprobs = np.array([[-9, np.log(no_speech)]] * 2 + [[logprob, 0]] * len(tokens))
        transcriber.add(
            Update(request, np.array([SPANISH, TRANSCRIBE, *tokens]), SimpleNamespace(logprobs=logprobs), 1)
        )
        done.append(transcriber.finish_window())
    assert done == [False] * (len(windows) - 1) + [True]
    return transcriber.close(), prompts


def times(result):
    return [(segment.seek, segment.start, segment.end) for segment in result.segments]


@pytest.mark.parametrize("conditioned", [False, True])
def test_an_unfinished_segment_is_heard_again(llm, conditioned):
    first, second = [at(0), 70, at(12.5)], [at(1), 72, at(3), at(3), 73, at(29)]
    windows = [([*first, at(20), 71, END], -0.5, 0.25), ([*second, END], -0.1, 0.1), ([at(0), 74, END], -0.1, 0.1)]
    result, prompts = scripted(llm, 50, windows, prompt=[60], language="es", condition_on_previous_text=conditioned)
    assert times(result) == [(0, 0, 12.5), (1250, 13.5, 15.5), (1250, 15.5, 41.5), (4250, 42.5, 50)]
    assert prompts == ([[60], [60, *first], [60, *first, *second]] if conditioned else [[60], [], []])
    decode = llm.get_tokenizer().decode
    assert (result.language, result.text) == ("es", decode([70, 72, 73, 74]))
    heard = decode([70, 71]).encode()
    assert asdict(result.segments[0]) == {
        "id": 0,
        "seek": 0,
        "start": 0,
        "end": 12.5,
        "text": decode([70]),
        "tokens": first,
        "temperature": 0,
        "avg_logprob": -0.5,
        "compression_ratio": len(heard) / len(zlib.compress(heard)),
        "no_speech_prob": 0.25,
    }


def test_a_clip_goes_on_if_the_model_stops_early_and_not_if_max_tokens_stops_it(llm):
    early = [at(0), 70, at(10), at(10), 71]
    result, _ = scripted(llm, 25, [([*early, END], -0.1, 0.1), ([at(0), 72, at(9), END], -0.1, 0.1)])
    assert times(result) == [(0, 0, 10), (1000, 10, 19)]
    result, _ = scripted(llm, 25, [(early, -0.1, 0.1)], max_tokens=5)
    assert times(result) == [(0, 0, 10), (0, 10, 25)]


def test_a_window_that_fails_is_tried_again_and_silence_is_skipped(llm):
    good, looping = [at(0), 70, at(5), END], [at(0), *[71] * 60, at(5), END]
    windows = [
        *[(looping, -0.1, 0.1), (good, -0.9, 0.9)],  # sure enough, so it is not silence
        (good, -1.1, 0.7),
        *[(good, -1.1, 0.5)] * 3,
        (good, -0.1, 0.1),
    ]
    options = {"temperature": (0, 0.4, 0.8), "no_speech_threshold": 0.6, "condition_on_previous_text": True}
    result, prompts = scripted(llm, 100, windows, **options)
    assert [(segment.seek, segment.temperature) for segment in result.segments] == [(0, 0.4), (6000, 0.8), (9000, 0)]
    assert prompts == [[], [], *[good[:-1]] * 4, []]
    assert result.token_ids == good * 3
    assert len(scripted(llm, 40, [(looping, -5, 0.99)] * 2)[0].segments) == 2  # by default, neither happens


def test_a_prompt_stays_text_and_keeps_its_end(llm):
    window = [([at(0), 70, END], -0.1, 0.1)]
    _, (ids,) = scripted(llm, 1, window, language="es", prompt="a <|endoftext|><|0.00|>")
    assert (max(ids) < END, llm.get_tokenizer().decode(ids)) == (True, " a <|endoftext|><|0.00|>")
    _, (ids,) = scripted(llm, 1, window, language="es", prompt=list(range(300)))
    assert ids == list(range(300))[-(llm.max_model_len // 2 - 1) :]
