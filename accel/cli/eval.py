from typing import Annotated, Any

import typer

from accel.cli import options

PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


@options.flag_groups(engine=options.LLM)
def evaluate(
    context: typer.Context,
    model: options.Model,
    max_length: Annotated[int | None, typer.Option(min=1, help="Longer inputs lose their start.")] = None,
    add_bos_token: Annotated[bool | None, typer.Option(help="By default, as the tokenizer has it.")] = None,
    *,
    engine: dict[str, Any],
) -> None:
    """Run lm-evaluation-harness. Its own flags (--tasks, --num_fewshot, --limit, --output_path...) follow MODEL."""
    from accel.evaluate.command import run_harness

    given = {"pretrained": model, "max_length": max_length, "add_bos_token": add_bos_token, **engine}
    run_harness({name: value for name, value in given.items() if value is not None}, context.args)
