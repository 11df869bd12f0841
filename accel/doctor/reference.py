"""A Llama decoder in NumPy and float32, with no cache. It shares nothing with the engine but the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Weights = Mapping[str, np.ndarray]  # under their Hugging Face names


def log_probabilities(config: Mapping[str, Any], weights: Weights, tokens: Sequence[int], last: int) -> np.ndarray:
    """Of the token after each of the `last` final tokens, as (last, vocabulary)."""

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    x = weights["model.embed_tokens.weight"][np.asarray(tokens)]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        x = x + _attention(config, weights, f"{layer}.self_attn", norm(x, f"{layer}.input_layernorm"))
        x = x + _feed_forward(weights, f"{layer}.mlp", norm(x, f"{layer}.post_attention_layernorm"))
    logits = norm(x[-last:], "model.norm") @ weights["lm_head.weight"].T
    return _log_softmax(logits)


def _attention(config: Mapping[str, Any], weights: Weights, scope: str, x: np.ndarray) -> np.ndarray:
    length, head_dim = len(x), config["head_dim"]

    def heads(name: str) -> np.ndarray:  # (query heads, length, head_dim)
        projected = x @ weights[f"{scope}.{name}.weight"].T
        own = projected.reshape(length, -1, head_dim).transpose(1, 0, 2)
        return np.repeat(own, config["num_attention_heads"] // len(own), axis=0)

    q = _rotate(heads("q_proj"), config["rope_theta"])
    k = _rotate(heads("k_proj"), config["rope_theta"])
    scores = q @ k.transpose(0, 2, 1) / head_dim**0.5
    scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    attended = np.exp(_log_softmax(scores)) @ heads("v_proj")
    return attended.transpose(1, 0, 2).reshape(length, -1) @ weights[f"{scope}.o_proj.weight"].T


def _rotate(x: np.ndarray, theta: float) -> np.ndarray:
    _, length, head_dim = x.shape
    angles = np.outer(np.arange(length), theta ** -(np.arange(0, head_dim, 2) / head_dim))
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _feed_forward(weights: Weights, scope: str, x: np.ndarray) -> np.ndarray:
    gate = x @ weights[f"{scope}.gate_proj.weight"].T
    up = x @ weights[f"{scope}.up_proj.weight"].T
    silu = gate / (1 + np.exp(-gate))
    return (silu * up) @ weights[f"{scope}.down_proj.weight"].T


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
