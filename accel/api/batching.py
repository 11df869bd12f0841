"""What batch jobs need of an `LLM` beyond its public methods."""

from __future__ import annotations

from accel.api import progress
from accel.api.llm import LLM
from accel.api.params import SamplingParams
from accel.package.facts import GenerationDefaults
from accel.package.identity import ModelIdentity, check_same_model


def check_params(llm: LLM, params: SamplingParams) -> None:
    """Raises what every request with these settings would be refused with."""
    llm._maker.check_params(params)


def check_model(llm: LLM, expected: ModelIdentity) -> None:
    """Raises unless `llm` has the graphs and weights that the job has recorded."""
    check_same_model(llm._package, expected)


def generation_config(llm: LLM) -> GenerationDefaults:
    """The package's generation config as its files state it, with None for each setting that they leave out."""
    return llm._package.generation


def summary(llm: LLM, seconds: float) -> str:
    return progress.summary(llm._engine, seconds)
