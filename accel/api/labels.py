"""`LLM.label`: the likeliest of some labels for each prompt, from the likelihood of each whole label."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any

import numpy as np

from accel.api.label_prompts import Content, Row, RowMaker, is_message
from accel.api.outputs import warn_of_errors
from accel.api.prompts import as_batch
from accel.api.runtime import Runtime
from accel.api.scoring import counting_bar
from accel.engine import Stats
from accel.engine.planned.scoring import score_choices
from accel.engine.step import not_finite_message
from accel.errors import AccelError, RequestError, naming
from accel.options import refuse_options

WINDOW_SLOTS = 8  # a window, which is planned as one tree, has up to this many prompts for each of the engine's slots
WINDOW_SIZE = 1 << 24  # and about this many characters or ids, a prompt counting once for each label
TEMPLATE_VARIABLES = {"enable_thinking": False}  # a label is the first words of the reply, so no reasoning precedes it


@dataclass(slots=True)
class LabelOutput:
    label: str | None = None  # the likeliest; of equals, the first given
    confidence: float | None = None  # its probability
    probabilities: dict[str, float] = field(default_factory=dict)  # in the order given; they sum to 1
    prompt_tokens: int = 0
    error: str | None = None  # why there is no label


def label(runtime: Runtime, prompts: Any, labels: Any, use_tqdm: bool = True, **options: Any) -> list[LabelOutput]:
    """A result for each prompt, in order. All prompts are checked first, so a bad one costs no work."""
    maker = RowMaker(runtime, labels, _template_options(**options))
    prompts = as_batch(prompts)
    if prompts and is_message(prompts[0]):
        prompts = [prompts]
    with runtime.turn():
        windows = []
        count = 0
        for contents in _windows(runtime, maker, prompts):
            windows.append(maker.rows(contents))
            for index, row in enumerate(windows[-1], count):
                if isinstance(row, AccelError):
                    with naming(f"prompt {index}"):
                        raise row
            count += len(contents)
        outputs: list[LabelOutput] = []
        stats = Stats()
        with counting_bar("Labelling", use_tqdm) as progress:
            for rows in windows:
                progress(len(outputs), count)
                outputs += _outputs(runtime, maker.labels, rows, stats)
    warn_of_errors("prompt", [output.error for output in outputs])
    return outputs


def stream_labels(runtime: Runtime, prompts: Iterable[Any], labels: Any, **options: Any) -> Iterator[LabelOutput]:
    """As `label`, for any number of prompts in bounded memory. One that cannot run gives a result with `error`.

    Prompts are read a window ahead. The engine is free for other calls while they are read, and between results.
    """
    maker = RowMaker(runtime, labels, _template_options(**options))  # here, so that bad labels raise at once

    def results() -> Iterator[LabelOutput]:
        stats = Stats()
        for contents in _windows(runtime, maker, prompts):
            with runtime.turn():
                outputs = _outputs(runtime, maker.labels, maker.rows(contents), stats)
            yield from outputs

    return results()


def _template_options(
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
    **unknown: Any,
) -> dict[str, Any]:
    refuse_options("label", unknown)
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise RequestError(f"chat_template_kwargs must be a dict, not {chat_template_kwargs!r:.60}")
    return {
        "add_generation_prompt": not continue_final_message,
        "continue_final_message": continue_final_message,
        "chat_template": chat_template,
        **TEMPLATE_VARIABLES,
        **(chat_template_kwargs or {}),
        "tokenize": False,
    }


def _windows(runtime: Runtime, maker: RowMaker, prompts: Iterable[Any]) -> Iterator[list[Content | AccelError]]:
    window: list[Content | AccelError] = []
    size = 0
    for prompt in prompts:
        try:
            content = maker.content(prompt)
        except AccelError as error:
            window.append(error)
        else:
            window.append(content)
            size += length_hint(content.value) * len(maker.labels)
        if len(window) == WINDOW_SLOTS * runtime.engine.sizes.slots or size >= WINDOW_SIZE:
            yield window
            window, size = [], 0
    if window:
        yield window


def _outputs(runtime: Runtime, labels: list[str], rows: Sequence[Row | AccelError], stats: Stats) -> list[LabelOutput]:
    """Scores one window, and adds its work to `stats`."""
    totals = iter(_loglikelihoods(runtime, [row for row in rows if isinstance(row, Row)], stats))
    outputs = []
    for row in rows:
        if isinstance(row, AccelError):
            outputs.append(LabelOutput(error=str(row)))
        elif np.isfinite((total := next(totals)).max()):
            weights = np.exp(total - total.max())
            probabilities = dict(zip(labels, (weights / weights.sum()).tolist(), strict=True))
            best = labels[total.argmax()]
            outputs.append(LabelOutput(best, probabilities[best], probabilities, len(row.ids)))
        else:
            outputs.append(LabelOutput(prompt_tokens=len(row.ids), error=not_finite_message(runtime.engine.model)))
    return outputs


def _loglikelihoods(runtime: Runtime, rows: Sequence[Row], stats: Stats) -> np.ndarray:
    """(rows, labels)"""
    if not rows:
        return np.empty((0, 0))
    spans = [span for row in rows for span in row.spans()]
    logprobs = score_choices(runtime.runner, spans, runtime.maker.shares_prefixes)
    stats.add(runtime.engine.stats)
    runtime.engine.stats = stats
    lengths = np.array([len(span.tokens) - span.first for span in spans])
    return np.add.reduceat(logprobs.astype(np.float64), np.cumsum(lengths) - lengths).reshape(len(rows), -1)
