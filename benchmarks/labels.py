"""Times `llm.label` against generation under a `choice` constraint, on the same rows.

    python benchmarks/labels.py [--rows 1000] [--parts 4]

The rows are seeded support messages under an instruction. They run in parts, the two methods taking turns to go
first, since a shared machine's speed drifts. Results go to benchmarks/results/labels.json.
"""

from __future__ import annotations

import argparse
import json
import random
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from usage_reports import switch_off_for_benchmarks

from accel import LLM, SamplingParams, StructuredOutputsParams
from accel.bench.generate import hardware

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = ["Billing", "Delivery", "Refund", "Technical", "Other"]
INSTRUCTION = (
    "You sort messages that customers send to a small online shop. "
    "Read the message with care, and name the team that should answer it. "
    f"The teams are {', '.join(LABELS)}. Reply with the name of one team and nothing else."
)
# Generation shares whole pages only, and labels every token. On a CPU the first of these just fills a page.
INSTRUCTIONS = {
    "ends_with_a_page": INSTRUCTION,
    "ends_within_a_page": f"{INSTRUCTION} If several teams could answer, name the one that fits the message best.",
}
OPENINGS = ["Hello,", "Hi there,", "Good morning.", "Please help:", "To whom it may concern,", "Quick question:"]
THINGS = ["kettle", "desk lamp", "pair of boots", "phone case", "garden chair", "coffee grinder", "rain jacket"]
TROUBLES = [
    "I was charged twice for the {}.",
    "my {} has still not arrived after two weeks.",
    "I sent the {} back and want my money.",
    "your app crashes whenever I look at the {}.",
    "do you sell the {} in any other colour?",
]

Conversation = list[dict[str, str]]


def draw_rows(count: int, instruction: str) -> list[Conversation]:
    """Each message begins with its own number, so that only the instruction can be shared."""
    rng = random.Random(0)
    rows = []
    for number in rng.sample(range(10_000, 100_000), count):
        text = f"Order {number}. {rng.choice(OPENINGS)} {rng.choice(TROUBLES).format(rng.choice(THINGS))}"
        rows.append([{"role": "system", "content": instruction}, {"role": "user", "content": text}])
    return rows


def methods(llm: LLM) -> dict[str, Callable[[list[Conversation]], list[Any]]]:
    choice = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=LABELS))
    return {
        "label": lambda rows: [result.label for result in llm.label(rows, LABELS, use_tqdm=False)],
        "choice": lambda rows: [result.outputs[0].text for result in llm.chat(rows, choice, use_tqdm=False)],
    }


def measure(llm: LLM, rows: list[Conversation], parts: int) -> dict[str, Any]:
    runs = methods(llm)
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    answers: dict[str, list[Any]] = {name: [] for name in runs}
    tokens = dict.fromkeys(runs, 0)
    for run in runs.values():  # compiles
        run(rows[:4])
    for part in range(parts):
        for name in sorted(runs, reverse=part % 2 == 0):
            llm.reset_prefix_cache()
            began = time.perf_counter()
            answers[name] += runs[name](rows[part::parts])
            seconds[name].append(time.perf_counter() - began)
            tokens[name] += llm.stats.live_rows
    ratios = [own / other for own, other in zip(seconds["label"], seconds["choice"], strict=True)]
    return {
        **{name: {"seconds": round(sum(seconds[name]), 2), "tokens_computed": tokens[name]} for name in runs},
        "label_over_choice": round(sum(seconds["label"]) / sum(seconds["choice"]), 3),
        "label_over_choice_by_part": [round(ratio, 3) for ratio in ratios],
        "same_answer": sum(own == other for own, other in zip(answers["label"], answers["choice"], strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--parts", type=int, default=4)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "labels.json")
    arguments = parser.parse_args()
    llm = LLM(arguments.model)
    report: dict[str, Any] = {
        "model": arguments.model,
        "hardware": hardware(),
        "jax": version("jax"),
        "rows": arguments.rows,
        "labels": {label: len(llm.get_tokenizer().encode(label, False)) for label in LABELS},  # with their tokens
    }
    for name, instruction in INSTRUCTIONS.items():
        report[name] = measure(llm, draw_rows(arguments.rows, instruction), arguments.parts)
    text = json.dumps(report, indent=2)
    arguments.output.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main()
