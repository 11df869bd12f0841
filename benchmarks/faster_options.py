"""What the options that trade for speed gain, as ratios to accel without them, and what int8 activations cost.

    python benchmarks/faster_options.py [speculation] [draft] [int8]

Results are merged into benchmarks/results/faster-options.json, under the machine's name.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from compare import HERE, model_for
from overheads import MODEL, compiled, in_turn
from usage_reports import switch_off_for_benchmarks

from accel import SamplingParams
from accel.bench.generate import hardware, timed_run
from accel.bench.workloads import Workload, draw_workload
from accel.package import locate
from accel_kernels.backend import on_cpu

NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CODE = '''def summarise(path, limit):
    """Returns the commonest words of a file, with their counts."""
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    ranked = sorted(counts.items(), key=lambda pair: pair[1], reverse=True)
    return ranked[:limit]
'''
MINUTES = (
    "The committee met on 14 March to reveiw the budget for the coming year. Members agreed that the libary should "
    "stay open on Sundays, and that the swiming pool needs a new roof before winter. The treasurer reported that "
    "income from parking rose by four percent, while the cost of street lighting fell. The next meeting will be held "
    "in the town hall on 11 April, and residents are welcome to atend."
)
REQUESTS = {
    "proofread": f"Correct the spelling in this text, and change nothing else.\n\n{MINUTES}",
    "quote": f"{MINUTES}\n\nQuote the sentences above that mention money or dates.",
    "edit": f"Rename the function to top_words, and change nothing else.\n\n```python\n{CODE}```",
    "question": "Why is the sky blue? Explain it at length.",
}
GREEDY = SamplingParams(temperature=0, max_tokens=112)
PERPLEXITY_TOKENS = 1024  # of each of three chapters of Python's manual


def speculation() -> dict[str, Any]:
    return beside_plain(locate(MODEL).folder, NGRAM)


def draft() -> dict[str, Any]:
    return beside_plain(locate(LARGER_MODEL).folder, {"model": MODEL, "num_speculative_tokens": 3})


def beside_plain(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """A full batch, and single greedy requests, with and without speculation."""
    llms = {"plain": compiled(folder), "speculative": compiled(folder, speculative_config=config)}
    workloads = [draw_workload("uniform", 49_152, on_cpu())]
    for name, text in REQUESTS.items():
        (result,) = llms["plain"].chat([{"role": "user", "content": text}], GREEDY, use_tqdm=False)
        length = len(result.outputs[0].token_ids)
        workloads.append(Workload(name, [list(result.prompt_token_ids)], [length], 0.0, False, 0))

    results = {}
    for workload in workloads:
        plain, guessed = (timed_run(llm, workload, workload.output_lengths)[1] for llm in llms.values())
        stats = llms["speculative"].stats
        results[workload.name] = {"same_tokens": plain == guessed, "guessed": stats.guessed_tokens}
        results[workload.name] |= {"accepted": stats.accepted_tokens}
        results[workload.name] |= in_turn(llms, workload, 3 if len(workload.prompts) > 1 else 7)
    return results


def int8() -> dict[str, Any]:
    """Perplexities of one 4-bit export, whose `accuracy_level` makes onnxruntime round its activations."""
    export = model_for("accel", locate(MODEL).folder, "int4")
    llms = {"accel, float32": compiled(export), "accel, int8": compiled(export, activation_dtype="int8")}
    encode = llms["accel, int8"].get_tokenizer().encode
    texts = [encode(" ".join(topics[name].split()))[:PERPLEXITY_TOKENS] for name in ("objects", "naming", "compound")]
    logprobs = {
        name: [x for scored in llm.score([(ids[:1], ids[1:]) for ids in texts]) for x in scored.token_logprobs]
        for name, llm in llms.items()
    }
    logprobs["onnxruntime, int8"] = [x for ids in texts for x in onnxruntime_logprobs(export, ids)]
    return {name: cost(np.array(values), np.array(logprobs["accel, float32"])) for name, values in logprobs.items()}


def cost(logprobs: np.ndarray, exact: np.ndarray) -> dict[str, float]:
    """Rounding moves each token's log-probability either way, so a perplexity comes with its standard error."""
    perplexity, moved = np.exp(-logprobs.mean()), logprobs - exact
    error, change = perplexity * moved.std() / len(moved) ** 0.5, np.sqrt(np.square(moved).mean())
    figures = {"perplexity": perplexity, "standard_error": error, "rms_change": change}
    return {name: round(float(value), 4) for name, value in figures.items()}


def onnxruntime_logprobs(export: Path, ids: list[int]) -> list[float]:
    import onnxruntime

    session = onnxruntime.InferenceSession(export / "model.onnx")
    decoder = json.loads((export / "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    given = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    (logits,) = session.run(["logits"], {port.name: given.get(port.name, empty) for port in session.get_inputs()})
    return [
        row[token] - np.logaddexp.reduce(row.astype(np.float64)) for row, token in zip(logits[0], ids[1:], strict=False)
    ]


def main() -> None:
    parts = {"speculation": speculation, "draft": draft, "int8": int8}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    chosen = parser.parse_args().parts or list(parts)
    if set(chosen) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}")

    output = HERE / "results" / "faster-options.json"
    report = json.loads(output.read_text()) if output.exists() else {}
    for name in chosen:
        results = report.setdefault(hardware(), {})[name] = parts[name]()
        print(name, json.dumps(results), flush=True)
        output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main()
