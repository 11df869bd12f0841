from pathlib import Path
from typing import Annotated

import typer


def convert(
    source: Annotated[
        str,
        typer.Argument(
            help="A safetensors checkpoint (folder or hub id), or for random weights a config .json file or a shape "
            "such as tiny, qwen2.5-0.5b or llama-3.1-8b."
        ),
    ],
    out: Annotated[Path, typer.Argument(help="The folder to write. It must be new or empty.")],
    dtype: Annotated[
        str, typer.Option(help="auto (a float32 graph, weights as they are stored), float32, float16 or bfloat16.")
    ] = "auto",
    seed: Annotated[int, typer.Option(help="Seed of the random weights.")] = 0,
    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit of a hub id.")] = None,
) -> None:
    """Convert a checkpoint, such as Llama, Qwen, Whisper, T5, BERT or SmolVLM, or a model shape, to an ONNX package."""
    from accel import convert as converter

    typer.echo(converter.convert(source, out, dtype=dtype, seed=seed, revision=revision))
