"""The families that have an encoder: of text, of speech or of images."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from accel.convert.config import Config
from accel.convert.encoders import bart, bert, idefics, t5
from accel.convert.recipe import Recipe

ENCODER_FAMILIES: Mapping[str, Callable[[Config], Recipe]] = {
    "bart": bart.bart,
    "bert": bert.bert,
    "distilbert": bert.distilbert,
    "idefics3": idefics.idefics3,
    "mpnet": bert.mpnet,
    "mt5": t5.mt5,
    "roberta": bert.roberta,
    "smolvlm": idefics.idefics3,
    "t5": t5.t5,
    "whisper": bart.whisper,
    "xlm-roberta": bert.roberta,
}


def encoder_recipe(config: Config) -> Recipe:
    config.refuse("quantization_config", "pruned_heads")
    return ENCODER_FAMILIES[config.get("model_type", str)](config)
