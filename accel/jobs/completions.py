"""The result lines of generation: OpenAI's chat and text completions, and the fields that a plain row gets."""

from __future__ import annotations

import dataclasses
from typing import Any

from accel.api.outputs import CompletionOutput, RequestOutput, Seq2SeqOutput
from accel.api.params import SamplingParams
from accel.jobs.logprobs import LogprobWriter
from accel.jobs.protocol import CHAT_URL
from accel.jobs.results import Result, Stamp, extended_row, response
from accel.jobs.rows import Row

COLUMNS = {
    "generated_text": str,
    "finish_reason": str,
    "prompt_tokens": int,
    "completion_tokens": int,
    "outputs": list,
    "truncated": bool,
}


def completion(
    row: Row,
    result: RequestOutput,
    params: SamplingParams,
    stamp: Stamp,
    logprobs: LogprobWriter,
    *,
    truncated: bool,
    gave_ids: bool,
) -> Result:
    tokens = sum(len(output.token_ids) for output in result.outputs)
    prompt_ids = result.encoder_prompt_token_ids if isinstance(result, Seq2SeqOutput) else result.prompt_token_ids
    usage = {"prompt_tokens": len(prompt_ids), "completion_tokens": tokens}
    if row.openai:
        is_chat = row.fields["url"] == CHAT_URL
        choice = _chat_choice if is_chat else _text_choice
        body = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{row.number}",
            "object": "chat.completion" if is_chat else "text_completion",
            **stamp._asdict(),
            "choices": [
                {"index": output.index, **choice(output, params, logprobs), "finish_reason": output.finish_reason}
                for output in result.outputs
            ],
            "usage": {**usage, "total_tokens": sum(usage.values())},
        }
        return response(row, body, tokens, truncated)
    first = result.outputs[0]
    added: dict[str, Any] = {"generated_text": first.text, "finish_reason": first.finish_reason, **usage}
    if len(result.outputs) > 1 or params.logprobs is not None or gave_ids:
        added["outputs"] = [dataclasses.asdict(output) for output in result.outputs]
    if truncated:
        added["truncated"] = True
    return extended_row(row, added, COLUMNS, tokens)


def _chat_choice(output: CompletionOutput, params: SamplingParams, logprobs: LogprobWriter) -> dict[str, Any]:
    message = {"role": "assistant", "content": output.text, "refusal": None}
    return {"message": message, "logprobs": logprobs.for_chat(output, params)}


def _text_choice(output: CompletionOutput, params: SamplingParams, logprobs: LogprobWriter) -> dict[str, Any]:
    return {"text": output.text, "logprobs": logprobs.for_completion(output, params)}
