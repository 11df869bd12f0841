"""How a checkpoint becomes a package: which graphs there are, and which of its tensors go into them."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from accel.convert.architecture import HEAD, Architecture, Names
from accel.convert.builder import Built
from accel.convert.graph import build_decoder
from accel.convert.weights import LazyTensor, Tensors, checkpoint_tensors
from accel.errors import UnsupportedError

log = logging.getLogger(__name__)

GRAPH = "model.onnx"
_BESIDE_A_DECODER = {
    r"(model\.)?(visual|vision_tower|multi_modal_projector)\.": "the vision encoder, so it takes no images",
    r"(model\.)?mtp\.": "the layers that predict further tokens",
}
_LANGUAGE_PART = re.compile(r"^(model\.language_model|language_model\.model)\.")


@dataclass(frozen=True)
class Recipe:
    graphs: Mapping[str, Callable[[Tensors, np.dtype | None], Built]]  # by file name, with `GRAPH` last
    vocabulary: int
    context: int
    rename: Callable[[str], str] = str  # from a checkpoint's name for a tensor to the graphs'
    tied: Mapping[str, str] = field(default_factory=dict)  # a tensor, and the one that it may be a copy of
    left_out: Mapping[str, str] = field(default_factory=dict)  # a pattern of names, and what those tensors are
    decoder: Architecture | None = None  # if the model is a decoder and no more

    def used_weights(self, tensors: Tensors) -> dict[str, LazyTensor]:
        """Those of `tensors` that the graphs are made of, each checked against its place there."""
        for build in self.graphs.values():
            build(tensors, None)
        return tensors.taken

    def checkpoint_weights(self, folder: Path) -> dict[str, LazyTensor]:
        """The weights of the checkpoint in `folder`. Any that the graphs do not use is a warning or an error."""
        tensors = {self.rename(name): tensor for name, tensor in checkpoint_tensors(folder).items()}
        for name in filter(tensors.__contains__, self.tied):
            original = tensors.setdefault(self.tied[name], tensors[name])
            # As in transformers, weights that differ overrule a config that ties them.
            if original is tensors[name] or np.array_equal(original.load(), tensors[name].load()):
                del tensors[name]
        weights = self.used_weights(Tensors(tensors, folder))
        unused = sorted(set(tensors) - set(weights))
        for pattern, part in self.left_out.items():
            if names := [name for name in unused if re.match(pattern, name)]:
                log.warning("%s: converts without %s: %d tensor(s), such as '%s'", folder, part, len(names), names[0])
                unused = sorted(set(unused) - set(names))
        if unused:
            problem = f"the architecture in config.json has no place for {len(unused)} tensor(s), such as '{unused[0]}'"
            raise UnsupportedError(f"{folder}: {problem}")
        return weights


def decoder_recipe(architecture: Architecture) -> Recipe:
    return Recipe(
        {GRAPH: partial(build_decoder, architecture)},
        architecture.vocabulary,
        architecture.context,
        rename=partial(_plain_name, architecture.names),
        tied={HEAD: f"{architecture.names.embedding}.weight"} if architecture.tied else {},
        left_out=_BESIDE_A_DECODER,
        decoder=architecture,
    )


def _plain_name(names: Names, name: str) -> str:
    """The name in a causal language model, if the checkpoint is that of its body or of a model around it."""
    name = _LANGUAGE_PART.sub("model.", name).removeprefix("language_model.")
    body = names.layers.split(".")[0]
    parts = names.embedding, names.positions, names.layers, names.final_norm
    return f"{body}.{name}" if any(f"{body}.{name}".startswith(f"{part}.") for part in parts) else name
