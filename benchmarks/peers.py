"""One engine in a process of its own, for compare.py: it reads a job as a line of JSON and answers with another.

Each engine is a function that loads a model and returns an `Engine`.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from usage_reports import switch_off_for_benchmarks

Job = dict[str, Any]  # prompts, lengths, temperature, batch; and texts, if the prompts must be tokenized
THREADS = len(os.sched_getaffinity(0))


class Engine(NamedTuple):
    run: Callable[[Job], list[list[int]]]  # the tokens of each request
    reset: Callable[[], object] = lambda: None  # empties its prefix cache, before the clock starts


def shares_a_prefix(job: Job) -> bool:
    return len(job["prompts"]) > 1 and job["prompts"][0][:32] == job["prompts"][-1][:32]


def padded_batches(job: Job, prompts: list[list[int]]) -> Iterator[list[int]]:
    """For engines that run one padded batch to its end: requests of like output length go together."""
    order = sorted(range(len(prompts)), key=lambda index: (job["lengths"][index], len(prompts[index])))
    for start in range(0, len(order), job["batch"]):
        yield order[start : start + job["batch"]]


def accel(model: str, dtype: str) -> Engine:
    from accel import LLM, SamplingParams

    llm = LLM(model, activation_dtype="int8") if dtype == "int4" else LLM(model, dtype=dtype)

    def run(job: Job) -> list[list[int]]:
        params = [SamplingParams(max_tokens=n, temperature=job["temperature"], ignore_eos=True) for n in job["lengths"]]
        return [result.outputs[0].token_ids for result in llm.generate(job.get("texts") or job["prompts"], params)]

    return Engine(run, llm.reset_prefix_cache)


def onnxruntime_genai(model: str, dtype: str) -> Engine:
    import numpy as np
    import onnxruntime_genai as og

    config = og.Config(model)
    unused = 49_151  # as the pad and stop token: the engine masks the one and ends a row at the other
    decoder = {"session_options": {"intra_op_num_threads": THREADS}}  # its default leaves cores idle
    config.overlay(json.dumps({"model": {"decoder": decoder, "eos_token_id": unused, "pad_token_id": unused}}))
    loaded = og.Model(config)
    try:
        tokenizer = og.Tokenizer(loaded)
    except RuntimeError as error:  # it does not know every model's
        print(f"onnxruntime-genai can run only jobs of ids: {error}", file=sys.stderr)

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

    return Engine(run)


def openvino_genai(model: str, dtype: str) -> Engine:
    """It pages its cache, batches continuously and shares prefixes, as accel does."""
    import numpy as np
    import openvino
    import openvino_genai as og

    scheduler = og.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens, scheduler.cache_size = True, 256, 1
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": THREADS}
    if dtype == "float32":  # by default it rounds the cache, and uses bfloat16 where the processor has it
        settings |= {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
    pipeline: Any = None

    def generate(prompts: list[list[int]], lengths: list[int], temperature: float = 0) -> list[list[int]]:
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
        configs = [og.GenerationConfig(max_new_tokens=n, ignore_eos=True, **sampling) for n in lengths]
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        return [list(result.m_generation_ids[0]) for result in pipeline.generate(tensors, configs)]

    def reset() -> None:
        """Only a new pipeline has an empty prefix cache."""
        nonlocal pipeline
        pipeline = None
        pipeline = og.ContinuousBatchingPipeline(model, scheduler, "CPU", settings)
        generate([[100] * 40] * 8, [2] * 8)

    def run(job: Job) -> list[list[int]]:
        prompts, encode = job["prompts"], pipeline.get_tokenizer().encode
        if job.get("texts"):
            prompts = [encode(text).input_ids.data[0].tolist() for text in job["texts"]]
        if shares_a_prefix(job):  # it shares only the prefixes that it has finished
            generate(prompts[:1], [1])
        return generate(prompts, job["lengths"], job["temperature"])

    return Engine(run, reset)


def transformers(model: str, dtype: str) -> Engine:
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

    return Engine(run)


def llama_cpp(model: str, dtype: str) -> Engine:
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
            body |= {"return_tokens": True, "cache_prompt": shares_a_prefix(job)}
            request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
            with client.open(request) as response:
                return json.load(response)["tokens"]

        with ThreadPoolExecutor(job["batch"]) as pool:
            return list(pool.map(complete, job.get("texts") or job["prompts"], job["lengths"]))

    return Engine(run)


def vllm(model: str, dtype: str) -> Engine:
    from vllm import LLM, SamplingParams

    llm = LLM(model, dtype=dtype, gpu_memory_utilization=0.4)  # it shares the device with the other engines

    def run(job: Job) -> list[list[int]]:
        params = [SamplingParams(max_tokens=n, temperature=job["temperature"], ignore_eos=True) for n in job["lengths"]]
        prompts = job.get("texts") or [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
        return [list(result.outputs[0].token_ids) for result in llm.generate(prompts, params, use_tqdm=False)]

    return Engine(run, llm.reset_prefix_cache)


def peak_megabytes() -> float:
    """Of this process and the servers that it has started. Unlike `ru_maxrss`, `VmHWM` is not inherited."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    statuses = "".join(Path(f"/proc/{process}/status").read_text() for process in ("self", *children))
    return sum(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses))) * 1024 / 1e6


def main(engine: str, model: str, dtype: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    run, reset = globals()[re.sub(r"\W", "_", engine)](model, dtype)
    for line in sys.stdin:
        reset()
        job, began = json.loads(line), time.perf_counter()
        tokens = run(job)
        print(
            json.dumps({"seconds": time.perf_counter() - began, "tokens": tokens, "peak_mb": peak_megabytes()}),
            file=answers,
        )


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main(*sys.argv[1:])
