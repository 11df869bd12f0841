import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import typer

from accel.cli import options
from accel.cli.constraints import CONSTRAINT, structured_outputs
from accel.cli.transcribe import SPEECH
from accel.errors import AccelError, RequestError, naming
from accel.jobs.streams import is_stream

log = logging.getLogger(__name__)

SOME_ROWS_FAILED, CRASHED = 1, 3
READING = options.READING | {
    "column": (str, "The field that holds the prompt, if not 'prompt' or 'messages'."),
    "template": (str, "Make the prompt from a row's fields, as in 'Summarize: {text}'."),
    "system": (str, "A system message for rows that have none; implies --chat."),
    "data_column": (list[str], "A field that is data, though it is named like a setting; may be repeated."),
    "media_column": (list[str], "A field of paths or data URLs, if not 'audio', 'image' or 'images'; may be repeated."),
    "query_column": (str, "Score each row's text against the query in this field."),
}
# For a speech or an embedding model. A row's own `prompt` is a field, and the other sampling flags are shared.
SETTINGS = {name: flag for name, flag in SPEECH.items() if name != "prompt" and name not in options.SAMPLING}
SETTINGS["dimensions"] = (int, "Keep only this many of an embedding's dimensions.")
INPUT_HELP = "Files, folders or globs of JSON Lines, JSON, CSV, TSV, Parquet or text; - is standard input."
OUTPUT_HELP = "A .csv, .tsv or .parquet table, or else JSON Lines; - is standard output."
LABEL_HELP = "Give each row the likeliest of these labels, with its confidence; repeat it for each."
LIMIT_HELP = "Run only the first N rows. Without it, the same command goes on from those."
LORA_HELP = "An adapter for the rows whose `model` is NAME; may be repeated."
FOLDER_HELP = "The folder of the audio and image files that rows name. No file outside it is read."
POOLER_HELP = 'For an encoder whose files state no pooling, as in {"pooling_type": "CLS"}.'
ENGINE = {name: flag for name, flag in options.LLM.items() if name != "allowed_local_media_path"}
SAMPLING = options.SAMPLING | {"seed": (int, "The job's seed, from which each row draws its own; 0 by default.")}
SAMPLING["thinking_token_budget"] = (int, "The most tokens that a thinking model may reason for.")
SAMPLING["bad_words"] = (list[str], "A word that no output may have; may be repeated.")


@options.flag_groups(reading=READING, constraint=CONSTRAINT, sampling=SAMPLING, settings=SETTINGS, engine=ENGINE)
def batch(
    model: options.Model,
    input: Annotated[list[str], typer.Argument(help=INPUT_HELP)],
    output: Annotated[str, typer.Option("--output", "-o", help=OUTPUT_HELP)],
    label: Annotated[list[str] | None, typer.Option(help=LABEL_HELP)] = None,
    expand: Annotated[bool, typer.Option("--expand", help="Give each field of a JSON result a column.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help=LIMIT_HELP)] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's message.")] = False,
    truncate: Annotated[bool, typer.Option("--truncate", help="Shorten a row's longest fields to fit.")] = False,
    retry_errors: Annotated[bool, typer.Option("--retry-errors", help="Run the rows that failed again.")] = False,
    data_parallel: Annotated[int | None, typer.Option(min=1, help="Engines to run, each on its own GPU.")] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run the engines on a Ray cluster.")] = False,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run only part I of N, counting from 0.")] = "0/1",
    lora: Annotated[list[str] | None, typer.Option(metavar="NAME=PATH", help=LORA_HELP)] = None,
    folder: Annotated[
        str | None, typer.Option("--media-folder", "--allowed-local-media-path", help=FOLDER_HELP)
    ] = None,
    pooler_config: Annotated[str | None, typer.Option(metavar="JSON", help=POOLER_HELP)] = None,
    *,
    reading: dict[str, Any],
    constraint: dict[str, Any],
    sampling: dict[str, Any],
    settings: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Run a file of requests. If it is stopped, the same command resumes it."""
    # Imported first: an extension module would turn the exception of a signal into an ImportError.
    from accel.jobs.job import Job, run_here, run_job
    from accel.jobs.parallel import run_in_processes
    from accel.jobs.ray_data import run_on_ray
    from accel.reader import parse_json

    with _stopping_cleanly(output):
        sampling |= structured_outputs(constraint)
        if folder:
            engine["allowed_local_media_path"] = folder
        if pooler_config is not None:
            with naming("--pooler-config"):
                engine["pooler_config"] = parse_json(pooler_config)
        switches: dict[str, Any] = {"chat": chat, "truncate": truncate, "retry_errors": retry_errors}
        switches |= {"lora": lora or (), "expand": expand, "limit": limit}
        switches["settings"] = settings | ({"label": label} if label else {})
        job = Job(model, input, output, shard=_shard(shard), sampling=sampling, engine=engine, **reading | switches)
        local = partial(run_in_processes, data_parallel) if data_parallel and data_parallel > 1 else run_here
        tally = run_job(job, partial(run_on_ray, data_parallel) if ray else local)
    if tally.failed:
        raise typer.Exit(SOME_ROWS_FAILED)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise RequestError(f"--shard is I/N with I from 0 to N-1, as in 0/4, not {text!r}")
    return int(match[1]), int(match[2])


@contextmanager
def _stopping_cleanly(output: str) -> Iterator[None]:
    """A signal unwinds the job as an exception does, which closes the output at the end of a line."""
    advice = "" if is_stream(output) else "; run the same command again to resume"
    caught: list[int] = []

    def stop(number: int, frame: Any) -> None:
        caught.append(number)
        raise KeyboardInterrupt

    def swallowed(event: Any) -> None:
        """Python drops an exception that is raised inside a finalizer, or JAX's hook on the garbage collector."""
        if event.exc_type is KeyboardInterrupt and caught:
            threading.Timer(0.05, os.kill, (os.getpid(), caught[0])).start()
        else:
            usual_hook(event)

    usual_hook, sys.unraisablehook = sys.unraisablehook, swallowed
    # One that is ignored stays so, as under nohup.
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {number: signal.signal(number, stop) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield
    except KeyboardInterrupt:
        log.warning("stopped%s", advice)
        os._exit(128 + (caught[0] if caught else signal.SIGINT))  # a normal exit would wait for the device
    except OSError as error:
        if isinstance(error, ChildProcessError) or str(error.filename).startswith((output, os.path.realpath(output))):
            raise OSError(f"{error}{advice}") from None
        raise
    except AccelError:
        raise
    except Exception:  # Python's own status for this would say that every row has a line
        log.exception("the job failed%s", advice)
        raise typer.Exit(CRASHED) from None
    finally:
        sys.unraisablehook = usual_hook
        for number, handler in before.items():
            signal.signal(number, handler)
