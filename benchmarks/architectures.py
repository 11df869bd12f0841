"""Experts, recurrent layers and adapters, on random weights of published widths and fewer layers.

    python benchmarks/architectures.py [experts] [hybrid] [active] [prefix] [adapters]

Results are merged into benchmarks/results/architectures.json, under the machine's name.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from compare import HERE, Worker, measure, model_for
from overheads import MODEL, compiled, in_turn, spread
from safetensors.numpy import save_file
from usage_reports import switch_off_for_benchmarks

from accel import LoRARequest, SamplingParams
from accel.bench.generate import hardware, timed_run
from accel.bench.workloads import draw_workload
from accel.convert import cache_folder, convert
from accel.package import locate

FOLDER = cache_folder() / "benchmarks"
VOCABULARY = 49_152  # with SmolLM2's tokenizer
COMMON = {"vocab_size": VOCABULARY, "max_position_embeddings": 4096, "bos_token_id": 1, "eos_token_id": 2}
SHAPES = {
    # A third of gpt-oss-20b's widths, with its 4 of 32 experts.
    "experts": {"model_type": "gpt_oss", "hidden_size": 960, "intermediate_size": 960, "num_hidden_layers": 4}
    | {"num_attention_heads": 16, "num_key_value_heads": 2, "num_local_experts": 32, "num_experts_per_tok": 4},
    # Qwen3.5-0.8B with 8 of its 24 layers.
    "hybrid": {"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 8}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | {"rope_parameters": {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "partial_rotary_factor": 0.25}},
}
# Half of Qwen3-30B-A3B's widths and experts.
SPARSE = {"model_type": "qwen3_moe", "hidden_size": 1024, "intermediate_size": 3072, "moe_intermediate_size": 384}
SPARSE |= {"num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128}
SPARSE |= {"num_experts": 64, "dtype": "bfloat16"}
PROJECTIONS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


def exported(name: str) -> Path:
    """A bfloat16 checkpoint as transformers initialises it, through onnxruntime-genai's builder in float32."""
    checkpoint, folder = FOLDER / f"{name}-checkpoint", FOLDER / name
    if (folder / "genai_config.json").exists():
        return folder
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    config, kind = AutoConfig.for_model(**COMMON | SHAPES[name]), AutoModelForCausalLM
    if name == "hybrid":  # the builder takes this decoder only as published, beside a vision tower that it leaves out
        tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
        config = AutoConfig.for_model("qwen3_5", text_config=config.to_dict(), vision_config=tower)
        kind = AutoModelForImageTextToText
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(checkpoint)
    for path in locate(MODEL).folder.glob("tokenizer*.json"):
        shutil.copyfile(path, checkpoint / path.name)
    options = f"-i {checkpoint} -o {folder} -p fp32 -e cpu -c {folder}/tmp --extra_options exclude_embeds=false"
    options += " windowed_kv_cache=false"  # onnxruntime-genai cannot run a padded batch with one
    subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *options.split()], check=True)
    return folder


def beside_the_peer(name: str) -> dict[str, Any]:
    workload, folder = draw_workload("ragged", VOCABULARY, on_cpu=True), exported(name)
    job = {"prompts": workload.prompts, "lengths": workload.output_lengths, "temperature": 0}
    with ExitStack() as stack:
        engines = "accel", "onnxruntime-genai"
        workers = {engine: stack.enter_context(closing(Worker(engine, folder, "float32"))) for engine in engines}
        results = measure(workers, job, repeats=2, sizes=[16, 32])
        # The peer runs its padding through a recurrence, so its tokens are right only for a request that is alone.
        few = job | {"prompts": job["prompts"][:8], "lengths": job["lengths"][:8], "batch": 1}
        ours, theirs = (worker.run(few)["tokens"] for worker in workers.values())
        return results | {"same_tokens_unpadded": [sum(map(list.__eq__, ours, theirs)), len(ours)]}


def active() -> dict[str, Any]:
    """Decoding with all 64 experts and with 8, of the same weights."""
    llms = {}
    for chosen in (64, 8):
        shape, folder = FOLDER / f"sparse-{chosen}.json", FOLDER / f"sparse-{chosen}"
        shape.write_text(json.dumps(COMMON | SPARSE | {"num_experts_per_tok": chosen}))
        llms[f"{chosen} experts"] = compiled(folder if folder.exists() else convert(shape, folder), max_num_seqs=32)
    uniform = draw_workload("uniform", VOCABULARY, on_cpu=True)
    single_tokens = [prompt[:1] for prompt in uniform.prompts]
    workloads = [replace(uniform, prompts=single_tokens[:rows], output_lengths=[16] * rows) for rows in (1, 32)]
    return {f"batch of {len(workload.prompts)}": in_turn(llms, workload, 3) for workload in workloads}


def prefix() -> dict[str, Any]:
    llm, workload = compiled(exported("hybrid")), draw_workload("shared-prefix", VOCABULARY, on_cpu=True)
    timed_run(llm, workload, workload.output_lengths)
    total = sum(map(len, workload.prompts))
    own = total - workload.shared * len(workload.prompts)
    computed = total - llm.stats.prefix_hit_tokens
    return {
        "prompts": len(workload.prompts),
        "shared": workload.shared,
        "times_computed": (computed - own) / workload.shared,
    }


def adapters() -> dict[str, Any]:
    """Four adapters of rank 16 on all seven projections, dealt in turn to the requests, against an engine without."""
    checkpoint = locate(MODEL).folder
    model, workload = model_for("accel", checkpoint, "float32"), draw_workload("uniform", VOCABULARY, on_cpu=True)
    loras = [LoRARequest(str(seed), seed, random_adapter(checkpoint, seed)) for seed in range(4)]
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in workload.output_lengths]
    plain, adapted = compiled(model), compiled(model, enable_lora=True)

    def seconds(llm: Any, requests: Any) -> float:
        llm.reset_prefix_cache()
        began = time.perf_counter()
        llm.generate(workload.prompts, params, use_tqdm=False, lora_request=requests)
        return time.perf_counter() - began

    mixed = [loras[index % 4] for index in range(len(params))]
    rounds = [(seconds(plain, None), seconds(adapted, mixed)) for _ in range(4)]
    return {"time_with_adapters": spread([second / first for first, second in rounds])}


def random_adapter(checkpoint: Path, seed: int, rank: int = 16) -> Path:
    from safetensors import safe_open

    folder, rng, factors = FOLDER / f"adapter-{seed}", np.random.default_rng(seed), {}
    with safe_open(checkpoint / "model.safetensors", "numpy") as file:
        for name in (name for name in file.keys() if any(part in name for part in PROJECTIONS)):  # noqa: SIM118
            rows, depth = file.get_slice(name).get_shape()
            for side, shape in (("A", (rank, depth)), ("B", (rows, rank))):
                stored = f"base_model.model.{name.removesuffix('.weight')}.lora_{side}.weight"
                factors[stored] = rng.normal(0, 0.02, shape).astype(np.float32)
    folder.mkdir(exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return folder


def main() -> None:
    parts = {name: partial(beside_the_peer, name) for name in SHAPES}
    parts |= {"active": active, "prefix": prefix, "adapters": adapters}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    chosen = parser.parse_args().parts or list(parts)
    if set(chosen) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}")

    FOLDER.mkdir(parents=True, exist_ok=True)
    output = HERE / "results" / "architectures.json"
    report = json.loads(output.read_text()) if output.exists() else {}
    for name in chosen:
        results = report.setdefault(hardware(), {})[name] = parts[name]()
        print(name, json.dumps(results), flush=True)
        output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main()
