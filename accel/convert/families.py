"""The families that convert, each as its differences from Llama."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from accel.convert.architecture import Architecture, DeltaNet, Experts, Layer, Names
from accel.convert.config import FULL, SLIDING, Config, Positive, Size
from accel.convert.exporters import advice
from accel.errors import PackageError, UnsupportedError

SILU = "silu", "swish"
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_GEMMA |= {"query_pre_attn_scalar": 256, "tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"}  # type: ignore[dict-item]
_NORMS_AFTER = "post_attention_layernorm", "post_feedforward_layernorm"


def _attention_bias(config: Config, default: bool = False) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), config.flag("attention_bias", default))


def _llama(config: Config, scale: float | None = None, **blocks: Any) -> Architecture:
    config = config.with_defaults(max_position_embeddings=2048)
    layers = [Layer(rotary=config.rotary(), scale=scale)] * config.depth
    return config.architecture(layers, **_attention_bias(config), mlp_bias=config.flag("mlp_bias"), **blocks)


def _granite(config: Config) -> Architecture:
    names = "attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"
    attention, embedding, residual, logits = (config.get(name, Positive, 1.0) for name in names)
    return _llama(config, attention, embedding_scale=embedding, residual_scale=residual, logit_scale=1 / logits)


def _olmo2(config: Config) -> Architecture:
    names = Names(norms=(None, _NORMS_AFTER[0], None, _NORMS_AFTER[1]))
    return replace(_llama(config.with_defaults(rms_norm_eps=1e-5), names=names, qk_norm="whole"), mlp_bias=False)


def _smollm3(config: Config) -> Architecture:
    config = config.with_defaults(num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6)
    interval = config.get("no_rope_layer_interval", Size, 4)
    turns = config.get("no_rope_layers", list[int] | None) or [(i + 1) % interval for i in range(config.depth)]
    if len(turns) < config.depth:
        raise PackageError(f"{config.path}: no_rope_layers has {len(turns)} entries for {config.depth} layers")
    layers = config.attention_layers(lambda index: config.flag("use_sliding_window") and not turns[index])
    layers = tuple(layer if turns[index] else layer._replace(rotary=None) for index, layer in enumerate(layers))
    return replace(_llama(config, tied=config.flag("tie_word_embeddings", True)), layers=layers)


def _mistral(config: Config, **blocks: Any) -> Architecture:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return config.architecture(config.attention_layers(lambda _: True), **blocks)


def _ministral3(config: Config) -> Architecture:
    config = config.with_aliases(rope_parameters="rope_scaling") if config.fields.get("rope_scaling") else config
    rope = replace(config, fields=config.get("rope_parameters", dict))
    growth = rope.get("llama_4_scaling_beta", float), rope.get("original_max_position_embeddings")
    defaults = {"head_dim": 128, "max_position_embeddings": 262144, "sliding_window": None, "rms_norm_eps": 1e-5}
    return _mistral(config.with_defaults(**defaults), query_growth=growth)


def _qwen2(config: Config, **blocks: Any) -> Architecture:
    config = config.with_defaults(**_QWEN)
    first = config.get("max_window_layers", int, 28)
    layers = config.attention_layers(lambda index: index >= first, config.flag("use_sliding_window"))
    return config.architecture(layers, **{"qkv_bias": True, **blocks})


def _qwen3(config: Config, **blocks: Any) -> Architecture:
    return _qwen2(config.with_defaults(head_dim=128), qk_norm="head", **_attention_bias(config), **blocks)


def _qwen3_moe(config: Config) -> Architecture:
    config = config.with_defaults(num_key_value_heads=4, head_dim=None, num_experts=128, num_experts_per_tok=8)
    config = replace(config, fields={**config.fields, "max_window_layers": 0, "layer_types": None})  # all alike
    return _with_qwen_experts(config, _qwen3(config), config.flag("norm_topk_prob"), 0)


def _with_qwen_experts(config: Config, dense: Architecture, normalise: bool, shared_width: int) -> Architecture:
    step, without = config.get("decoder_sparse_step", Size, 1), config.get("mlp_only_layers", list[int] | None) or []
    layers = [x._replace(has_experts=i not in without and not (i + 1) % step) for i, x in enumerate(dense.layers)]
    experts = _experts(config, config.get("moe_intermediate_size"), normalise=normalise, shared_width=shared_width)
    return replace(dense, layers=tuple(layers), experts=experts)


def _experts(config: Config, width: int, **form: Any) -> Experts:
    config.activation(allowed=SILU)
    count = config.with_aliases(num_experts="num_local_experts").get("num_experts")
    if (chosen := config.get("num_experts_per_tok")) > count:
        raise PackageError(f"{config.path}: num_experts_per_tok is {chosen}, and there are {count} experts")
    return Experts(count, chosen, width, **form)


def _qwen3_5(config: Config, by_key_head: bool = False) -> Architecture:
    """Its three position axes are equal for text, which makes the rotary embedding a plain one."""
    config = config.with_defaults(head_dim=256, max_position_embeddings=32768, partial_rotary_factor=0.25)
    kinds = {FULL: Layer(rotary=config.rotary(is_partial=True)), "linear_attention": Layer("delta_net")}
    interval = config.get("full_attention_interval", Size, 4)
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
    net = DeltaNet(*(config.get(f"linear_{name}") for name in names), by_key_head)  # type: ignore[call-arg]
    if net.value_heads % net.key_heads:
        raise PackageError(f"{config.path}: linear_num_value_heads is no multiple of linear_num_key_heads")
    return config.architecture(
        config.layers(kinds, lambda index: "linear_attention" if (index + 1) % interval else FULL),
        activation=config.activation(allowed=SILU),
        norm="rms_plus_one",
        qk_norm="head",
        has_output_gate=True,
        delta_net=net,
        taps=config.get("linear_conv_kernel_dim", Size, 4),
        **_attention_bias(config),
    )


def _qwen3_5_moe(config: Config) -> Architecture:
    dense = _qwen3_5(config.with_defaults(intermediate_size=1))  # no layer is dense
    return _with_qwen_experts(config, dense, True, config.get("shared_expert_intermediate_size"))


def _qwen3_next(config: Config) -> Architecture:
    dense, normalise = _qwen3_5(config, by_key_head=True), config.flag("norm_topk_prob", True)
    return _with_qwen_experts(config, dense, normalise, config.get("shared_expert_intermediate_size"))


def _gemma(config: Config, layers: tuple[Layer, ...], **blocks: Any) -> Architecture:
    config.refuse("use_bidirectional_attention")
    scale = config.get("query_pre_attn_scalar", Positive) ** -0.5
    return config.architecture(
        (layer._replace(scale=scale) for layer in layers),
        activation=config.activation("hidden_activation"),
        names=Names(norms=("input_layernorm", _NORMS_AFTER[0], "pre_feedforward_layernorm", _NORMS_AFTER[1])),
        norm="rms_plus_one",
        embedding_scale=math.sqrt(config.get("hidden_size")),
        logit_cap=config.get("final_logit_softcapping", Positive | None),
        **_attention_bias(config),
        **blocks,
    )


def _gemma2(config: Config) -> Architecture:
    config = config.with_defaults(**_GEMMA, max_position_embeddings=8192, final_logit_softcapping=30.0)
    cap = config.get("attn_logit_softcapping", Positive | None, 50.0)
    return _gemma(config, config.attention_layers(lambda index: index % 2 == 0), score_cap=cap)


def _gemma3(config: Config) -> Architecture:
    config = config.with_defaults(**_GEMMA, vocab_size=262208, max_position_embeddings=131072)
    config.refuse("attn_logit_softcapping")
    given = config.get("rope_parameters", dict[str, dict[str, Any] | None] | None) or {}

    def rotary(kind: str, theta: str, default: float, **scaling: Any) -> Any:
        settings = {**(given.get(kind) or {}), **scaling}
        return config.rotary({"rope_theta": config.fields.get(theta, default), "rope_parameters": settings})

    full = Layer(rotary=rotary(FULL, "rope_theta", 1e6, **config.get("rope_scaling", dict | None) or {}))
    sliding = Layer(rotary=rotary(SLIDING, "rope_local_base_freq", 1e4), window=config.get("sliding_window"))
    interval = config.get("sliding_window_pattern", Size, 6)
    layers = config.layers({FULL: full, SLIDING: sliding}, lambda index: SLIDING if (index + 1) % interval else FULL)
    return _gemma(config, layers, qk_norm="head")


def _phi3(config: Config) -> Architecture:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rope = config.get("rope_scaling", dict | None) or config.get("rope_parameters", dict | None) or {}
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its earlier names
        rope = rope | {"rope_type": "longrope"}
    rotary = config.rotary({**config.fields, "rope_scaling": rope}, is_partial=True)
    layers = [Layer(rotary=rotary, window=config.get("sliding_window", Size | None))] * config.depth
    return config.architecture(layers, names=Names(qkv="qkv_proj", first=("gate_up_proj",)))


def _gpt2(config: Config) -> Architecture:
    sizes = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
    config = config.with_defaults(activation_function="gelu_new").with_aliases(
        **sizes, max_position_embeddings="n_positions"
    )
    config.refuse("add_cross_attention")
    scale = config.head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    shrinks = config.flag("scale_attn_by_inverse_layer_idx")
    parts = "transformer.wte", "transformer.wpe", "transformer.h", "transformer.ln_f", ("ln_1", None, "ln_2", None)
    return config.architecture(
        (Layer(scale=scale / (index * shrinks + 1)) for index in range(config.depth)),
        intermediate=config.get("n_inner", Size | None) or 4 * config.get("hidden_size"),
        activation=config.activation("activation_function"),
        epsilon=config.get("layer_norm_epsilon", float, 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        names=Names(*parts, attention="attn", qkv="c_attn", output="c_proj", first=("c_fc",), last="c_proj"),
        norm="layer",
        is_gated=False,
        **dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias", "input_major"), True),
    )


def _lfm2(config: Config) -> Architecture:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=128000, rope_theta=1e6)
    config = config.with_aliases(tie_word_embeddings="tie_embedding", intermediate_size="block_ff_dim")
    width = config.get("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        width = int(2 * width / 3)
        if (factor := config.get("block_ffn_dim_multiplier", Positive | None, 1.0)) is not None:
            multiple = config.get("block_multiple_of", Size, 256)
            width = math.ceil(int(factor * width) / multiple) * multiple
    full = config.get("full_attn_idxs", list[int] | None)
    kinds = {FULL: Layer(rotary=config.rotary()), "conv": Layer("convolution")}
    names = Names(final_norm="model.embedding_norm", norms=("operator_norm", None, "ffn_norm", None), output="out_proj")
    return config.architecture(
        config.layers(kinds, lambda index: FULL if full is None or index in full else "conv"),
        intermediate=width,
        activation="silu",
        epsilon=config.get("norm_eps", float, 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        names=names._replace(
            qk_norms=("q_layernorm", "k_layernorm"), mlp="feed_forward", first=("w1", "w3"), last="w2"
        ),
        qk_norm="head",
        taps=config.get("conv_L_cache", Size, 3),
        convolution_bias=config.flag("conv_bias"),
    )


def _gpt_oss(config: Config) -> Architecture:
    yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
    config = config.with_defaults(head_dim=64, num_key_value_heads=8, sliding_window=128, rms_norm_eps=1e-5)
    config = config.with_defaults(max_position_embeddings=131072, rope_theta=150000.0)
    config = replace(config, fields={**config.fields, "rope_parameters": config.fields.get("rope_parameters") or yarn})
    clamp = config.get("swiglu_alpha", float, 1.702), config.get("swiglu_limit", Positive, 7.0)
    experts = _experts(config.with_defaults(num_experts_per_tok=4), config.get("intermediate_size"), clamp=clamp)
    layers = config.attention_layers(lambda index: index % 2 == 0, has_experts=True)
    return config.architecture(layers, experts=experts, has_sinks=True, **_attention_bias(config, True))


FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
    "gpt_oss": _gpt_oss,
    "granite": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "ministral": _mistral,
    "ministral3": _ministral3,
    "mistral": _mistral,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_5_moe_text": _qwen3_5_moe,
    "qwen3_5_text": _qwen3_5,
    "qwen3_moe": _qwen3_moe,
    "qwen3_next": _qwen3_next,
    "smollm3": _smollm3,
}
# Models that also take images, with the family of their `text_config` if that names none.
_WITH_VISION = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_DECODER_CLASSES = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"


def language_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of the decoder, which a model that also takes images keeps in a section of their own."""
    kind, section = fields.get("model_type"), fields.get("text_config")
    if not isinstance(kind, str) or kind not in _WITH_VISION or not isinstance(section, dict):
        return fields
    outer = {name: value for name, value in fields.items() if name == "tie_word_embeddings" or "_token_id" in name}
    return (
        fields | {"model_type": _WITH_VISION[kind]} | section | {name: x for name, x in outer.items() if x is not None}
    )


def read_architecture(fields: dict[str, Any], path: Path, other_families: Iterable[str] = ()) -> Architecture:
    """Checks the `language_fields` of the config file at `path`. An error names `other_families` as converting too."""
    family, config = fields.get("model_type"), Config(fields, path)
    if not isinstance(family, str):
        raise PackageError(f"{path}: has no model_type, so it is not a Hugging Face model config")
    if family not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, *other_families]))
        raise UnsupportedError(f"{path}: model_type is '{family}', and accel converts {known}. {advice(family)}")
    classes = config.get("architectures", list[str] | None)
    if classes and not any(name.endswith(_DECODER_CLASSES) for name in classes):
        raise UnsupportedError(f"{path}: {classes[0]} is not a causal language model")
    if config.get("is_causal", bool | None) is False:
        raise UnsupportedError(f"{path}: is_causal is false, so it is not a causal language model")
    config.refuse("per_layer_config")
    method = (config.get("quantization_config", dict | None) or {"quant_method": "none"}).get("quant_method")
    if method != "none" and (family, method) != ("gpt_oss", "mxfp4"):
        raise UnsupportedError(
            f"{path}: quantization_config: accel converts float checkpoints, so use this one's source"
        )
    return FAMILIES[family](config)
