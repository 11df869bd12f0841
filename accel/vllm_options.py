"""vLLM's options that accel lacks: those that mean nothing here, and what to use in place of the others."""

from typing import Any

# These tune how vLLM compiles, schedules, loads or logs. No value of one asks for other results.
WITHOUT_EFFECT = frozenset(
    {
        "async_scheduling",
        "compilation_config",
        "cuda_graph_sizes",
        "disable_async_output_proc",
        "disable_custom_all_reduce",
        "disable_hybrid_kv_cache_manager",
        "disable_log_requests",
        "disable_log_stats",
        "disable_mm_preprocessor_cache",
        "enable_chunked_prefill",
        "enable_sleep_mode",
        "enforce_eager",
        "fully_sharded_loras",
        "guided_decoding_backend",
        "long_prefill_token_threshold",
        "max_context_len_to_capture",
        "max_cpu_loras",
        "max_logprobs",
        "max_num_partial_prefills",
        "max_parallel_loading_workers",
        "max_seq_len_to_capture",
        "mm_processor_cache_gb",
        "num_scheduler_steps",
        "preemption_mode",
        "prefix_caching_hash_algo",
        "served_model_name",
        "swap_space",
        "use_tqdm_on_load",
        "use_v2_block_manager",
    }
)

# The values at which an option asks for what accel does anyway.
USUAL_VALUES: dict[str, tuple[Any, ...]] = {
    "chat_template_content_format": ("auto",),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "device": ("auto",),
    "disable_sliding_window": (False,),
    "distributed_executor_backend": ("mp", "uni"),
    "enable_expert_parallel": (False,),
    "generation_config": ("auto",),
    "hf_overrides": ({},),
    "hf_token": (True,),
    "load_format": ("auto", "safetensors"),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "model_impl": ("auto", "vllm", "transformers"),
    "override_generation_config": ({},),
    "pipeline_parallel_size": (1,),
    "scheduling_policy": ("fcfs",),
    "skip_tokenizer_init": (False,),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf", "slow"),
}

_ALTERNATIVES = {
    ("block_size",): "use page_size",
    ("num_gpu_blocks_override", "kv_cache_memory_bytes"): "use num_pages or gpu_memory_utilization",
    ("cpu_offload_gb",): "to save memory, use a quantised export, kv_cache_dtype or tensor_parallel_size",
    ("quantization",): "a graph says how it is quantised, so pick a quantised export with file=",
    ("load_format", "config_format"): "accel reads ONNX and safetensors; `accel convert SHAPE` makes random weights",
    ("pipeline_parallel_size", "enable_expert_parallel"): "use tensor_parallel_size",
    ("data_parallel_size",): "use `accel batch --data-parallel`",
    ("distributed_executor_backend",): "use tensor_parallel_size on one machine, or `accel batch --ray`",
    ("device",): "accel runs on JAX's default device; set JAX_PLATFORMS or CUDA_VISIBLE_DEVICES",
    ("attention_backend", "attention_config"): "use backend",
    ("disable_cascade_attn",): "use cascade_attention",
    ("download_dir",): "set HF_HOME for downloads, and ACCEL_CACHE for conversions",
    ("hf_token",): "set HF_TOKEN, or run `hf auth login`",
    ("tokenizer_revision",): "use revision, or tokenizer with a folder",
    ("tokenizer_mode",): "accel reads tokenizer.json; name another with tokenizer",
    ("skip_tokenizer_init",): "give token ids, and SamplingParams(detokenize=False)",
    ("hf_overrides", "rope_scaling", "rope_theta", "disable_sliding_window"): "edit config.json in a copy of the model",
    ("generation_config", "override_generation_config"): "pass SamplingParams, which replace the model's defaults",
    ("task", "convert"): "the graph decides the task; leave this out and call embed, classify or rerank",
    ("override_pooler_config",): "use pooler_config",
    ("speculative_model", "num_speculative_tokens", "ngram_prompt_lookup_max"): "use speculative_config",
    ("enable_prompt_embeds", "prompt_embeds"): "llm.sequence takes embeddings",
    ("chat_template_content_format",): "accel gives a template the form that it reads",
    ("chat_template",): "pass it to llm.chat",
    ("reasoning_config", "tool_call_parser", "enable_auto_tool_choice"): "llm.chat reads the format from the template",
    ("guided_decoding", "guided_options_request", "structured_outputs_config"): (
        "use SamplingParams(structured_outputs=StructuredOutputsParams(...))"
    ),
    ("logits_processors",): "use logit_bias, bad_words, allowed_token_ids or structured_outputs, or step llm.sequence",
    ("best_of",): "use n with logprobs=0, and keep the highest cumulative_logprob",
    ("use_beam_search", "length_penalty", "early_stopping", "num_beams"): "use llm.beam_search",
    ("extra_args",): "there are no custom logits processors; use structured_outputs, or step llm.sequence",
    ("flat_logprobs",): "logprobs gives a list with a dict for each token",
    ("do_sample",): "temperature=0 is greedy, and any other samples",
    ("num_return_sequences",): "use n",
    ("logprobs_mode",): "log-probabilities are the model's own; llm.sequence gives logits",
    ("priority", "scheduling_policy"): "requests start in the order given",
    ("prompt_token_ids",): "give each prompt as {'prompt_token_ids': ids}",
    ("kv_transfer_config",): "a sequence can be saved and loaded with its cache; see llm.sequence",
    ("worker_extension_cls",): "use llm.load_weights to change the weights",
}
ALTERNATIVES = {name: advice for names, advice in _ALTERNATIVES.items() for name in names}


def asks_nothing(name: str, value: Any) -> bool:
    """Whether an option can be left out without changing what was asked for."""
    return value is None or name in WITHOUT_EFFECT or value in USUAL_VALUES.get(name, ())
