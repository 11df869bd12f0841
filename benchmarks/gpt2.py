"""Checks that pretrained GPT-2, exported by optimum and not modified, is served and gives transformers' greedy tokens.

optimum pins an older transformers, so it gets an environment of its own:

    python -m venv .venv-optimum && .venv-optimum/bin/pip install optimum-onnx onnxruntime
    python benchmarks/gpt2.py build/gpt2-onnx --optimum-cli .venv-optimum/bin/optimum-cli

The environment that runs this script needs torch and transformers. An export that is already in the folder is reused.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from usage_reports import switch_off_for_benchmarks

from accel import LLM, SamplingParams

MODEL = "openai-community/gpt2"
TOKENS = 64
PROMPTS = (
    "The",
    "A compiler is a program that",
    "In 1969, after eight years of work and several failed attempts, the engineers finally saw their machine",
)


def export(optimum_cli: str, folder: Path) -> None:
    command = [optimum_cli, "export", "onnx", "--model", MODEL, "--task", "text-generation-with-past", str(folder)]
    subprocess.run(command, check=True, stdout=sys.stderr)


def reference_tokens() -> list[list[int]]:
    """The prompt's ids and then `TOKENS` greedy ones, from the checkpoint, one unpadded prompt at a time."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    settings = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return [model.generate(**tokenizer(prompt, return_tensors="pt"), **settings)[0].tolist() for prompt in PROMPTS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the export is, or will be written")
    parser.add_argument("--optimum-cli", default="optimum-cli", help="the exporter's command")
    arguments = parser.parse_args()
    if not (arguments.folder / "model.onnx").exists():
        export(arguments.optimum_cli, arguments.folder)

    llm = LLM(arguments.folder, max_num_seqs=4, max_num_batched_tokens=8, deterministic=True)
    results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True), use_tqdm=False)
    passed = llm.stats.peak_pages > 0  # only the served path has pages
    print(f"path: {'served' if passed else 'dense'}; max_model_len: {llm.max_model_len}")
    for prompt, result, expected in zip(PROMPTS, results, reference_tokens(), strict=True):
        ids, tokens = result.prompt_token_ids, result.outputs[0].token_ids
        same = sum(ours == theirs for ours, theirs in zip(tokens, expected[len(ids) :], strict=False))
        print(f"{same} of {TOKENS} tokens match after {prompt!r}")
        passed &= ids + tokens == expected
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    switch_off_for_benchmarks()
    sys.exit(main())
