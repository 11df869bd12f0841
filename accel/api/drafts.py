"""Finds and plans the draft model that `speculative_config` asks for: a model of its own, or the package's proposer."""

from __future__ import annotations

import logging
import math
from dataclasses import replace

from accel.api import loading
from accel.errors import AccelError, RequestError
from accel.model import Model
from accel.options import EngineOptions
from accel.package import Package, find_decoder
from accel.speculation import Speculation
from accel.text import load_tokenizer

log = logging.getLogger(__name__)

SAMPLE = "The quick brown fox, 1234567890 times:\n\n    def jump(x): return x  # naïve 世界"


def with_draft(package: Package, model: Model, options: EngineOptions) -> Model:
    """`model`, with the draft model of `options` if they have one."""
    config = options.speculation
    if config is None or not config.drafts or not model.can_rewind:  # `build_engine` refuses the last
        return model
    try:
        return replace(model, draft=_plan_draft(package, model, config, options))
    except AccelError as error:  # as an `UnsupportedError`, it would send a workflow down the literal path
        raise RequestError(f"speculative_config: the draft model: {error}") from None


def _plan_draft(package: Package, target: Model, config: Speculation, options: EngineOptions) -> Model:
    if config.model is None:
        own, component = package, _proposer(package, config)
    else:
        own, component = loading.open_model(config.model, config.file, config.revision), None
        _check_tokenizers(package, own)
    options = replace(options, max_model_len=target.max_len, cascade_attention=False, activation_dtype="auto")
    options = replace(options, enable_lora=False)
    draft = loading.plan_quietly(own, find_decoder(own, component), options, dense=False)
    if not draft.can_rewind:
        raise RequestError("not all its state is in pages, so it cannot undo a wrong guess")
    if _reach(draft) > _reach(target):
        raise RequestError(f"it looks further back than the {_reach(target)} tokens that the model keeps")
    draft = replace(draft, int8_activations=target.int8_activations and draft.is_quantised)
    for caveat in loading.slower_products(draft):
        if caveat not in loading.slower_products(target):
            log.warning("In the draft model, %s", caveat)
    return draft


def _reach(model: Model) -> float:
    return model.groups[model.widest_group].window or math.inf


def _proposer(package: Package, config: Speculation) -> str:
    """The component that the manifest's `speculative` section names, if it is an ordinary decoder."""
    section, source = package.manifest.speculative, package.manifest.source
    if section is None:
        raise RequestError(f"{source} has no `speculative` section, so name a model, or use the method ngram")
    execution = section.proposal_execution or {}
    unmet = {
        "vocabulary of the kind 'mapped'": section.vocabulary.get("kind") not in ("identical", "subset"),
        "port_bindings": section.port_bindings,
        "shared_state": section.shared_state,
        "shared_weights": section.shared_weights,
        "proposal_execution.folded_carry_output": execution.get("folded_carry_output"),
    }
    if names := [name for name, value in unmet.items() if value]:
        raise RequestError(f"{source}: speculative has {', '.join(names)}; only a decoder of its own can draft")
    if config.num_speculative_tokens > section.max_proposal_width:
        raise RequestError(
            f"{source}: speculative.max_proposal_width is {section.max_proposal_width}, "
            f"and num_speculative_tokens is {config.num_speculative_tokens}"
        )
    return section.proposer


def _check_tokenizers(target: Package, draft: Package) -> None:
    """Models of one family differ in their reserved tokens, so it is a text's ids that are compared."""
    folders = [package.text_folder for package in (target, draft) if package.text_folder]
    if len({tuple(load_tokenizer(folder).encode(SAMPLE, add_special_tokens=False)) for folder in folders}) > 1:
        raise RequestError(f"its tokenizer in {folders[1]} is not the model's, so no guess would be right")
