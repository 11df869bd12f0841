"""One engine on one case of encoders.py, in a process of its own: it answers each line of JSON with another.

Each engine is a function that loads a model and returns an `Engine`.
"""

from __future__ import annotations

import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from encoders_workloads import RATE
from peers import THREADS, peak_megabytes
from usage_reports import switch_off_for_benchmarks

WHISPER, T5, MINILM = "openai/whisper-tiny", "google/flan-t5-small", "Xenova/all-MiniLM-L6-v2"
MINILM_FILE = "onnx/model.onnx"
WHISPER_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
WHISPER_TOKENS, T5_TOKENS, MINILM_TOKENS = 128, 64, 256  # the most that are generated, or for MiniLM read


class Engine(NamedTuple):
    run: Callable[[list[Any], int], Any]  # from the inputs and a batch size, each input's tokens or embedding
    reset: Callable[[], object] = lambda: None  # empties its caches, before the clock starts
    front_end: Callable[[list[Any]], list[Any]] | None = None  # a first stage, whose share of the time is reported


def whisper_accel() -> Engine:
    from accel import LLM

    llm = LLM(WHISPER, dtype="float32")

    def run(clips: list[np.ndarray], batch: int) -> list[list[int]]:
        audios = [(clip, RATE) for clip in clips]
        results = llm.transcribe(audios, language="en", max_tokens=WHISPER_TOKENS, use_tqdm=False)
        return [list(result.token_ids) for result in results]

    return Engine(run, llm.reset_prefix_cache)


def whisper_ctranslate2() -> Engine:
    import ctranslate2
    from transformers import GenerationConfig, WhisperFeatureExtractor

    model = ctranslate2.models.Whisper(converted(WHISPER), compute_type="float32", intra_threads=THREADS)
    extractor, config = WhisperFeatureExtractor.from_pretrained(WHISPER), GenerationConfig.from_pretrained(WHISPER)
    # It generates at most half of `max_length`, and leaves out the end token.
    options = {"beam_size": 1, "max_length": 2 * WHISPER_TOKENS, "suppress_tokens": config.suppress_tokens}

    def front_end(clips: list[np.ndarray]) -> list[np.ndarray]:
        return [extractor(clip, sampling_rate=RATE, return_tensors="np").input_features[0] for clip in clips]

    def run(features: list[np.ndarray], batch: int) -> list[list[int]]:
        tokens = []
        for start in range(0, len(features), batch):
            stacked = np.stack(features[start : start + batch])
            view = ctranslate2.StorageView.from_array(stacked)
            results = model.generate(view, [WHISPER_PROMPT] * len(stacked), suppress_blank=True, **options)
            tokens += [[*result.sequences_ids[0], config.eos_token_id][:WHISPER_TOKENS] for result in results]
        return tokens

    return Engine(run, front_end=front_end)


def t5_accel() -> Engine:
    from accel import LLM, SamplingParams

    llm, params = LLM(T5, dtype="float32"), SamplingParams(temperature=0, max_tokens=T5_TOKENS)

    def run(prompts: list[str], batch: int) -> list[list[int]]:
        return [result.outputs[0].token_ids for result in llm.generate(prompts, params, use_tqdm=False)]

    return Engine(run, llm.reset_prefix_cache)


def t5_ctranslate2() -> Engine:
    import ctranslate2

    model = ctranslate2.Translator(converted(T5), compute_type="float32", intra_threads=THREADS)
    tokenizer = hub_tokenizer(T5)
    options = {"beam_size": 1, "max_decoding_length": T5_TOKENS, "min_decoding_length": 0, "return_end_token": True}

    def run(prompts: list[str], batch: int) -> list[list[int]]:
        sources = [encoding.tokens for encoding in tokenizer.encode_batch(prompts)]
        results = model.translate_batch(sources, max_batch_size=batch, **options)  # it sorts them by length
        return [[tokenizer.token_to_id(token) for token in result.hypotheses[0]] for result in results]

    return Engine(run)


def minilm_accel() -> Engine:
    from accel import LLM, PoolerConfig

    llm = LLM(MINILM, file=MINILM_FILE, dtype="float32", pooler_config=PoolerConfig(pooling_type="MEAN"))

    def run(texts: list[str], batch: int) -> list[list[float]]:
        results = llm.embed(texts, truncate_prompt_tokens=MINILM_TOKENS, use_tqdm=False)
        return [result.outputs.embedding for result in results]

    return Engine(run)  # it keeps nothing between calls


def minilm_onnxruntime() -> Engine:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM, MINILM_FILE), options, ["CPUExecutionProvider"])
    tokenizer = hub_tokenizer(MINILM)
    tokenizer.enable_truncation(MINILM_TOKENS)

    def run(texts: list[str], batch: int) -> np.ndarray:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in rows])
        embeddings = np.empty((len(rows), session.get_outputs()[0].shape[-1]), np.float32)
        for start in range(0, len(rows), batch):
            chosen = order[start : start + batch]
            ids, mask = np.zeros((2, len(chosen), len(rows[chosen[-1]])), np.int64)
            for place, index in enumerate(chosen):
                ids[place, : len(rows[index])] = rows[index]
                mask[place, : len(rows[index])] = 1
            (states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            embeddings[chosen] = np.einsum("bt,btw->bw", mask.astype(np.float32), states)
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    return Engine(run)


def hub_tokenizer(repo: str) -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def converted(repo: str) -> str:
    """The checkpoint in CTranslate2's format and in float32, converted once."""
    from accel.cache import cache_folder

    folder = cache_folder() / "benchmarks" / f"{repo.rpartition('/')[2]}-ctranslate2"
    if not folder.exists():
        from ctranslate2.converters import TransformersConverter

        draft = folder.with_name(f"{folder.name}.draft")
        TransformersConverter(repo).convert(str(draft), quantization="float32", force=True)
        draft.rename(folder)
    return str(folder)


def main(case: str, engine: str, workload: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    all_inputs = pickle.loads(Path(workload).read_bytes())
    run, reset, front_end = globals()[f"{case}_{engine}"]()
    for line in sys.stdin:
        job = json.loads(line)
        inputs = all_inputs[: job["count"]]
        reset()
        began = time.perf_counter()
        prepared = front_end(inputs) if front_end else inputs
        front_end_seconds = time.perf_counter() - began if front_end else 0
        outputs = run(prepared, job["batch"])
        answer = {"seconds": time.perf_counter() - began, "front_end_seconds": front_end_seconds}
        answer |= {"outputs": outputs, "peak_mb": peak_megabytes()}
        print(json.dumps(answer, default=lambda array: array.tolist()), file=answers)


if __name__ == "__main__":
    switch_off_for_benchmarks()
    main(*sys.argv[1:])
