"""The `accel` command.

Imports wait until they are needed: so `--help` does not wait for JAX, and Ctrl-C is taken cleanly from the start.
"""

import atexit
import gc
import os
import sys
from typing import TYPE_CHECKING

from accel.cli.interrupts import INTERRUPTED, exiting_on_interrupt
from accel.errors import AccelError

if TYPE_CHECKING:
    import typer

__all__ = ["BAD_INPUT", "INTERRUPTED", "build_app", "main"]

BAD_INPUT = 2
# Two names of one setting. CUDA does not start if both are set.
MEMORY_FRACTION_NAMES = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
# The rest is for what lives outside JAX's allocator: the context, cuBLAS, CUDA graphs and NCCL. 2.4 GB of a 24 GB card.
MEMORY_FRACTION = "0.9"


def build_app() -> "typer.Typer":
    from accel.cli.batch import batch
    from accel.cli.bench_generate import generate as bench_generate
    from accel.cli.bench_kernels import kernels
    from accel.cli.cache import cache
    from accel.cli.convert import convert
    from accel.cli.doctor import doctor
    from accel.cli.eval import PASS_THROUGH, evaluate
    from accel.cli.generate import generate
    from accel.cli.help import Command
    from accel.cli.inspect import inspect
    from accel.cli.run import run
    from accel.cli.score import score
    from accel.cli.transcribe import transcribe
    from accel.cli.version import version_flag

    app = _group("Batch inference for ONNX language models.")
    app.callback()(version_flag)
    for command in (generate, batch, transcribe, run):
        app.command(cls=Command, rich_help_panel="Run a model")(command)
    app.command(cls=Command, rich_help_panel="Measure")(score)
    app.command("eval", cls=Command, rich_help_panel="Measure", context_settings=PASS_THROUGH)(evaluate)
    for command in (inspect, convert, cache, doctor):
        app.command(cls=Command, rich_help_panel="Prepare and check")(command)

    bench = _group("Measure kernels or generation.")
    bench.command("generate", cls=Command)(bench_generate)
    bench.command("kernels", cls=Command)(kernels)
    app.add_typer(bench, name="bench", rich_help_panel="Measure")
    return app


def main() -> None:
    with exiting_on_interrupt():
        _claim_gpu_memory()
        _log_to_stderr()
        # Importing and tracing make many objects that stay. Scanning them over and over, and at exit, is slow.
        gc.set_threshold(50_000)
        atexit.register(_skip_last_collection)
        try:
            build_app()()
        except (AccelError, OSError) as error:
            print(f"accel: error: {error}", file=sys.stderr)
            sys.exit(BAD_INPUT)


def _group(summary: str) -> "typer.Typer":
    import typer

    from accel.cli.help import Group

    return typer.Typer(
        cls=Group,
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def _claim_gpu_memory() -> None:
    """Gives JAX more than its usual three quarters of a GPU, unless the user has chosen. The process is ours alone."""
    if not any(os.environ.get(name) for name in MEMORY_FRACTION_NAMES):
        os.environ[MEMORY_FRACTION_NAMES[0]] = MEMORY_FRACTION


def _skip_last_collection() -> None:
    """Exits sooner, except after Triton has run: its bindings would list every object left as a leak."""
    if "triton" not in sys.modules:
        gc.freeze()


def _log_to_stderr() -> None:
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("accel: %(message)s"))
    for name in ("accel", "accel_kernels"):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
