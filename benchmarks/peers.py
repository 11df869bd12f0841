"""One engine in a process of its own, for compare.py: it reads a job as a line of JSON and answers with another.

Each engine is a function that loads a model and returns `run(job) -> tokens for each request`.
"""

from __future__ import annotations

import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from usage_reports import switch_off_for_benchmarks

Job = dict[str, Any]  # prompts, lengths, temperature, batch; and texts, if the prompts must be tokenized
Run = Callable[[Job], list[list[int]]]
THREADS = len(os.sched_getaffinity(0))


def padded_batches(job: Job, prompts: list[list[int]]) -> Iterator[list[int]]:
    """For engines that run one padded batch to its end: requests of like output length go together."""
    order = sorted(range(len(prompts)), key=lambda index: (job["lengths"][index], len(prompts[index])))
    for start in range(0, len(order), job["batch"]):
        yield order[start : start + job["batch"]]


def accel(model: str, dtype: str) -> Run:
    from accel import LLM, SamplingParams

    llm = LLM(model, dtype=dtype)

    def run(job: Job) -> list[list[int]]:
        params = [SamplingParams(max_tokens=n, temperature=job["temperature"], ignore_eos=True) for n in job["lengths"]]
        llm.reset_prefix_cache()
        return [result.outputs[0].token_ids for result in llm.generate(job.get("texts") or job["prompts"], params)]

    return run


def onnxruntime_genai(model: str, dtype: str) -> Run:
    import numpy as np
    import onnxruntime_genai as og

    config = og.Config(model)
    unused = 49_151  # as the pad and stop token: the engine masks the one and ends a row at the other
    decoder = {"session_options": {"intra_op_num_threads": THREADS}}  # its default leaves cores idle
    config.overlay(json.dumps({"model": {"decoder": decoder, "eos_token_id": unused, "pad_token_id": unused}}))
    loaded = og.Model(config)
    tokenizer = og.Tokenizer(loaded)

    def run(job: Job) -> list[list[int]]:
        prompts = [tokenizer.encode(text).tolist() for text in job["texts"]] if job.get("texts") else job["prompts"]
        results: list[list[int]] = [[] for _ in prompts]
        for batch in padded_batches(job, prompts):
            width, steps = max(len(prompts[i]) for i in batch), max(job["lengths"][i] for i in batch)
            params = og.GeneratorParams(loaded)
            sampling = {"do_sample": True, "temperature": job["temperature"]} if job["temperature"] else {}
            params.set_search_options(
                batch_size=len(batch), max_length=width + steps, **{"do_sample": False} | sampling
            )
            generator = og.Generator(loaded, params)
            generator.append_tokens(
                np.array([prompts[i] + [unused] * (width - len(prompts[i])) for i in batch], np.int32)
            )
            while not generator.is_done():
                generator.generate_next_token()
            for row, index in enumerate(batch):
                results[index] = generator.get_sequence(row)[width:][: job["lengths"][index]].tolist()
        return results

    return run


def transformers(model: str, dtype: str) -> Run:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(THREADS)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device)
    loaded.generation_config.eos_token_id = None
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")

    def run(job: Job) -> list[list[int]]:
        prompts = tokenizer(job["texts"]).input_ids if job.get("texts") else job["prompts"]
        sampling = (
            {"do_sample": True, "temperature": job["temperature"]} if job["temperature"] else {"do_sample": False}
        )
        results: list[list[int]] = [[] for _ in prompts]
        for batch in padded_batches(job, prompts):
            inputs = tokenizer.pad({"input_ids": [prompts[i] for i in batch]}, return_tensors="pt").to(device)
            rows = loaded.generate(**inputs, max_new_tokens=max(job["lengths"][i] for i in batch), **sampling)
            for row, index in zip(rows, batch, strict=True):
                results[index] = row[inputs.input_ids.shape[1] :][: job["lengths"][index]].tolist()
        return results

    return run


def llama_cpp(model: str, dtype: str) -> Run:
    """Through llama-server on a loopback port, which batches continuously and reuses prefixes."""
    import atexit
    import socket
    import urllib.request
    from concurrent.futures import ThreadPoolExecutor

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads {THREADS} --parallel 32 --ctx-size 24576 --kv-unified"
    server = subprocess.Popen(
        ["llama-server", "--model", model, *options.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    atexit.register(server.terminate)
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        try:
            client.open(f"http://127.0.0.1:{port}/health").close()
            break
        except OSError:
            time.sleep(0.1)

    def run(job: Job) -> list[list[int]]:
        def complete(prompt: Any, length: int) -> list[int]:
            body = {"prompt": prompt, "n_predict": length, "temperature": job["temperature"], "ignore_eos": True}
            # Its prompt cache outlives a run, so it is on only where a workload has a prefix to share.
            body |= {
                "return_tokens": True,
                "cache_prompt": job["prompts"][0][:32] == job["prompts"][-1][:32] and len(job["prompts"]) > 1,
            }
            request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
            with client.open(request) as response:
                return json.load(response)["tokens"]

        with ThreadPoolExecutor(job["batch"]) as pool:
            return list(pool.map(complete, job.get("texts") or job["prompts"], job["lengths"]))

    return run


def vllm(model: str, dtype: str) -> Run:
    from vllm import LLM, SamplingParams

    llm = LLM(model, dtype=dtype, gpu_memory_utilization=0.4)  # it shares the device with the other engines

    def run(job: Job) -> list[list[int]]:
        params = [SamplingParams(max_tokens=n, temperature=job["temperature"], ignore_eos=True) for n in job["lengths"]]
        prompts = job.get("texts") or [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
        llm.reset_prefix_cache()
        return [list(result.outputs[0].token_ids) for result in llm.generate(prompts, params, use_tqdm=False)]

    return run


def peak_megabytes() -> float:
    """Of this process and the servers that it has started."""
    with open(f"/proc/self/task/{os.getpid()}/children") as listing:
        statuses = [open(f"/proc/{child}/status").read() for child in listing.read().split()]  # noqa: SIM115
    children = sum(int(found) for status in statuses for found in re.findall(r"VmHWM:\s+(\d+)", status))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + children) * 1024 / 1e6


def main(engine: str, model: str, dtype: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    run = globals()[re.sub(r"\W", "_", engine)](model, dtype)
    for line in sys.stdin:
        job, began = json.loads(line), time.perf_counter()
        tokens = run(job)
        print(
            json.dumps({"seconds": time.perf_counter() - began, "tokens": tokens, "peak_mb": peak_megabytes()}),
            file=answers,
        )


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main(*sys.argv[1:])
