"""Plans an encoder-only model: its graph, its head and its limits. No weight of the graph is read."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp

from accel.api import loading
from accel.api.pooling.heads import choose_head, text_encoder
from accel.api.pooling.params import PoolerConfig, PoolingParams, Task
from accel.api.pooling.prompts import Prompter
from accel.engine.pooling import Head
from accel.errors import PackageError, RequestError, UnsupportedError
from accel.model.encoder import EncoderModel, plan_encoder
from accel.options import EngineOptions
from accel.package import Package
from accel.package.pooling import TextRules, default_dimensions, read_text_rules, score_activation
from accel.text import load_tokenizer
from accel_kernels.backend import resolve

log = logging.getLogger(__name__)

# No prefix is ever shared, so turning that off is honoured too.
OPTIONS = ("backend", "dtype", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching")
USUAL_MAX_LEN = 512  # for a model that states none


@dataclass(frozen=True)
class PoolingPlan:
    package: Package
    options: EngineOptions
    model: EncoderModel
    head: Head
    prompter: Prompter
    is_classifier: bool
    dimensions: int  # these two hold for a request that does not say
    use_activation: bool
    pooling_reason: str

    @property
    def width(self) -> int:
        return self.head.width(self.model)

    @property
    def tasks(self) -> tuple[Task, ...]:
        if not self.is_classifier:
            return "embed", "rerank"
        return ("classify", "rerank") if self.width == 1 else ("classify",)

    def check_task(self, task: Task) -> None:
        if task not in self.tasks:
            labels = f"{self.width} label{'s' if self.width > 1 else ''}"
            kind = f"a classifier with {labels}" if self.is_classifier else "an embedding model"
            raise RequestError(f"the model is {kind}, so it cannot {task}; it can {' and '.join(self.tasks)}")

    def vector_settings(self, params: Any) -> tuple[int, bool]:
        """How many dimensions a request keeps, and whether it takes the activation."""
        if not isinstance(params, PoolingParams):
            raise RequestError(f"pooling_params must be PoolingParams, not {type(params).__name__}")
        params.check()
        if params.dimensions is not None and self.is_classifier:
            raise RequestError("dimensions is for an embedding model, and this is a classifier")
        dimensions = int(params.dimensions or self.dimensions)
        if dimensions > self.width:
            raise RequestError(f"dimensions is {dimensions}, but the model's embeddings have {self.width}")
        return dimensions, self.use_activation if params.use_activation is None else params.use_activation

    def describe(self) -> dict[str, Any]:
        model, head, folder = self.model, self.head, self.package.text_folder
        weights = jax.tree.leaves((model.weight_shapes(), [(layer.weight, layer.bias) for layer in head.dense]))
        return {
            "path": model.path,
            "reason": model.reason,
            "backend": model.backend,
            "device": jax.local_devices()[0].device_kind,
            "dtype": model.dtype.name,
            "memory": {"weights_bytes": sum(weight.size * weight.dtype.itemsize for weight in weights)},
            "max_model_len": self.prompter.max_len,
            "longer_texts": "cut" if self.prompter.rules.truncates else "refused",
            "tokenizer": folder and str(folder),
            "tasks": list(self.tasks),
            "output": head.output,
            "pooling": [*head.modes, *["dense"] * len(head.dense)],
            "pooling_reason": self.pooling_reason,
            "activation": head.activation if self.use_activation else "identity",
            "labels" if self.is_classifier else "dimensions": self.dimensions,
        }


def plan_pooling(
    package: Package, options: EngineOptions, tokenizer: str | os.PathLike[str] | None, pooler_config: Any
) -> PoolingPlan:
    _refuse_decoder_options(options)
    config, graph = PoolerConfig.of(pooler_config), text_encoder(package)
    if graph is None:
        raise UnsupportedError(f"{package.root} is not an encoder alone: one pass of one graph that takes token ids")
    choice, rules = choose_head(package, graph, config), read_text_rules(package.configs)
    head = choice.head
    model = plan_encoder(
        graph,
        {head.output: 1 if head.modes else None},
        max_len=_max_len(package, rules, options),
        backend=resolve(options.backend),
        dtype=None if options.dtype_name is None else jnp.dtype(options.dtype_name),
        identity=ascii((os.path.abspath(graph.source), graph.files)),
    )
    assert model.max_len is not None
    if options.max_model_len is not None and options.max_model_len > model.max_len:
        raise RequestError(f"max_model_len is {options.max_model_len}, but the model takes at most {model.max_len}")
    if model.path != "packed":
        log.warning("The encoder runs %s, which is slower than packed: %s", model.path, model.reason)
    _check_dense(head, model, package)
    if choice.is_classifier:
        head = replace(head, activation=score_activation(package.configs, head.width(model)))
    stated = None if choice.is_classifier else config.dimensions or default_dimensions(package.configs)
    text_folder = package.text_folder if tokenizer is None else loading.tokenizer_folder(tokenizer)
    loaded = None if text_folder is None else load_tokenizer(text_folder)
    plan = PoolingPlan(
        package=package,
        options=options,
        model=model,
        head=head,
        prompter=Prompter.of(model.graph, loaded, rules, model.max_len),
        is_classifier=choice.is_classifier,
        dimensions=stated or head.width(model),
        use_activation=choice.use_activation,
        pooling_reason=choice.reason,
    )
    plan.vector_settings(PoolingParams())
    return plan


def _refuse_decoder_options(options: EngineOptions) -> None:
    changed = [option.name for option in fields(options) if getattr(options, option.name) != option.default]
    if unused := [name for name in changed if name not in OPTIONS]:
        raise UnsupportedError(f"a model that is an encoder alone has no option {', '.join(unused)}")


def _max_len(package: Package, rules: TextRules, options: EngineOptions) -> int:
    """The length to plan for. The caller's may exceed the one that the model was tuned for, but not its context."""
    wanted = options.max_model_len or rules.max_tokens or package.max_model_len or USUAL_MAX_LEN
    return min(wanted, package.max_model_len or wanted)


def _check_dense(head: Head, model: EncoderModel, package: Package) -> None:
    width = model.widths[head.output] * len(head.modes)
    for layer in head.dense:
        outputs, inputs = layer.weight.shape
        if inputs != width:
            raise PackageError(f"{package.root}: a Dense module takes {inputs} dimensions, but is given {width}")
        width = outputs
