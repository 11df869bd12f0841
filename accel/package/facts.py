"""The sections of a manifest that describe the model, its tokens and its sampling, rather than what runs."""

from __future__ import annotations

from typing import Annotated, Any, Literal, dataclass_transform

from msgspec import Meta, Struct, field

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """A part of a manifest: immutable, and strict about the fields that it takes."""


class StaticCacheIo(Record):
    key_cache_inputs: tuple[str, ...]
    key_cache_outputs: tuple[str, ...]
    value_cache_inputs: tuple[str, ...]
    value_cache_outputs: tuple[str, ...]
    write_indices_input: str
    kv_sequence_length_input: str


class StatePair(Record):
    input: str
    output: str
    init: Literal["zeros"] = "zeros"
    update: Literal["replace"] = "replace"


class ModelIo(Record):
    """The flat dialect: the ports of one decoder graph."""

    token_input: str | None = None
    inputs_embeds_input: str | None = None
    attention_mask_input: str | None = None
    position_ids_input: str | None = None
    logits_output: str | None = None
    hidden_output: str | None = None
    kv_inputs: tuple[str, ...] = ()
    kv_outputs: tuple[str, ...] = ()
    static_cache: StaticCacheIo | None = None
    sequence_source: Literal["token_ids", "inputs_embeds"] | None = None
    kv_ownership: Literal["owned", "shared"] | None = None
    kv_update: str | None = None
    kv_layout: str | dict[str, Any] | None = None
    aliasing: Literal["permitted", "required", "forbidden"] | None = None
    inputs: tuple[dict[str, Any], ...] = ()  # these two repeat the graph, which is the authority
    outputs: tuple[dict[str, Any], ...] = ()
    optional_inputs: dict[str, Any] = {}
    state_pairs: tuple[StatePair, ...] = ()
    cross_kv_inputs: tuple[str, ...] = ()
    cross_kv_outputs: tuple[str, ...] = ()
    encoder_hidden_states_input: str | None = None
    audio_features_input: str | None = None


class Model(Record):
    max_sequence_length: Annotated[int, Meta(ge=1)] | None = None
    vocab_size: int | None = None
    io: ModelIo | None = None
    architecture: str | None = None
    attention: dict[str, Any] | None = None
    mixture_of_experts: dict[str, Any] | None = None
    runtime_configurable: dict[str, Any] | None = None
    sharding: dict[str, Any] | None = None


class SpecialTokens(Record):
    eos_token_id: tuple[TokenId, ...] = ()
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    sep_token_id: int | None = None
    decoder_start_token_id: int | None = None
    image_token_id: int | None = None
    video_token_id: int | None = None
    audio_token_id: int | None = None
    vision_start_token_id: int | None = None


class TokenizerArtifact(Record):
    location: str


class Tokenizer(Record):
    special_tokens: SpecialTokens = SpecialTokens()
    algorithm: str | None = None
    vocab_size: int | None = None
    byte_level: bool = False
    artifacts: tuple[TokenizerArtifact, ...] = ()


class PackageFacts(Record):
    tokenizer: Tokenizer = Tokenizer()
    constraint_languages: tuple[dict[str, str], ...] = ()


class GenerationDefaults(Record):
    """A model's own sampling settings, with None for each that it leaves to the runtime."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_length: int | None = None
    no_repeat_ngram_size: int | None = None
    num_beams: int | None = None
    num_return_sequences: int | None = None
    length_penalty: float | None = None
    diversity_penalty: float | None = None
    early_stopping: bool | str | None = None


class Range(Record):
    minimum: float | None = None
    maximum: float | None = None


class Override(Record):
    input: str
    constraint: Range | None = None


class Generation(Record):
    defaults: GenerationDefaults = GenerationDefaults()
    overrides: dict[str, Override] = {}


class Profile(Record):
    kind: str
    version: str
    outputs: dict[str, str] = {}
    requirement: Literal["required", "ignorable"] = "required"
    generation_affecting: bool = False
    batch_invariance: str | None = None
    decoding: dict[str, Any] | None = None
    pooling: dict[str, Any] | None = None


class Speculative(Record):
    """Labels the parts of a speculative workflow; the steps alone say what runs."""

    proposer: str
    target: str
    vocabulary: dict[str, Any]
    max_proposal_width: int
    distribution_preserving: bool = False
    proposal_execution: dict[str, Any] | None = None
    port_bindings: dict[str, str] = {}
    rollback_state: tuple[str, ...] = ()
    shared_state: tuple[str, ...] = ()
    shared_weights: tuple[str, ...] = ()
