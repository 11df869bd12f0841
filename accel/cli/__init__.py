"""The `accel` command. Each command imports what it needs when it runs, so `--help` does not wait for JAX."""

import atexit
import gc
import logging
import os
import sys

import typer

from accel.cli.batch import batch
from accel.cli.bench_generate import generate as bench_generate
from accel.cli.bench_kernels import kernels
from accel.cli.convert import convert
from accel.cli.eval import PASS_THROUGH, evaluate
from accel.cli.generate import generate
from accel.cli.inspect import inspect
from accel.cli.run import run
from accel.cli.score import score
from accel.errors import AccelError

BAD_INPUT, INTERRUPTED = 2, 130


def build_app() -> typer.Typer:
    def group(summary: str) -> typer.Typer:
        plain = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
        return typer.Typer(help=summary, no_args_is_help=True, **plain)  # type: ignore[arg-type]

    app, bench = group("Batch inference for ONNX language models."), group("Measure kernels or generation.")
    for command in (generate, batch, score, run, inspect, convert):
        app.command()(command)
    app.command("eval", context_settings=PASS_THROUGH)(evaluate)
    bench.command("generate")(bench_generate)
    bench.command("kernels")(kernels)
    app.add_typer(bench, name="bench")
    return app


def main() -> None:
    # The process is ours alone, so JAX may have the whole GPU rather than its usual three quarters.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    # Importing and tracing make many objects that stay. Scanning them over and over, and at exit, is slow.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("accel: %(message)s"))
    for name in ("accel", "accel_kernels"):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).propagate = False
    try:
        build_app()()
    except (AccelError, OSError) as error:
        print(f"accel: error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except SystemExit as stop:
        if stop.code == INTERRUPTED:  # a normal exit would wait for the device to finish its call
            sys.stdout.flush()
            os._exit(INTERRUPTED)
        raise
