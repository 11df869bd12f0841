"""The engine's options, each declared once. `LLM`'s signature, the flags and a job's resume check follow from here.

Importing this loads neither JAX nor NumPy, so `accel --help` stays quick.
"""

from __future__ import annotations

import difflib
import inspect
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, TypeVar

from accel.errors import RequestError, UnsupportedError
from accel.speculation import Speculation, read_speculation
from accel.vllm_options import ALTERNATIVES, asks_nothing

DTYPES = {"float32": "float32", "float": "float32", "float16": "float16", "half": "float16", "bfloat16": "bfloat16"}
CACHE_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "int8": "int8"}
SIZES = "max_model_len", "max_num_seqs", "max_num_batched_tokens", "page_size", "num_pages"
MOST_LORAS, MOST_LORA_RANK = 256, 512

# What an option can change: the results, only their rounding (as the make-up of a batch does), or nothing of them.
Effect = Literal["results", "rounding", "nothing"]
Class = TypeVar("Class", bound=type)


def _option(default: Any, kind: type, effect: Effect, summary: str) -> Any:
    return field(default=default, metadata={"kind": kind, "effect": effect, "summary": summary})


@dataclass(frozen=True)
class EngineOptions:
    """Checked when made. docs/generation.md describes them."""

    backend: Any = _option("auto", str, "rounding", "auto, triton, native, xla or interpret.")  # noqa: RUF009
    dtype: Any = _option("auto", str, "results", "auto, float32, float16 or bfloat16.")  # noqa: RUF009
    max_model_len: int | None = _option(None, int, "results", "The most tokens of prompt and output together.")
    max_num_seqs: int | None = _option(None, int, "rounding", "Requests that run at once.")
    max_num_batched_tokens: int | None = _option(None, int, "rounding", "The most tokens in one step.")
    page_size: int | None = _option(None, int, "rounding", "Tokens in a page of the KV cache.")
    num_pages: int | None = _option(None, int, "nothing", "Pages in each KV pool.")
    gpu_memory_utilization: float = _option(
        0.9, float, "nothing", "The share of JAX's GPU memory to use; 0.9 by default."
    )
    enable_prefix_caching: bool = _option(
        True, bool, "nothing", "Share the pages of equal prompt prefixes; on by default."
    )
    deterministic: bool = _option(
        False, bool, "results", "Make each result bit-identical whatever else is in the batch."
    )
    tensor_parallel_size: int = _option(1, int, "rounding", "Devices to spread the model over.")
    _: KW_ONLY  # a new option goes below, since `LLM` takes those above by position too
    capture_loop: bool = _option(False, bool, "nothing", "Put the whole loop into one CUDA graph.")
    run_sampler_graph: bool = _option(
        False, bool, "rounding", "Run a package's standard sampler as written, with its sorts."
    )
    kv_cache_dtype: str = _option("auto", str, "results", "auto, or fp8 or int8 for a cache of one byte a value.")
    activation_dtype: str = _option("auto", str, "results", "auto, or int8 for a CPU's quantised products.")
    speculative_config: Any = _option(None, str, "rounding", "JSON that turns on speculative decoding.")  # noqa: RUF009
    cascade_attention: bool | None = _option(
        None, bool, "rounding", "Read a long shared prefix once for all its requests; on by default on a CPU."
    )
    num_saved_states: int | None = _option(
        None, int, "nothing", "Copies of a recurrent model's state, for shared prefixes and open sequences."
    )
    enable_lora: bool = _option(False, bool, "rounding", "Let each request name a LoRA adapter.")
    max_loras: int = _option(4, int, "nothing", "Adapters that can be in one step; 4 by default.")
    max_lora_rank: int = _option(16, int, "rounding", "The highest rank of an adapter; 16 by default.")
    num_memory_pages: int | None = _option(None, int, "nothing", "Pages for the encodings of audio, texts or images.")
    allowed_local_media_path: Any = _option(None, str, "nothing", "The folder whose media files a request may name.")  # noqa: RUF009
    limit_mm_per_prompt: Any = _option(None, str, "nothing", 'JSON such as {"image": 2}: the most in one prompt.')  # noqa: RUF009
    mm_processor_kwargs: Any = _option(None, str, "results", "JSON that overrides the image processor's settings.")  # noqa: RUF009
    reasoning_parser: str | None = _option(None, str, "results", "auto keeps a model's thinking apart from its answer.")

    @classmethod
    def of(cls, owner: str, options: dict[str, Any]) -> EngineOptions:
        """The options that a caller gave to `owner`. None is the default, and an unknown one is refused by name."""
        given = {name: value for name, value in options.items() if not asks_nothing(name, value)}
        known = [option.name for option in fields(cls)]
        refuse_options(owner, given.keys() - known, known)
        return cls(**given)

    def __post_init__(self) -> None:
        from accel_kernels.backend import resolve  # imports JAX

        for name in (*SIZES, "num_saved_states", "num_memory_pages"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1, 2**30, integer=True)
        check_number("tensor_parallel_size", self.tensor_parallel_size, 1, integer=True)
        check_number("max_loras", self.max_loras, 1, MOST_LORAS, integer=True)
        check_number("max_lora_rank", self.max_lora_rank, 1, MOST_LORA_RANK, integer=True)
        if self.enable_lora and self.tensor_parallel_size > 1:
            raise UnsupportedError("enable_lora needs tensor_parallel_size=1: adapters are not sharded")
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        if self._given_dtype not in ("auto", *DTYPES):
            raise RequestError(f"dtype must be auto, float32, float16 or bfloat16, not {self.dtype!r}")
        if not isinstance(self.kv_cache_dtype, str) or self.kv_cache_dtype not in ("auto", *CACHE_DTYPES):
            raise RequestError(f"kv_cache_dtype must be auto, fp8 or int8, not {self.kv_cache_dtype!r}")
        if self.cascade_attention not in (True, False, None):
            raise RequestError(f"cascade_attention must be True, False or None, not {self.cascade_attention!r}")
        if self.activation_dtype not in ("auto", "int8"):
            raise RequestError(f"activation_dtype must be auto or int8, not {self.activation_dtype!r}")
        _ = self.image_limits, self.processor_options
        folder = self.allowed_local_media_path
        if folder and not (isinstance(folder, str | os.PathLike) and os.path.isdir(os.path.expanduser(folder))):
            raise RequestError(f"allowed_local_media_path: {folder} is not a folder")
        if self.speculation and self.deterministic:
            raise RequestError("speculative_config needs steps of several sizes, and deterministic has only one")
        try:
            resolve(self.backend)
        except ValueError as error:
            raise RequestError(str(error)) from None

    @property
    def speculation(self) -> Speculation | None:
        return read_speculation(self.speculative_config)

    @property
    def image_limits(self) -> dict[str, Any]:
        return _json_object("limit_mm_per_prompt", self.limit_mm_per_prompt)

    @property
    def processor_options(self) -> dict[str, Any]:
        return _json_object("mm_processor_kwargs", self.mm_processor_kwargs)

    @property
    def _given_dtype(self) -> str:
        return getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")

    @property
    def dtype_name(self) -> str | None:
        """NumPy's name for `dtype`; None for auto."""
        return DTYPES.get(self._given_dtype)


def _json_object(name: str, value: Any) -> dict[str, Any]:
    """An option that is a dict, or as a flag its JSON."""
    try:
        found = json.loads(value) if isinstance(value, str) else {} if value is None else value
    except ValueError as error:
        raise RequestError(f"{name} is not JSON: {error}") from None
    if not isinstance(found, Mapping):
        raise RequestError(f"{name} must be a dict, not {value!r:.60}")
    return dict(found)


def with_engine_options(cls: Class) -> Class:
    """Gives a class a signature in which the options stand for its `*positional` and among its keywords."""
    init = vars(cls)["__init__"]
    own = [x for x in inspect.signature(init).parameters.values() if x.kind != x.VAR_POSITIONAL]
    parameters = sorted([*own, *inspect.signature(EngineOptions).parameters.values()], key=lambda x: x.kind)
    init.__signature__ = inspect.Signature(parameters)
    return cls


def engine_flags() -> dict[str, tuple[type, str]]:
    """The type and the help of each option."""
    return {option.name: (option.metadata["kind"], option.metadata["summary"]) for option in fields(EngineOptions)}


def options_that_matter(given: dict[str, Any]) -> dict[str, Any]:
    """Those of the `given` options that results depend on, less any at its default.

    Rounding matters only to a deterministic run, so another job that ran out of memory may resume with smaller sizes.
    """
    effects = ("results", "rounding") if given.get("deterministic") else ("results",)
    return {
        option.name: given[option.name]
        for option in fields(EngineOptions)
        if option.metadata["effect"] in effects and given.get(option.name, option.default) != option.default
    }


def refuse_options(owner: str, names: Iterable[str], known: Sequence[str] = ()) -> None:
    """Raises if there are any `names`, with what to use instead. Of a dict, those that ask for nothing do not count."""
    if isinstance(names, Mapping):
        names = [name for name, value in names.items() if not asks_nothing(name, value)]
    if names := sorted(names):
        advice = [f". For {name}: {text}" for name in names if (text := _alternative(name, known))]
        raise UnsupportedError(f"{owner} has no option {', '.join(names)}{''.join(advice)}")


def _alternative(name: str, known: Sequence[str]) -> str | None:
    if name in ALTERNATIVES:
        return ALTERNATIVES[name]
    similar = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    return f"the nearest is {similar[0]}" if similar else None


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, integer: bool = False, above: bool = False
) -> None:
    """`above` leaves out `low` itself."""
    is_number = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and value != math.inf and not (above and value == low)):
        bounds = f"{'above' if above else 'at least'} {low}" + ("" if high == math.inf else f" and at most {high}")
        raise RequestError(f"{name} must be {'an integer' if integer else 'a number'} {bounds}, not {value!r:.60}")
