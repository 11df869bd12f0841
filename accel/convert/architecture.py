"""The decoder that a Hugging Face `config.json` describes. Llama, Mistral, Qwen2 and Qwen3 share one skeleton."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from accel.convert.rotary import Rotary, read_rotary
from accel.errors import PackageError, UnsupportedError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# What transformers assumes for a field that the file leaves out, where the families differ.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_FAMILY_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}
_OTHER_EXPORTERS = (
    "Export it to ONNX and pass accel the result: try onnxruntime-genai's builder "
    "(`python -m onnxruntime_genai.models.builder`) or `optimum-cli export onnx --task text-generation-with-past`"
)

_Size = Annotated[int, msgspec.Meta(gt=0)]


class _Config(msgspec.Struct):
    model_type: str
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    max_position_embeddings: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    architectures: list[str] | None = None


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # one for each layer; None is full attention
    rotary: Rotary
    epsilon: float
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of a checkpoint, in its own (out, in) layout."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        projections = {
            "self_attn.q_proj": (queries, self.hidden, self.qkv_bias),
            "self_attn.k_proj": (keys, self.hidden, self.qkv_bias),
            "self_attn.v_proj": (keys, self.hidden, self.qkv_bias),
            "self_attn.o_proj": (self.hidden, queries, self.output_bias),
            "mlp.gate_proj": (self.intermediate, self.hidden, self.mlp_bias),
            "mlp.up_proj": (self.intermediate, self.hidden, self.mlp_bias),
            "mlp.down_proj": (self.hidden, self.intermediate, self.mlp_bias),
        }
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.hidden,),
            "post_attention_layernorm.weight": (self.hidden,),
        }
        for name, (rows, columns, bias) in projections.items():
            layer[f"{name}.weight"] = (rows, columns)
            if bias:
                layer[f"{name}.bias"] = (rows,)
        if self.qk_norm:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_size,)
        return {
            EMBEDDING: (self.vocabulary, self.hidden),
            **{f"model.layers.{i}.{name}": shape for i in range(len(self.windows)) for name, shape in layer.items()},
            "model.norm.weight": (self.hidden,),
            **({} if self.tied else {HEAD: (self.vocabulary, self.hidden)}),
        }


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise PackageError(f"{path}: cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise PackageError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise PackageError(f"{path}: expected a JSON object")
    return content


def read_architecture(fields: dict[str, Any], path: Path) -> Architecture:
    """Checks the `fields` of the config file at `path`."""
    family = fields.get("model_type")
    if not isinstance(family, str):
        raise PackageError(f"{path}: has no model_type, so it is not a Hugging Face model config")
    if family not in _FAMILY_DEFAULTS:
        known = ", ".join(_FAMILY_DEFAULTS)
        raise UnsupportedError(f"{path}: accel converts {known}, and model_type is '{family}'. {_OTHER_EXPORTERS}")
    try:
        config = msgspec.convert(_FAMILY_DEFAULTS[family] | fields, _Config)
    except msgspec.ValidationError as error:
        raise PackageError(f"{path}: {error}") from None

    if config.architectures and not any(name.endswith("ForCausalLM") for name in config.architectures):
        raise UnsupportedError(f"{path}: {config.architectures[0]} is not a causal language model")
    if fields.get("quantization_config"):
        raise UnsupportedError(f"{path}: quantization_config: accel converts float checkpoints. {_OTHER_EXPORTERS}")
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedError(f"{path}: hidden_act is '{config.hidden_act}', not silu. {_OTHER_EXPORTERS}")

    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_size = config.head_dim or config.hidden_size // heads
    if heads % kv_heads:
        raise PackageError(f"{path}: num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})")
    if head_size % 2 or not head_size:
        raise PackageError(f"{path}: rotary embeddings need an even head size, and it is {head_size}")
    attention_bias = config.attention_bias and family in ("llama", "qwen3")
    return Architecture(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=_windows(config, path),
        rotary=read_rotary(fields, head_size, config.max_position_embeddings, path),
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=config.mlp_bias and family == "llama",
        qk_norm=family == "qwen3",
    )


def _windows(config: _Config, path: Path) -> tuple[int | None, ...]:
    layers = config.num_hidden_layers
    if config.model_type == "llama":
        return (None,) * layers
    window = config.sliding_window if config.model_type == "mistral" or config.use_sliding_window else None
    if window is not None and window < 1:
        raise PackageError(f"{path}: sliding_window must be positive or null, and it is {window}")
    if config.layer_types is None:
        first = 0 if config.model_type == "mistral" else config.max_window_layers
        return tuple(window if layer >= first else None for layer in range(layers))
    if len(config.layer_types) != layers:
        raise PackageError(f"{path}: layer_types has {len(config.layer_types)} entries for {layers} layers")
    kinds = {"full_attention": None, "sliding_attention": window}
    if unknown := sorted(set(config.layer_types) - set(kinds)):
        raise UnsupportedError(f"{path}: layer_types has '{unknown[0]}'. {_OTHER_EXPORTERS}")
    return tuple(kinds[kind] for kind in config.layer_types)
