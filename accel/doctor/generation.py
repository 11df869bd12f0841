"""The checks of generation, on a small model with random weights that is made for the purpose."""

import contextlib
import functools
import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from accel.api.llm import LLM
from accel.api.outputs import RequestOutput
from accel.api.params import SamplingParams
from accel.convert import convert
from accel.convert.sources import read_source
from accel.doctor import reference
from accel.doctor.checks import Finding, Step, finding
from accel.doctor.sizes import Sizes, local_sizes
from accel.engine.saved_loop import CACHE_HIT
from accel_kernels.backend import on_cpu

SEED = 0
# Of a log-probability. The logits have a deviation of 4, and bfloat16 holds the largest of them in steps of 1/8.
TOLERANCE = 0.5
COMPILATIONS = "/jax/compilation_cache/compile_requests_use_cache"


def plain(scratch: Path) -> Iterator[Step]:
    yield from _two_runs(SmallModel(scratch, local_sizes()))


def captured(scratch: Path) -> Iterator[Step]:
    if on_cpu():
        yield Step("capture_loop", lambda: Finding("skipped", "only a GPU has CUDA graphs"))
    else:
        yield from _two_runs(SmallModel(scratch, local_sizes(), capture_loop=True))


def from_cache(scratch: Path) -> Iterator[Step]:
    """Repeats the first run of `plain`, and asks JAX where each program came from."""
    events: Counter[str] = Counter()
    jax.monitoring.register_event_listener(lambda event, **_: events.update([event]))

    def all_were_cached() -> Finding:
        programs, hits = events[COMPILATIONS], events[CACHE_HIT]
        return finding(hits == programs > 0, f"{hits} of {programs} came from the cache")

    yield Step("first run", SmallModel(scratch, local_sizes()).check)
    yield Step("compiled programs", all_were_cached)


class SmallModel:
    """The doctor's model and prompts. The checks share its package through `scratch`."""

    def __init__(self, scratch: Path, sizes: Sizes, capture_loop: bool = False) -> None:
        self.sizes = sizes
        self.options: dict[str, Any] = sizes.options | ({"capture_loop": True} if capture_loop else {})
        self.package = scratch / "model"
        self.config_file = scratch / "model.json"
        self.config_file.write_text(json.dumps(sizes.model))

    @functools.cached_property
    def llm(self) -> LLM:
        if not self.package.exists():
            with contextlib.redirect_stderr(io.StringIO()):  # its progress bar is no part of the report
                convert(self.config_file, self.package, dtype="bfloat16", seed=SEED)
        return LLM(self.package, **self.options)

    @functools.cached_property
    def weights(self) -> reference.Weights:
        tensors = read_source(self.config_file, SEED, None).weights
        return {name: tensor.load().astype(np.float32) for name, tensor in tensors.items()}

    def generate(self, logprobs: int | None = None) -> list[RequestOutput]:
        random = np.random.default_rng(SEED)
        vocabulary = self.sizes.model["vocab_size"]
        prompts = [random.integers(vocabulary, size=length).tolist() for length in self.sizes.prompt_lengths]
        params = SamplingParams(temperature=0, max_tokens=self.sizes.max_tokens, ignore_eos=True, logprobs=logprobs)
        return self.llm.generate(prompts, params, use_tqdm=False)

    def check(self, logprobs: int | None = None) -> Finding:
        return self.judge(self.generate(logprobs))

    def judge(self, results: Sequence[RequestOutput]) -> Finding:
        """Rounding may settle a near tie either way, so NumPy is given the engine's tokens and asked about each."""
        lengths = [len(result.outputs[0].token_ids) for result in results]
        if lengths != [self.sizes.max_tokens] * len(self.sizes.prompt_lengths):
            return Finding("FAILED", f"the outputs have {lengths} tokens, and each should have {self.sizes.max_tokens}")
        errors = np.concatenate([self._errors(result) for result in results])
        worst = errors.max()
        return finding(worst <= TOLERANCE, f"{len(errors)} tokens, {worst / TOLERANCE:.2g} of the error allowed")

    def _errors(self, result: RequestOutput) -> np.ndarray:
        """How far each token is below NumPy's best; or if it is more, how far its log-probability is from NumPy's."""
        output = result.outputs[0]
        tokens = output.token_ids
        fed = [*result.prompt_token_ids, *tokens[:-1]]
        expected = reference.log_probabilities(self.sizes.model, self.weights, fed, last=len(tokens))
        chosen = expected[np.arange(len(tokens)), tokens]
        errors = expected.max(axis=-1) - chosen
        if output.logprobs is not None:
            stated = [entry[token].logprob for entry, token in zip(output.logprobs, tokens, strict=True)]
            errors = np.maximum(errors, np.abs(stated - chosen))
        return errors


def _two_runs(model: SmallModel) -> Iterator[Step]:
    """The second run finds the first one's pages, and takes the step's other form."""
    options = ", ".join(f"{name}={value}" for name, value in model.options.items())
    yield Step(f"first run, with {options or 'the default options'}", model.check)
    yield Step("second run, with log-probabilities", functools.partial(model.check, logprobs=1))
