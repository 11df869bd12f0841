import json
import math
from typing import Annotated, Any

import typer

from accel.cli import options
from accel.errors import RequestError

INPUT = "Rows of context and continuation or of text, as for `accel batch`, or plain text; - is standard input."

READING = options.READING | {
    "column": (list[str], "The field that holds a document; given twice, a context and its continuation.")
}


@options.flag_groups(reading=READING, engine=options.LLM)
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
    reading: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Log-likelihoods of continuations, perplexity of documents, or the distance to another model."""
    from accel import LLM
    from accel.evaluate.fields import with_columns, with_fields
    from accel.evaluate.files import read_inputs
    from accel.evaluate.report import as_text, report

    inputs = read_inputs(source, reading.get("format"), reading.get("encoding"), reading.get("column", ()))
    if inputs.are_pairs and (window or stride):
        raise RequestError(f"--window and --stride are for documents, and {source} holds pairs")
    if against_file and against is None:
        raise RequestError("--against-file needs --against")
    reference = None
    if against is not None:
        engine["gpu_memory_utilization"] = engine.get("gpu_memory_utilization", 0.9) / 2  # for each of the two
        reference = LLM(against, file=against_file, **{k: v for k, v in engine.items() if k not in options.SOURCE})
    records = report(LLM(model, **engine), reference, inputs, window, stride, truncate)
    keeps_fields = reference is None  # a comparison has totals only
    if as_json:
        for record in with_fields(records, inputs) if keeps_fields else records:
            typer.echo(json.dumps(_finite(record)))
    elif keeps_fields and inputs.are_pairs:
        typer.echo(with_columns(as_text(records), inputs))
    else:
        typer.echo(as_text(records))
    if any("error" in record for record in records):  # the log has the cause
        raise typer.Exit(1)


def _finite(value: Any) -> Any:
    """`value` with null for infinity and NaN, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
