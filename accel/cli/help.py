"""Help pages: commands and flags under their topics, then an example."""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

SUMMARY_LENGTH = 200  # enough that no first sentence is cut
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {
    "accel": [f'accel generate {MODEL} "Name a colour." --chat', "accel batch --help"],
    "generate": [
        f'accel generate {MODEL} "Name a colour." --chat',
        'accel generate MODEL "Is the sky blue?" --chat --choice Yes --choice No',
    ],
    "batch": [
        'accel batch MODEL reviews.csv -o results.jsonl --chat --template "Summarize: {text}"',
        'accel batch MODEL reviews.csv -o labelled.csv --chat --template "Tone of: {text}" --label good --label bad',
    ],
    "transcribe": ["accel transcribe openai/whisper-tiny talk.mp3 -o talk.srt"],
    "run": ["accel run my-package --inputs inputs.json"],
    "score": ["accel score MODEL book.txt", "accel score MODEL book.txt --against REFERENCE"],
    "eval": ["accel eval MODEL --tasks arc_easy --num_fewshot 5"],
    "inspect": ["accel inspect MODEL --verify"],
    "convert": [f"accel convert {MODEL} smollm2"],
    "cache": ["accel cache --clear"],
    "doctor": ["accel doctor", "accel doctor kernels quantized"],
    "bench": ["accel bench generate MODEL", "accel bench kernels"],
    "bench generate": ["accel bench generate MODEL --workload shared-prefix --repeats 5"],
    "bench kernels": ["accel bench kernels --shape decode -o decode.json"],
}

Row = tuple[str, tuple[str, str]]  # a topic, and an entry with its description


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_topics(formatter, _parameters(self, ctx))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(ctx, formatter)


class Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = [
            (_topic(x, "Commands"), (name, x.get_short_help_str(SUMMARY_LENGTH))) for name, x in self.commands.items()
        ]
        _write_topics(formatter, rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(ctx, formatter)


def _topic(entry: Any, default: str) -> str:
    topic = getattr(entry, "rich_help_panel", None)
    return topic if isinstance(topic, str) else default


def _parameters(command: Command, ctx: Any) -> Iterable[Row]:
    for parameter in command.get_params(ctx):
        if record := parameter.get_help_record(ctx):
            yield _topic(parameter, "Arguments" if parameter.param_type_name == "argument" else "Options"), record


def _write_topics(formatter: Any, rows: Iterable[Row]) -> None:
    topics: dict[str, list[tuple[str, str]]] = {}
    for topic, entry in rows:
        topics.setdefault(topic, []).append(entry)
    for topic, entries in topics.items():
        with formatter.section(topic):
            formatter.write_dl(entries)


def _write_examples(ctx: Any, formatter: Any) -> None:
    """Each stays on one line, so that it can be pasted."""
    words: list[str] = []
    while ctx.parent is not None:
        words.insert(0, ctx.info_name)
        ctx = ctx.parent
    examples = EXAMPLES[" ".join(words) or "accel"]
    with formatter.section("Examples" if len(examples) > 1 else "Example"):
        formatter.write("".join(f"  {line}\n" for line in examples))
