"""Finds the graph of an encoder-only package, and chooses the output to read and what to do with it."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from accel.api.pooling.params import PoolerConfig
from accel.api.pooling.prompts import UNBOUNDED, Table
from accel.engine.pooling import Head
from accel.errors import RequestError, UnsupportedError
from accel.model.encoder import ports
from accel.package import Package, roles
from accel.package.flow import Flow
from accel.package.graph import Graph, Port
from accel.package.manifest import Emit, Invoke, Onnx, Sequence, walk
from accel.package.pooling import read_pooling

log = logging.getLogger(__name__)

_STATES = ("last_hidden_state", "token_embeddings")
_TOKEN_HEADS = {
    "ForMaskedLM": "a masked language model",
    "ForPreTraining": "a masked language model",
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "an extractive question-answering model",
}


@dataclass(frozen=True)
class Choice:
    """A head, and what it does unless a request says otherwise."""

    head: Head
    is_classifier: bool  # its activation is then still to be chosen, by the number of labels
    use_activation: bool
    reason: str


def text_encoder(package: Package) -> Graph | None:
    """The package's graph, if its workflow is one pass of a graph that takes token ids and keeps no state."""
    workflow = package.manifest.workflow
    steps = [step for _, step in walk(workflow.steps) if not isinstance(step, Emit | Sequence)]
    if len(steps) != 1 or not isinstance(steps[0], Invoke):
        return None
    if not isinstance(workflow.components[steps[0].component].implementation, Onnx):
        return None
    graph = package.graph(steps[0].component)
    tokens = ports.token_port(graph)
    takes_text = tokens is not None and (tokens.name == "input_ids" or Table.of(Flow(graph), tokens).rows < UNBOUNDED)
    return graph if takes_text else None


def is_encoder_only(package: Package) -> bool:
    """Whether the package is for `embed`, `classify` and `rerank`. A decoder exported without its past is not."""
    graph = text_encoder(package)
    if graph is None:
        return False
    return any(_outputs(package, graph)) or _token_head(package) is not None


def choose_head(package: Package, graph: Graph, config: PoolerConfig) -> Choice:
    states, embeddings, logits = _outputs(package, graph)
    pooling = read_pooling(package.manifest, package.configs, with_dense=not embeddings or config.mode is not None)
    if pooling.outputs:
        states = [_profile_output(package, graph, pooling.outputs, pooling.source)]
    if config.mode is not None or pooling.outputs is not None:
        if not states and (embeddings or logits):
            asker = "pooler_config" if config.mode else pooling.source
            raise RequestError(f"{asker} asks for pooling, but {graph.source} has no output with a row for each token")
        embeddings, logits = [], []
    if logits and not (pooling.modes and (states or embeddings)):
        if config.dimensions is not None:
            raise RequestError(f"dimensions is for an embedding model, and {graph.source} is a classifier")
        return Choice(Head(logits[0], (), (), "identity"), True, config.use_activation is not False, "its own logits")

    normalize = pooling.normalize if config.use_activation is None else config.use_activation
    if embeddings:
        return Choice(Head(embeddings[0], (), (), "normalize"), False, bool(normalize), "the graph pools")
    if not states:
        names = ", ".join(f"'{port.name}'" for port in graph.outputs)
        raise UnsupportedError(
            f"{graph.source} is {_token_head(package) or 'a model with scores for each token'} ({names}); "
            "accel runs encoders that give hidden states, an embedding or one row of logits for a text"
        )
    normalize = normalize is not False
    modes: tuple[str, ...]
    if config.mode is not None:
        modes, reason = (config.mode,), "pooler_config"
    elif pooling.modes:
        modes, reason = pooling.modes, pooling.source
    else:
        modes, reason = (_usual_mode(package),), "the package states none"
        log.warning(
            "%s states no pooling, so it gets %s pooling%s; pooler_config=PoolerConfig(...) chooses otherwise",
            package.source.repo or package.root,
            modes[0],
            " and unit length" if normalize else "",
        )
    return Choice(Head(states[0], modes, pooling.dense, "normalize"), False, normalize, reason)


def _outputs(package: Package, graph: Graph) -> tuple[list[str], list[str], list[str]]:
    """The outputs that are hidden states, embeddings of whole texts, and logits of whole texts; the best first."""
    hidden_size = package.configs.model_setting("hidden_size", int)
    classifies = _architecture(package).endswith("ForSequenceClassification")
    lengths = {port.shape[1] for port in graph.inputs if port.shape and isinstance(port.shape[1], str)}
    states: list[str] = []
    vectors: list[str] = []
    logits: list[str] = []
    for port in filter(roles.is_float, graph.outputs):
        is_logits = "logit" in port.name.lower()
        width = port.shape[-1] if port.shape else None
        is_hidden = width == hidden_size or hidden_size is None or not isinstance(width, int)
        if _rank(port, classifies) == 3 and not is_logits and (is_hidden or port.name in _STATES):
            states.append(port.name)
        elif _rank(port, classifies) == 2 and width not in lengths:
            is_scores = is_logits or (classifies and width != hidden_size)
            (logits if is_scores else vectors).append(port.name)
    states.sort(key=lambda name: name not in _STATES)
    # Beside the hidden states, an unnamed vector is the pooler of BERT's pre-training, which is no embedding.
    embeddings = [name for name in vectors if "embed" in name.lower()] or ([] if states else vectors)
    return states, embeddings, [] if _token_head(package) else logits


def _rank(port: Port, classifies: bool) -> int:
    if port.shape is not None:
        return len(port.shape)
    return 2 if port.name not in _STATES and (classifies or "embed" in port.name or "pool" in port.name) else 3


def _profile_output(package: Package, graph: Graph, wanted: tuple[str, ...], place: str) -> str:
    """The graph's output behind the workflow's output that a profile pools."""
    steps = [step for _, step in walk(package.manifest.workflow.steps)]
    values = {step.value for step in steps if isinstance(step, Emit) and step.output in wanted}
    invoke = next(step for step in steps if isinstance(step, Invoke))
    for port in graph.outputs:
        if invoke.outputs.get(port.name) in values and roles.is_float(port) and roles.has_rank(port, 3):
            return port.name
    raise UnsupportedError(f"{place}.outputs: none of {', '.join(wanted)} has a vector for each token to pool")


def _architecture(package: Package) -> str:
    return (package.configs.get("config.json", "architectures", list[str]) or [""])[0]


def _token_head(package: Package) -> str | None:
    """What the model is, in words, if its config says that it scores each token."""
    return next((words for end, words in _TOKEN_HEADS.items() if _architecture(package).endswith(end)), None)


def _usual_mode(package: Package) -> str:
    """As in sentence-transformers: only the last token of a causal model has seen the whole text."""
    is_causal = package.configs.get("config.json", "is_causal", bool) is not False
    return "last_token" if _architecture(package).endswith("ForCausalLM") and is_causal else "mean"
