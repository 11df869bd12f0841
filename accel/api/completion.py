"""Builds one sample's result from the engine's updates: text, stop strings, log-probabilities, reasoning, calls."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from accel.api.outputs import Logprob, RequestOutput
from accel.api.params import SamplingParams
from accel.api.replies import tool_use
from accel.api.requests import RequestMaker
from accel.engine import Update
from accel.engine.step import not_finite_message
from accel.model import Model
from accel.text import Detokenizer
from accel.text.reasoning import ReasoningDetokenizer
from accel.text.tools import ToolUse
from accel.text.tools_format import Call
from accel_kernels import TopLogprobs


class Completion:
    def __init__(
        self, result: RequestOutput, index: int, params: SamplingParams, max_tokens: int, maker: RequestMaker
    ) -> None:
        self.result, self._output = result, result.outputs[index]
        self._params, self._max_tokens = params, max_tokens
        self._tokenizer = maker.tokenizer if params.detokenize else None
        self._text: Detokenizer | ReasoningDetokenizer | None = None
        self._reasoning: ReasoningDetokenizer | None = None
        if self._tokenizer is not None:
            self._text = self._detokenizer(())
            if reasoning := maker.replies.reasoning(params, result.prompt_token_ids):
                answer = self._detokenizer if reasoning.is_apart else partial(self._detokenizer, stops=False)
                self._reasoning = ReasoningDetokenizer(self._tokenizer, reasoning.markers, reasoning.phase, answer)
                self._text = self._reasoning if reasoning.is_apart else self._text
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
        if self._reasoning is not None and self._reasoning is not self._text:
            self._reasoning.extend(shown[:kept])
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
            output.reasoning = self._reasoning_text()
            if use := tool_use(params):
                self._find_calls(use, len(output.token_ids) - (stopped and kept is None))
        return output.finished()

    def _detokenizer(self, earlier: Sequence[int], stops: bool = True) -> Detokenizer:
        """For the text that follows the `earlier` tokens of the output."""
        assert self._tokenizer is not None
        params, prompt = self._params, self.result.prompt_token_ids
        return Detokenizer(
            self._tokenizer,
            [*prompt, *earlier] if earlier else prompt,
            stop=(params.stop or ()) if stops else (),
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            min_tokens=params.min_tokens - len(earlier),
        )

    def _reasoning_text(self) -> str | None:
        """What a constraint has bound from the first token is no reasoning, though the prompt opened one."""
        reader = self._reasoning
        if reader is None:
            return None
        is_bound = reader is not self._text and self._params.structured_outputs is not None
        return None if is_bound and reader.phase == "thinking" else reader.reasoning

    def _find_calls(self, use: ToolUse, end: int) -> None:
        """Parses the answer among the first `end` tokens. A call inside the reasoning is only thought of."""
        assert self._tokenizer is not None
        output, params, reasoning = self._output, self._params, self._reasoning
        start, head = (0, "") if reasoning is None else (reasoning.answer_start, reasoning.head)
        answer = head + self._tokenizer.decode(output.token_ids[start:end])
        calls, rest = use.parse(answer, self._tokenizer, params.skip_special_tokens)
        output.tool_calls = [self._tool_call(index, call) for index, call in enumerate(calls)]
        if calls and not use.keeps_text:
            if isinstance(output.stop_reason, str) and not params.include_stop_str_in_output:
                rest = rest.partition(output.stop_reason)[0]
            output.text = rest.strip()

    def _tool_call(self, index: int, call: Call) -> dict[str, Any]:
        """The id follows from the tokens, so a run repeats it. It has nine characters, which some templates demand."""
        source = repr((self.result.prompt_token_ids, self._output.token_ids, self._output.index, index))
        call_id = hashlib.sha256(source.encode()).hexdigest()[:9]
        return {"id": call_id, "type": "function", "function": call._asdict()}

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
