import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from accel.cli import options
from accel.cli.generate import FEW
from accel.errors import RequestError

log = logging.getLogger(__name__)

SOME_FAILED, ALL_FAILED = 1, 2
OUTPUT = "A file, or a folder for one file each; - is standard output."
FORMAT = "txt, json, jsonl, srt or vtt; by default told from the output's suffix, or txt."
SPEECH = {
    "language": (str, "A code such as 'es', or an English name; detected by default."),
    "task": (str, "transcribe, or translate into English."),
    "timestamps": (bool, "Split a clip into timed segments. Subtitles and longer audio always are."),
    "max_tokens": (int, "New tokens for each window."),
    "prompt": (str, "Text that came before the audio, to guide spelling and style."),
    "condition_on_previous_text": (bool, "Prompt each window with the text before it."),
    "temperature": (list[float], "0, the default, is greedy. If repeated, the next is tried when a window fails."),
    "seed": (int, "Seed of the sampler."),
    "compression_ratio_threshold": (float, "A window fails if zlib shrinks its text more than this; 2.4 by default."),
    "logprob_threshold": (float, "A window fails if its mean log-probability is under this; -1 by default."),
    "no_speech_threshold": (float, "Skip a window under that threshold if no speech is likelier than this, as 0.6."),
}


@options.flag_groups(speech=SPEECH, engine=options.LLM)
def transcribe(
    model: options.Model,
    files: Annotated[list[str], typer.Argument(help="WAV, FLAC, MP3 or Ogg files; - is standard input.")],
    output: Annotated[str, typer.Option("--output", "-o", help=OUTPUT)] = "-",
    format: Annotated[str | None, typer.Option(help=FORMAT)] = None,
    as_json: options.Json = False,
    *,
    speech: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Turn speech into text, JSON or subtitles."""
    from accel import LLM
    from accel.api.progress import progress_bar
    from accel.api.transcription.files import SUBTITLES, plan_output
    from accel.api.transcription.stream import TranscribeOptions, Transcription, check_options, stream_transcriptions
    from accel.media.audio import open_audio

    if as_json and format not in (None, "json"):
        raise RequestError(f"--json cannot be combined with --format {format}")
    destination = plan_output(files, output, "json" if as_json else format)
    if destination.format in SUBTITLES and not speech.setdefault("timestamps", True):
        raise RequestError(f"{destination.format} needs timestamps; leave out --no-timestamps")
    settings = TranscribeOptions(**speech)
    audios = [open_audio(sys.stdin.buffer.read(), "standard input") if file == "-" else file for file in files]
    if len(audios) == 1:
        open_audio(audios[0])  # refuse it before loading anything

    if len(files) <= FEW and not engine.get("deterministic"):  # a short job compiles only the budgets that it needs
        engine.setdefault("max_num_seqs", 1 if len(files) == 1 else min(FEW, engine.get("max_num_batched_tokens", FEW)))
    runtime = LLM(model, **engine).runtime
    check_options(runtime, settings)
    failures = []

    def reported(results: Iterable[Transcription]) -> Iterator[Transcription]:
        bar_is_in_the_way = destination.path is None and sys.stdout.isatty()
        with progress_bar(runtime.engine, len(files), not bar_is_in_the_way) as advance:
            for result in results:
                if result.error is not None:
                    failures.append(result.request_id)
                    log.error("error: %s", result.error)
                advance(1)
                yield result

    destination.write(reported(stream_transcriptions(runtime, ((audio, settings) for audio in audios))))
    if failures:
        raise typer.Exit(ALL_FAILED if len(failures) == len(files) else SOME_FAILED)
