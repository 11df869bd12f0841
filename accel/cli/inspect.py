import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Annotated, Any

import typer

from accel.cli import options
from accel.options import EngineOptions

# What a user wants first: whether it runs and how, its memory, and how many tokens fit.
LEADING = (
    "package",
    "path",
    "reason",
    "missing_features",
    "workflow_path",
    "workflow_reason",
    "backend",
    "backend_reason",
    "device",
    "dtype",
    "memory",
    "cache_tokens",
    "max_model_len",
    "max_model_len_reason",
)


@options.flag_groups(source=options.SOURCE, engine=options.ENGINE)
def inspect(
    model: options.Model,
    verify: Annotated[bool, typer.Option("--verify", help="Compare with an uncached pass of the graph.")] = False,
    target: Annotated[str | None, typer.Option(help="h100: compile for that GPU, which need not be present.")] = None,
    as_json: options.Json = False,
    *,
    source: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Show whether a model runs, on which path and why, its memory, and how many tokens fit."""
    if target:
        os.environ["JAX_PLATFORMS"] = "cpu"  # or JAX's CUDA plugin would look for a device
    from accel.api import inspection, loading, machine
    from accel.bench.target import target_report
    from accel.convert import outline, shape_names

    machine.warn_of_unused_gpu()
    settings, is_shape = EngineOptions(**engine), model in shape_names() and not os.path.exists(model)
    with outline(model) if is_shape and not verify else nullcontext(model) as located:
        package = loading.open_model(located, **source)
        report = (
            target_report(package, settings, target)
            if target
            else inspection.inspect_package(package, settings, verify)
        )
    typer.echo(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    if verify and not report.get("verify", {}).get("passed"):
        raise typer.Exit(1)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    fates = defaultdict(list)
    for cell, fate in report.get("cells", {}).items():
        fates[fate].append(cell)
    cells = [
        f"{', '.join(names) if len(names) < 9 else f'{len(names)} cells'} ({fate})" for fate, names in fates.items()
    ]
    leading = {key: report[key] for key in LEADING if key in report}
    for key, value in (leading | report | {"cells": cells}).items():
        several = key in ("cells", "groups", "missing_features")
        for index, item in enumerate(value if several else [value]):
            if item not in ([], "") and (item or key != "speculation"):
                yield f"{'' if index else key.replace('_', ' '):23} {_text(item)}"


def _field(key: str, value: Any) -> str:
    text = f"{value / 2**20:,.1f} MiB" if key.endswith("_bytes") else _text(value)
    return f"{key.removesuffix('_bytes').replace('_', ' ')} {text}"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(_field(key, item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return f"{value:.3g}" if isinstance(value, float) else "none" if value is None else str(value)
