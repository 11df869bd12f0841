"""Flags that several commands share. A command takes a whole group as one dict of the flags that were given."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from accel.options import engine_flags

Model = Annotated[str, typer.Argument(help="A package folder, an .onnx file, a checkpoint or a Hugging Face id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Profile = Annotated[
    Path | None, typer.Option(help="Write a JAX trace to this folder, and print the device's time by stage.")
]

SOURCE = {
    "file": (str, "The graph or subfolder to use, where the model has several."),
    "revision": (str, "Branch, tag or commit of a hub id."),
}
READING = {
    "format": (str, "jsonl, json, csv, tsv, parquet or text; by default told from the name and content."),
    "encoding": (str, "Of an input that is not UTF-8, UTF-16 or UTF-32, such as cp1252."),
}
ENGINE = engine_flags()
LLM = SOURCE | {"tokenizer": (str, "A tokenizer to use in place of the model's own.")} | ENGINE
SAMPLING = {
    "max_tokens": (int, "New tokens for each prompt; 256 by default."),
    "temperature": (float, "0 is greedy. Sampling flags default to the model's generation config."),
    "top_k": (int, "Sample from this many of the likeliest tokens."),
    "top_p": (float, "Sample from the likeliest tokens that make up this share."),
    "min_p": (float, "Drop tokens less likely than this share of the likeliest."),
    "seed": (int, "Seed of the sampler."),
    "n": (int, "Samples for each prompt."),
    "repetition_penalty": (float, "Above 1, discourages tokens of the prompt and the output."),
    "presence_penalty": (float, "Discourages tokens that the output has."),
    "frequency_penalty": (float, "Discourages tokens by how often the output has them."),
    "min_tokens": (int, "Do not stop before this many tokens."),
    "stop": (list[str], "A string that ends the output; may be repeated."),
    "stop_token_ids": (list[int], "A token id that ends the output; may be repeated."),
    "ignore_eos": (bool, "Go on past the end-of-sequence token."),
    "logprobs": (int, "Report log-probabilities, with this many alternatives."),
}

# Headings of `--help`. An engine's flag is listed by its name, and any other by its group.
ENGINE_TOPICS = {
    "Model": ("file", "revision", "tokenizer"),
    "Device and precision": ("backend", "dtype", "kv_cache_dtype", "activation_dtype", "tensor_parallel_size"),
    "Memory and batch size": (
        *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"),
        *("page_size", "num_pages", "num_saved_states", "num_memory_pages"),
    ),
    "Adapters": ("enable_lora", "max_loras", "max_lora_rank"),
    "Images": ("allowed_local_media_path", "limit_mm_per_prompt", "mm_processor_kwargs"),
}
GROUP_TOPICS = {"reading": "Input", "constraint": "Constraints", "settings": "Speech and embeddings"}


def flag_groups(**groups: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replaces each named parameter of a command by the flags of its group."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            for parameter, group in groups.items():
                given = {name: values.pop(name) for name in group}
                values[parameter] = {name: value for name, value in given.items() if value not in (None, [])}
            command(**values)

        own = [value for name, value in inspect.signature(command).parameters.items() if name not in groups]
        flags = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, typer.Option(help=text, rich_help_panel=_topic(parameter, name))],
            )
            for parameter, group in groups.items()
            for name, (kind, text) in group.items()
        ]
        with_flags.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
        return with_flags

    return decorate


def _topic(group: str, flag: str) -> str:
    by_group = GROUP_TOPICS.get(group, group.capitalize())
    return next((topic for topic, flags in ENGINE_TOPICS.items() if flag in flags), by_group)


def profiling(folder: Path | None) -> AbstractContextManager[None]:
    from accel.bench.profile import profiled

    return nullcontext() if folder is None else profiled(folder)
