"""What the JSON files beside a graph say: its ports, stop tokens, context limit and sampling defaults."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from accel.errors import PackageError, UnsupportedError
from accel.package.dialects import section, typed
from accel.package.documents import read_json
from accel.package.facts import GenerationDefaults, ModelIo, StatePair, TokenId
from accel.package.graph import Graph
from accel.package.layout import GENAI_CONFIG

_LIMITS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_EOS_SPELLINGS = ("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|im_end|>", "<end_of_turn>")


@dataclass(frozen=True)
class Configs:
    """The usual files, each taken from the first of `folders` that has it and read when it is first needed."""

    folders: Sequence[Path]
    _documents: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def find(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def document(self, name: str) -> dict[str, Any]:
        if name not in self._documents:
            path = self.find(name)
            self._documents[name] = read_json(path) if path else {}
        return self._documents[name]

    def get(self, name: str, path: str, kind: Any) -> Any:
        """The field at the dotted `path` of a file, checked to be a `kind`; None if it is absent."""
        value = section(self.document(name), *path.split("."))
        return None if value is None else typed(value, kind, f"{self.find(name)}: {path}")

    def model_setting(self, key: str, kind: Any) -> Any:
        """A setting of the language model, which a multimodal config keeps in a section of its own."""
        value = self.get("config.json", key, kind)
        return self.get("config.json", f"text_config.{key}", kind) if value is None else value

    def eos_token_ids(self) -> list[int]:
        ids = TokenId | list[TokenId]
        generation = self.get("generation_config.json", "eos_token_id", ids)
        found = [
            self.get(GENAI_CONFIG, "model.eos_token_id", ids),
            self.model_setting("eos_token_id", ids) if generation is None else generation,
            self._tokenizer_eos(),
        ]
        return [token for one in found if one is not None for token in (one if isinstance(one, list) else [one])]

    def well_known_eos(self) -> list[int]:
        """The last resort, for a package that has a tokenizer and nothing else."""
        return [token for token in map(self._token_id, _EOS_SPELLINGS) if token is not None]

    def _tokenizer_eos(self) -> int | None:
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            token = self.get(name, "eos_token", str | dict[str, Any])
            if token:
                return self._token_id(token if isinstance(token, str) else str(token.get("content")))
        return None

    def _token_id(self, text: str) -> int | None:
        added = self.get("tokenizer_config.json", "added_tokens_decoder", dict[str, dict[str, Any]]) or {}
        for key, token in added.items():
            if token.get("content") == text and key.isdecimal():
                return int(key)
        for token in self.get("tokenizer.json", "added_tokens", list[dict[str, Any]]) or ():
            if token.get("content") == text:
                return typed(token.get("id"), int, f"{self.find('tokenizer.json')}: the id of {text}")
        token = section(self.document("tokenizer.json"), "model", "vocab", text)
        return token if isinstance(token, int) else None

    def context_limit(self) -> int | None:
        limits = [self.get(GENAI_CONFIG, "model.context_length", int), *(self.model_setting(k, int) for k in _LIMITS)]
        return min((limit for limit in limits if limit is not None and limit > 0), default=None)

    def head_size(self) -> int | None:
        size = Annotated[int, Meta(ge=1)]
        stated = self.get(GENAI_CONFIG, "model.decoder.head_size", size) or self.model_setting("head_dim", size)
        hidden, heads = self.model_setting("hidden_size", size), self.model_setting("num_attention_heads", size)
        return stated or (hidden // heads if hidden and heads else None)

    def generation(self, declared: GenerationDefaults) -> GenerationDefaults:
        """Each setting from the manifest, else from genai_config.json, else from generation_config.json."""
        settings = {name: getattr(declared, name) for name in declared.__struct_fields__}
        for name, path in ((GENAI_CONFIG, ("search",)), ("generation_config.json", ())):
            stated = {key: section(self.document(name), *path, key) for key in settings}
            found = typed(stated, GenerationDefaults, str(self.find(name)))
            settings = {key: getattr(found, key) if value is None else value for key, value in settings.items()}
        return GenerationDefaults(**settings)

    def genai_io(self, inputs: Collection[str]) -> ModelIo:
        """The ports that genai_config.json names. It lists some that a graph may lack, so the graph filters them."""
        given = self.get(GENAI_CONFIG, "model.decoder.inputs", dict[str, str]) or {}
        returned = self.get(GENAI_CONFIG, "model.decoder.outputs", dict[str, str]) or {}

        def pairs(*parts: str) -> dict[str, str]:
            named = {
                given[f"past_{part}names"].replace("%d", layer): returned[f"present_{part}names"].replace("%d", layer)
                for layer in map(str, range(len(inputs)))
                for part in parts
                if f"past_{part}names" in given and f"present_{part}names" in returned
            }
            return {past: present for past, present in named.items() if past in inputs}

        caches = pairs("key_", "value_", "")
        ports = {role: port for role, port in given.items() if port in inputs}
        return ModelIo(
            token_input=ports.get("input_ids"),
            attention_mask_input=ports.get("attention_mask"),
            position_ids_input=ports.get("position_ids"),
            logits_output=returned.get("logits"),
            kv_inputs=tuple(caches),
            kv_outputs=tuple(caches.values()),
            state_pairs=tuple(StatePair(*pair) for pair in pairs("conv_", "recurrent_").items()),
        )

    def check_experts(self, graph: Graph) -> None:
        """Refuses quantised experts that were exported for CUDA, whose bytes are shuffled with no sign in the graph."""
        if any(node.op == "QMoE" and node.attributes.get("weights_prepacked") != 0 for node in graph.nodes):
            providers = self.get(GENAI_CONFIG, "model.decoder.session_options.provider_options", list[dict[str, Any]])
            if any("cuda" in provider for provider in providers or ()):
                raise UnsupportedError(
                    f"{graph.source}: its QMoE weights are shuffled for onnxruntime's CUDA kernels; export with "
                    "`-e cpu`, which accel runs on a GPU too"
                )


def genai_companions(path: Path) -> dict[str, str]:
    """The encoders that a genai_config.json names, as `layout.companions` calls them."""
    configs = Configs([path.parent])
    named = {part: configs.get(path.name, f"model.{part}.filename", str) for part in ("encoder", "vision")}
    return {part: name for part, name in named.items() if name}


def genai_graphs(path: Path) -> list[str]:
    """The decoder that a genai_config.json names, then its embedding graph if it has one."""
    configs = Configs([path.parent])
    decoder = configs.get(path.name, "model.decoder.filename", str)
    if not decoder and configs.get(path.name, "model.decoder.pipeline", Any):
        raise UnsupportedError(f"{path}: model.decoder.pipeline: a decoder split into stages is not supported")
    if not decoder:
        raise PackageError(f"{path}: model.decoder.filename is missing")
    return [decoder, *filter(None, [configs.get(path.name, "model.embedding.filename", str)])]
