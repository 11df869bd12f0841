from pathlib import Path
from typing import Annotated

import typer


def run(
    package: Annotated[str, typer.Argument(help="A package folder or a Hugging Face id.")],
    inputs: Annotated[
        Path | None, typer.Option(help="A JSON or .npz file of the workflow's inputs. Others take their defaults.")
    ] = None,
    file: Annotated[str | None, typer.Option(help="Which graph or subfolder, if there are several.")] = None,
    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit of a hub id.")] = None,
) -> None:
    """Run a package's workflow, and print its outputs and loop trips as JSON."""
    import accel
    from accel.workflow.files import outputs_as_json, read_inputs

    values = {} if inputs is None else read_inputs(inputs)
    outputs = accel.Workflow(package, file=file, revision=revision)(values)
    typer.echo(outputs_as_json(outputs))
    if outputs.errors:
        raise typer.Exit(1)
