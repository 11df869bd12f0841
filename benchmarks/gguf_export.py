"""A Llama checkpoint with a byte-level BPE tokenizer as a GGUF file, for llama.cpp."""

from __future__ import annotations

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file


def write_gguf(checkpoint: Path, path: Path, quantised: bool) -> Path:
    """In float32, or with its matrices as Q4_0: four bits, in symmetric blocks of 32."""
    import gguf

    if path.exists():
        return path
    config, tokenizer = (json.loads((checkpoint / name).read_text()) for name in ("config.json", "tokenizer.json"))
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise SystemExit("the llama.cpp peer is set up for plain Llama checkpoints; leave it out with --peers")
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    pairs = config["hidden_size"] // config["num_attention_heads"] // 2
    for shard in sorted(checkpoint.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
                tensor = tensor.reshape(-1, 2, pairs, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            kind = gguf.GGMLQuantizationType["Q4_0" if quantised and tensor.ndim == 2 else "F32"]
            stored = gguf.quantize(tensor.astype(np.float32), kind)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".partial").rename(path)
