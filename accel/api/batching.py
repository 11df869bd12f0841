"""What batch jobs need of an `LLM` beyond its public methods."""

from __future__ import annotations

from accel.api import progress
from accel.api.llm import LLM
from accel.api.params import SamplingParams


def check_params(llm: LLM, params: SamplingParams) -> None:
    """Raises what every request with these settings would be refused with."""
    llm._maker.check_params(params)


def summary(llm: LLM, seconds: float) -> str:
    return progress.summary(llm._engine, seconds)
