import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from accel.cli import options
from accel.cli.constraints import CONSTRAINT, structured_outputs
from accel.errors import RequestError

FEW = 8


@options.flag_groups(constraint=CONSTRAINT, sampling=options.SAMPLING, engine=options.LLM)
def generate(
    model: options.Model,
    prompts: Annotated[list[str], typer.Argument(help="One or more prompts.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message; implies --chat.")] = None,
    ids: Annotated[bool, typer.Option("--ids", help="Prompts and results are token ids, as in '5,17,3'.")] = False,
    lora: Annotated[str | None, typer.Option(help="A LoRA adapter: a PEFT folder or an .onnx_adapter file.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image for each prompt; implies --chat. May be repeated.")
    ] = None,
    as_json: options.Json = False,
    profile: options.Profile = None,
    *,
    constraint: dict[str, Any],
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Generate text for each prompt."""
    from accel import LLM, SamplingParams
    from accel.api.params import over_config
    from accel.jobs.adapters import read_flags
    from accel.media.images import open_image

    sampling |= structured_outputs(constraint)
    over_config(SamplingParams(), sampling)  # refuse a bad flag before loading anything
    chat = chat or system is not None or bool(image)
    if ids and chat:
        raise RequestError("--ids cannot be combined with --chat or --system, nor with --image")
    pictures = [{"type": "image_pil", "image_pil": open_image(path)} for path in image or ()]
    if "" in prompts:
        raise RequestError(f"prompt {prompts.index('')}: the prompt is empty")
    batch = [_token_ids(index, prompt) if ids else prompt for index, prompt in enumerate(prompts)]

    samples = len(prompts) * sampling.get("n", 1)
    if samples <= FEW and not engine.get("deterministic"):  # a short job compiles only the budgets that it needs
        engine.setdefault("max_num_seqs", 1 if samples == 1 else min(FEW, engine.get("max_num_batched_tokens", FEW)))
    adapters = read_flags([] if lora is None else [f"adapter={lora}"])
    llm, request = LLM(model, **adapters.engine_defaults | engine), adapters.requests.get("adapter")
    params = over_config(llm.get_default_sampling_params(), sampling)
    with options.profiling(profile):
        if chat:
            opening = [] if system is None else [{"role": "system", "content": system}]
            contents = [[*pictures, {"type": "text", "text": prompt}] if pictures else prompt for prompt in prompts]
            conversations = [[*opening, {"role": "user", "content": content}] for content in contents]
            results = llm.chat(conversations, params, lora_request=request)
        else:
            results = llm.generate(batch, params, lora_request=request)

    if as_json:
        typer.echo(json.dumps([dataclasses.asdict(result) for result in results], ensure_ascii=False))
    else:
        outputs = [output for result in results for output in result.outputs]
        lines = (",".join(map(str, output.token_ids)) if ids else output.text for output in outputs)
        typer.echo(("\n" if ids else "\n\n---\n\n").join(lines))
    if any(result.error for result in results):  # the log has the cause
        raise typer.Exit(1)


def _token_ids(index: int, text: str) -> list[int]:
    try:
        return [int(part) for part in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise RequestError(f"prompt {index}: --ids needs integers such as '5,17,3', not {text!r:.60}") from None
