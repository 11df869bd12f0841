import json
from typing import Annotated, Any

import typer

from accel.cli import options


@options.flag_groups(engine=options.LLM)
def generate(
    model: options.Model,
    workload: Annotated[
        str, typer.Option(help="single, uniform, ragged, shared-prefix, labelling, or another of workloads.yaml.")
    ] = "uniform",
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs; the median is reported.")] = 3,
    as_json: options.Json = False,
    profile: options.Profile = None,
    *,
    engine: dict[str, Any],
) -> None:
    """Measure prefill, decode and end-to-end tokens per second, with compile time apart."""
    from accel.bench.generate import bench_generate

    report = bench_generate(model, workload, repeats, engine, profile)
    lines = (f"{key.replace('_', ' '):27}{_text(value)}" for key, value in report.items())
    typer.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return f"{value:,.2f}" if isinstance(value, float) else str(value)
