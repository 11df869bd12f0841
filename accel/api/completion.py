"""Builds one sample's result from the engine's updates: text, stop strings, log-probabilities, finish reason."""

from __future__ import annotations

import math

from accel.api.outputs import Logprob, RequestOutput
from accel.api.params import SamplingParams
from accel.engine import Update
from accel.engine.step import not_finite_message
from accel.model import Model
from accel.text import Detokenizer, Tokenizer
from accel_kernels import TopLogprobs


class Completion:
    def __init__(
        self, result: RequestOutput, index: int, params: SamplingParams, max_tokens: int, tokenizer: Tokenizer | None
    ) -> None:
        self.result, self._output = result, result.outputs[index]
        self._params, self._max_tokens = params, max_tokens
        self._tokenizer = tokenizer if params.detokenize else None
        self._text = None
        if self._tokenizer is not None:
            self._text = Detokenizer(
                self._tokenizer,
                result.prompt_token_ids,
                stop=params.stop or (),
                include_stop=params.include_stop_str_in_output,
                skip_special_tokens=params.skip_special_tokens,
                min_tokens=params.min_tokens,
            )
        if params.logprobs is not None:
            self._output.logprobs, self._output.cumulative_logprob = [], 0.0

    def add(self, update: Update, model: Model) -> bool:
        """Returns whether the sample is complete. Tokens that the device made after a stop string are dropped."""
        output, params = self._output, self._params
        tokens = update.tokens.tolist()
        ended = update.trips is not None
        stopped = ended and not update.failed and bool(tokens) and tokens[-1] in update.request.stop_ids
        shown = tokens[:-1] if stopped and not params.include_stop_str_in_output else tokens
        kept = None if self._text is None else self._text.extend(shown)
        output.token_ids += tokens[:kept]
        if output.logprobs is not None and (scores := update.scores) is not None:
            output.logprobs += (self._logprobs(token, scores, row) for row, token in enumerate(tokens[:kept]))
            output.cumulative_logprob = sum(scores.logprobs[:kept, 0].tolist(), output.cumulative_logprob or 0.0)

        # A NaN among the logits of tokens that were not drawn shows only in the log-probabilities.
        failed = (update.failed and kept is None) or math.isnan(output.cumulative_logprob or 0.0)
        if failed:
            output.finish_reason, self.result.error = "error", not_finite_message(model)
        elif kept is not None and self._text is not None:
            output.finish_reason, output.stop_reason = "stop", self._text.stop_reason
        elif stopped:
            output.finish_reason = "stop"
            output.stop_reason = tokens[-1] if tokens[-1] in (params.stop_token_ids or ()) else None
        elif ended:
            output.finish_reason = "length" if len(output.token_ids) >= self._max_tokens else "stop"
        if output.finished() and self._text is not None:
            output.text = self._text.text
        return output.finished()

    def _logprobs(self, chosen: int, scores: TopLogprobs, row: int) -> dict[int, Logprob]:
        count = self._params.logprobs or 0
        ids = [chosen, *scores.ids[row, :count].tolist()]
        ranks = [int(scores.rank[row]), *range(1, count + 1)]
        return {
            token: Logprob(value, rank, self._token_text(token))
            for token, value, rank in zip(ids, scores.logprobs[row, : count + 1].tolist(), ranks, strict=True)
        }

    def _token_text(self, token: int) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.token_bytes(token).decode(errors="replace")
