import json
import math
from typing import Annotated, Any

import typer

from accel.cli import options
from accel.errors import RequestError

INPUT = "JSON Lines of {context, continuation} or of {text}, or a plain text file; - is standard input."


@options.flag_groups(engine=options.LLM)
def score(
    model: options.Model,
    source: Annotated[str, typer.Argument(metavar="INPUT", help=INPUT)],
    against: Annotated[str | None, typer.Option(help="A reference model with the same vocabulary.")] = None,
    against_file: Annotated[str | None, typer.Option(help="As --file, for the reference model.")] = None,
    window: Annotated[int | None, typer.Option(min=1, help="Tokens seen at once; 2048 by default.")] = None,
    stride: Annotated[int | None, typer.Option(min=1, help="How far the window moves; by default, its length.")] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut the start of a context that is too long.")] = False,
    as_json: options.Json = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Log-likelihoods of continuations, perplexity of documents, or the distance to another model."""
    from accel import LLM
    from accel.evaluate.files import read_inputs
    from accel.evaluate.report import as_text, report

    inputs = read_inputs(source)
    if inputs.are_pairs and (window or stride):
        raise RequestError(f"--window and --stride are for documents, and {source} holds pairs")
    if against_file and against is None:
        raise RequestError("--against-file needs --against")
    reference = None
    if against is not None:
        engine["gpu_memory_utilization"] = engine.get("gpu_memory_utilization", 0.9) / 2  # for each of the two
        reference = LLM(against, file=against_file, **{k: v for k, v in engine.items() if k not in options.SOURCE})
    records = report(LLM(model, **engine), reference, inputs, window, stride, truncate)
    if as_json:
        for record in records:  # JSON has no infinity
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
            typer.echo(json.dumps(finite))
    else:
        typer.echo(as_text(records))
