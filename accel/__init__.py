"""Batch inference for ONNX language models on JAX and Triton."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from accel.checkout import add_sibling_packages
from accel.errors import AccelError, PackageError, RequestError, UnsupportedError

if TYPE_CHECKING:
    from accel.api.beams import BeamSearchParams
    from accel.api.functional import functional
    from accel.api.labels import LabelOutput
    from accel.api.llm import LLM, advance
    from accel.api.lora import LoRARequest
    from accel.api.outputs import CompletionOutput, Logprob, RequestOutput
    from accel.api.params import SamplingParams
    from accel.api.pooling.params import PoolerConfig, PoolingParams, PoolingRequestOutput
    from accel.api.scoring import ScoreOutput
    from accel.api.sequences import Sequence
    from accel.api.trace import trace
    from accel.api.transcription.windows import Transcription
    from accel.api.workflow import Workflow
    from accel.inputs import ExplicitEncoderDecoderPrompt, TextPrompt, TokensPrompt
    from accel.media.segments import Segment
    from accel.text.constraint import StructuredOutputsParams

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AccelError",
    "BeamSearchParams",
    "CompletionOutput",
    "ExplicitEncoderDecoderPrompt",
    "LabelOutput",
    "LoRARequest",
    "Logprob",
    "PackageError",
    "PoolerConfig",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoreOutput",
    "Segment",
    "Sequence",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "Transcription",
    "UnsupportedError",
    "Workflow",
    "advance",
    "functional",
    "trace",
]

# Imported on first use, so that `accel --help` does not wait for JAX.
_MODULES = {
    "LLM": "api.llm",
    "BeamSearchParams": "api.beams",
    "CompletionOutput": "api.outputs",
    "ExplicitEncoderDecoderPrompt": "inputs",
    "LabelOutput": "api.labels",
    "LoRARequest": "api.lora",
    "Logprob": "api.outputs",
    "PoolerConfig": "api.pooling.params",
    "PoolingParams": "api.pooling.params",
    "PoolingRequestOutput": "api.pooling.params",
    "RequestOutput": "api.outputs",
    "SamplingParams": "api.params",
    "ScoreOutput": "api.scoring",
    "Segment": "media.segments",
    "Sequence": "api.sequences",
    "StructuredOutputsParams": "text.constraint",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
    "Transcription": "api.transcription.windows",
    "Workflow": "api.workflow",
    "advance": "api.llm",
    "functional": "api.functional",
    "trace": "api.trace",
}

add_sibling_packages()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'accel' has no attribute {name!r}")
    return getattr(import_module(f"accel.{_MODULES[name]}"), name)
