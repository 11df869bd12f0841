"""Five-shot multiple choice in lm-evaluation-harness on three backends, and the memory that scoring takes.

    python benchmarks/evaluation.py

Needs the eval extra, torch, transformers, accelerate and onnxruntime-genai. Each backend runs in a process of its own,
in float32, on every CPU core. Loading and a warm-up (our compilation) are timed apart. Exits with 1 if results differ.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import yaml
from usage_reports import switch_off_for_benchmarks

BACKENDS = "accel", "hf", "onnxruntime-genai"
PACKAGES = "jax", "lm-eval", "torch", "transformers", "onnxruntime-genai"
TOLERANCE = 1e-2  # of a log-likelihood, between backends
CORES = len(os.sched_getaffinity(0))
TASKS = {
    # As MMLU: the same five examples before every question, the choices in the prompt, a letter to score.
    "fixed_shots": {
        "doc_to_text": "{{question}}\n{% for c in choices %}{{'ABCD'[loop.index0]}}. {{c}}\n{% endfor %}Answer:",
        "doc_to_choice": list("ABCD"),
        "fewshot_config": {"sampler": "first_n"},
    },
    # As ARC: other examples for each question, so only its four choices share a context.
    "random_shots": {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"},
}


def question(rng: random.Random) -> dict[str, Any]:
    name, other = rng.sample(["Ada", "Ben", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "Jun"], 2)
    thing = rng.choice(["key", "letter", "scarf", "map", "coin", "ticket", "spoon", "book", "lamp", "ring"])
    places = rng.sample(["in the drawer", "under the bed", "on the top shelf", "behind the door", "in a red box"], 4)
    label = rng.randrange(4)
    text = f"{name} left the {thing} {places[label]} while {other} looked {places[label - 1]}. Where is the {thing}?"
    return {"question": text, "choices": places, "label": label}


def write_tasks(folder: Path, counts: list[int]) -> None:
    rng = random.Random(0)
    for (name, task), count in zip(TASKS.items(), counts, strict=True):
        files = {split: str(folder / f"{name}-{split}.jsonl") for split in ("train", "test")}
        for path, size in zip(files.values(), (500, count), strict=True):
            Path(path).write_text("\n".join(json.dumps(question(rng)) for _ in range(size)))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "data")}}
        rest = {"test_split": "test", "fewshot_split": "train", "num_fewshot": 5, "doc_to_target": "label"}
        kind = {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | rest | kind | task))


def export_for_genai(checkpoint: str, out: Path) -> None:
    if not (config := out / "genai_config.json").exists():
        flags = ["-i", checkpoint, "-o", str(out), "-p", "fp32", "-e", "cpu", "-c", str(out / "cache")]
        subprocess.run(
            [sys.executable, "-m", "onnxruntime_genai.models.builder", *flags], check=True, stdout=sys.stderr
        )
    settings = json.loads(config.read_text())
    settings["model"]["decoder"]["session_options"]["intra_op_num_threads"] = CORES  # its default leaves some idle
    config.write_text(json.dumps(settings))


def run_backend(backend: str, model_args: dict[str, Any], tasks: Path) -> dict[str, Any]:
    from lm_eval import evaluator, models  # noqa: F401  (registers the peers)
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    if backend == "accel":
        import accel.evaluate.harness  # noqa: F401
    elif backend == "hf":
        import torch

        torch.set_num_threads(CORES)
    began = time.perf_counter()
    model = get_model(backend)(**model_args)
    model.loglikelihood([Instance("loglikelihood", {}, ("The sky is", " blue"), 0)])
    found: dict[str, Any] = {"start_seconds": time.perf_counter() - began}

    def timed(requests: list[Instance], score: Any = model.loglikelihood) -> Any:
        began = time.perf_counter()
        answers = score(requests)
        found[name] = {"seconds": time.perf_counter() - began, "loglikelihoods": [value for value, _ in answers]}
        return answers

    model.loglikelihood, model.get_model_info = timed, dict
    evaluator.add_env_info = lambda results: None  # takes seconds, and is no part of the measure
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    for name in TASKS:
        metrics = evaluator.simple_evaluate(model, tasks=[name], task_manager=manager, bootstrap_iters=0)["results"]
        found[name]["metrics"] = {metric: metrics[name][f"{metric},none"] for metric in ("acc", "acc_norm")}
        if backend == "accel":
            stats = model.llm.stats
            found[name] |= {key: getattr(stats, key) for key in ("live_rows", "computed_rows", "prefix_hit_tokens")}
    return found


def wide_model(folder: Path) -> Path:
    """Qwen2.5-0.5B's widths and its 151,936 ids, with random weights. Two layers: more add only weights and pool."""
    from importlib.resources import files

    from accel.convert import convert

    shape = json.loads((files("accel.configs") / "models" / "qwen2.5-0.5b.json").read_text())
    (folder / "shape.json").write_text(json.dumps(shape | {"num_hidden_layers": 2}))
    return convert(folder / "shape.json", folder / "wide")


def measure_memory(model: Path, tokens: int) -> dict[str, Any]:
    """The rise of the process's peak resident memory over its size with weights and pool loaded, compiling included."""
    import jax

    from accel import LLM

    def resident(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    jax.config.update("jax_enable_compilation_cache", False)
    llm = LLM(model, max_model_len=8192, max_num_seqs=1)
    jax.block_until_ready((llm.runtime.engine.weights, llm.runtime.engine.state))
    vocabulary, before = llm.runtime.engine.model.vocab_size, resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    (result,) = llm.score([([1], random.Random(0).choices(range(vocabulary), k=tokens))])
    return {"tokens": len(result.token_logprobs), "vocabulary": vocabulary, "extra_bytes": resident("VmHWM") - before}


def in_own_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(results: dict[str, Any]) -> bool:
    """Adds each peer's time over ours and its distance from us, and prints a table. -> whether all agree."""
    agree = True
    print(f"{'task':14}{'backend':19}{'seconds':>8}{'/ accel':>9}{'acc':>7}{'acc_norm':>9}{'max diff':>10}")
    for task in TASKS:
        ours, values = results["accel"][task], results["accel"][task]["loglikelihoods"]
        for backend in BACKENDS:
            row = results[backend][task]
            row["ratio"] = row["seconds"] / ours["seconds"]
            row["max_difference"] = max(abs(a - b) for a, b in zip(row.pop("loglikelihoods"), values, strict=True))
            agree &= row["metrics"] == ours["metrics"] and row["max_difference"] < TOLERANCE
            figures = row["seconds"], row["ratio"], *row["metrics"].values(), row["max_difference"]
            print("{:14}{:19}{:8.2f}{:9.2f}{:7.3f}{:9.3f}{:10.1e}".format(task, backend, *figures))
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a checkpoint or a hub id")
    parser.add_argument("--questions", type=int, nargs=2, default=[24, 16], help="of " + " and ".join(TASKS))
    parser.add_argument("--hf-batch-size", type=int, default=4)
    parser.add_argument("--genai-export", type=Path, help="where to keep the peer's export between runs")
    parser.add_argument("--memory-tokens", type=int, default=8192, help="0 skips the memory measurement")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "evaluation.json")
    args = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", HF_DATASETS_OFFLINE="1")

    from accel.package import locate

    checkpoint = str(locate(args.model).folder)
    with tempfile.TemporaryDirectory() as scratch:
        tasks, export = Path(scratch) / "tasks", args.genai_export or Path(scratch) / "genai"
        tasks.mkdir()
        write_tasks(tasks, args.questions)
        export_for_genai(checkpoint, export)
        model_args = {
            "accel": {"pretrained": checkpoint},
            "hf": {"pretrained": checkpoint, "dtype": "float32", "device": "cpu", "batch_size": args.hf_batch_size},
            "onnxruntime-genai": {"pretrained": str(export)},
        }
        results = {backend: in_own_process(run_backend, backend, model_args[backend], tasks) for backend in BACKENDS}
        agree, memory = compare(results), None
        if args.memory_tokens:
            memory = in_own_process(measure_memory, in_own_process(wide_model, Path(scratch)), args.memory_tokens)
            print(
                "{tokens:,} tokens over {vocabulary:,} ids: {extra_bytes:,} bytes beyond weights and pool".format(
                    **memory
                )
            )

    from accel.bench.generate import hardware  # not before: the backends' processes import this file

    report = {"model": args.model, "hardware": hardware(), "date": time.strftime("%Y-%m-%d")}
    report |= {"versions": {name: version(name) for name in PACKAGES}, "hf_batch_size": args.hf_batch_size}
    report |= {"questions": dict(zip(TASKS, args.questions, strict=True)), "agree": agree, "backends": results}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(json.dumps(report | {"memory": memory}, indent=2) + "\n")
    return 0 if agree else 1


if __name__ == "__main__":
    switch_off_for_benchmarks()
    sys.exit(main())
