"""The settings of a request, where a vLLM script imports them from."""

from accel.api.beams import BeamSearchParams
from accel.api.params import SamplingParams
from accel.text.constraint import StructuredOutputsParams

__all__ = ["BeamSearchParams", "SamplingParams", "StructuredOutputsParams"]
