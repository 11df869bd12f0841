"""A Hugging Face `config.json`, and the skeleton that most families read from it in the same way."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from accel.convert.architecture import Architecture, Layer
from accel.convert.rotary import Rotary, read_rotary
from accel.errors import PackageError, UnsupportedError

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
MOST_LAYERS = 4096
Depth = Annotated[int, msgspec.Meta(gt=0, le=MOST_LAYERS)]
FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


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


@dataclass(frozen=True)
class Config:
    fields: Mapping[str, Any]
    path: Path

    def with_defaults(self, **defaults: Any) -> Config:
        """What transformers assumes for the fields that the file leaves out."""
        return replace(self, fields={**defaults, **self.fields})

    def with_aliases(self, **aliases: str) -> Config:
        """Each field has the value of its alias, if the file gives that."""
        given = {name: self.fields[alias] for name, alias in aliases.items() if alias in self.fields}
        return replace(self, fields={**self.fields, **given})

    def get(self, name: str, kind: Any = Size, default: Any = None) -> Any:
        try:
            return msgspec.convert(self.fields.get(name, default), kind)
        except msgspec.ValidationError as error:
            raise PackageError(f"{self.path}: {name}: {error if name in self.fields else 'is missing'}") from None

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.get(name, bool | None, default))

    def refuse(self, *names: str) -> None:
        """Refuses these fields unless they are unset."""
        for name in filter(self.fields.get, names):
            raise UnsupportedError(f"{self.path}: {name} is {self.fields[name]!r:.60}, which accel does not convert")

    def model_class(self, *endings: str) -> str | None:
        """Which of `endings` the checkpoint's class has; None if it names no class. Any other class is refused."""
        classes = self.get("architectures", list[str] | None)
        if not classes:
            return None
        for ending in filter(classes[0].endswith, endings):
            return ending
        known = ", ".join(f"*{ending}" for ending in endings)
        raise UnsupportedError(f"{self.path}: architectures is {classes[0]}; of this family accel converts {known}")

    def activation(self, name: str = "hidden_act", allowed: Iterable[str] = _ACTIVATIONS) -> Any:
        if (given := self.get(name, str, "silu")) not in allowed:
            raise UnsupportedError(f"{self.path}: {name} is '{given}'; accel converts {', '.join(allowed)}")
        return _ACTIVATIONS[given]

    @property
    def depth(self) -> int:
        return self.get("num_hidden_layers", Depth)

    @property
    def head_size(self) -> int:
        return self.get("head_dim", Size | None) or self.get("hidden_size") // self.get("num_attention_heads")

    def rotary(self, fields: Mapping[str, Any] | None = None, is_partial: bool = False) -> Rotary:
        if self.head_size % 2 or not self.head_size:
            raise PackageError(f"{self.path}: rotary embeddings need an even head size, and it is {self.head_size}")
        positions = self.get("max_position_embeddings")
        return read_rotary(self.fields if fields is None else fields, self.head_size, positions, self.path, is_partial)

    def layers(self, kinds: Mapping[str, Layer], kind_of: Callable[[int], str]) -> tuple[Layer, ...]:
        """The layers that `layer_types` lists, or else of the kind that `kind_of` gives for each index."""
        types = self.get("layer_types", list[str] | None) or list(map(kind_of, range(self.depth)))
        if len(types) != self.depth:
            raise PackageError(f"{self.path}: layer_types has {len(types)} entries for {self.depth} layers")
        if unknown := sorted(set(types) - set(kinds)):
            raise UnsupportedError(f"{self.path}: layer_types has '{unknown[0]}'; accel converts {', '.join(kinds)}")
        return tuple(kinds[kind] for kind in types)

    def attention_layers(
        self, slides: Callable[[int], bool], has_window: bool = True, **form: Any
    ) -> tuple[Layer, ...]:
        """Full and sliding layers that are otherwise alike."""
        full = Layer(rotary=self.rotary(), **form)
        sliding = full._replace(window=self.get("sliding_window", Size | None) if has_window else None)
        return self.layers({FULL: full, SLIDING: sliding}, lambda index: SLIDING if slides(index) else FULL)

    def architecture(self, layers: Iterable[Layer], **blocks: Any) -> Architecture:
        """The usual sizes, with `blocks` in place of Llama's."""
        heads = self.get("num_attention_heads")
        kv_heads = self.get("num_key_value_heads", Size | None) or heads
        if heads % kv_heads:
            raise PackageError(
                f"{self.path}: num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})"
            )
        readers: dict[str, Callable[[], Any]] = {
            "intermediate": lambda: self.get("intermediate_size"),
            "activation": self.activation,
            "epsilon": lambda: self.get("rms_norm_eps", float, 1e-6),
            "tied": lambda: self.flag("tie_word_embeddings"),
        }
        usual = {name: read() for name, read in readers.items() if name not in blocks}
        sizes = self.get("vocab_size"), self.get("hidden_size")
        shape = {"heads": heads, "kv_heads": kv_heads, "head_size": self.head_size, "layers": tuple(layers)}
        return Architecture(*sizes, positions=self.get("max_position_embeddings"), **shape, **usual, **blocks)  # type: ignore[arg-type, misc]
