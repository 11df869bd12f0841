"""What `accel score` prints for its input."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from accel.api.scoring import Scorer
from accel.evaluate.comparison import compare_spans
from accel.evaluate.documents import cut_windows, measure
from accel.evaluate.files import Inputs

if TYPE_CHECKING:
    from accel.api.llm import LLM


def report(
    llm: LLM, reference: LLM | None, inputs: Inputs, window: int | None, stride: int | None, truncate: bool
) -> list[dict[str, Any]]:
    """A record for each pair; for documents, or for a comparison, a single record."""
    scorer, *others = scorers = [Scorer(model.runtime) for model in (llm, reference) if model is not None]
    for other in others:
        scorer.check_comparable(other)
    if inputs.are_pairs:
        spans = scorer.pair_spans(inputs.items, truncate, inputs.names, min(x.capacity for x in scorers))
        if not others:
            records = map(asdict, scorer.outputs(spans, True))
            return [{name: value for name, value in record.items() if value is not None} for record in records]
    else:
        spans, _, window, stride = windows = cut_windows(scorers, inputs.items, window, stride, inputs.names)
        if not others:
            return [asdict(measure(scorer, inputs.items, windows, True))]
    return [asdict(compare_spans(scorer, others[0], spans, True, window, stride))]


def as_text(records: list[dict[str, Any]]) -> str:
    if "is_greedy" in records[0]:
        rows = (f"{x['loglikelihood']:.4f}\t{len(x['token_ids'])}\t{str(x['is_greedy']).lower()}" for x in records)
        return "\n".join(["loglikelihood\ttokens\tis_greedy", *rows])
    figures = {name: value for name, value in records[0].items() if isinstance(value, int | float)}
    return "\n".join(
        f"{name:<22}{value:{'.6g' if isinstance(value, float) else 'd'}}" for name, value in figures.items()
    )
