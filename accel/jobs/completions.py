"""The result lines of generation: OpenAI's chat and text completions, and the fields that a plain row gets."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from accel.api.outputs import CompletionOutput, RequestOutput, Seq2SeqOutput
from accel.api.params import SamplingParams
from accel.jobs.logprobs import LogprobWriter, for_prompt
from accel.jobs.protocol import CHAT_URL
from accel.jobs.results import YIELDING, Result, Stamp, extended_row, response
from accel.jobs.rows import Row

COLUMNS = {
    "generated_text": str,
    "finish_reason": str,
    "prompt_tokens": int,
    "completion_tokens": int,
    "outputs": list,
    "truncated": bool,
}


class Notes(NamedTuple):
    """What a result line needs to know of its request, beside the sampling settings."""

    truncated: bool = False
    gave_ids: bool = False
    names_tool: bool = False
    hides_reasoning: bool = False


def completion(
    row: Row, result: RequestOutput, params: SamplingParams, stamp: Stamp, logprobs: LogprobWriter, notes: Notes
) -> Result:
    tokens = sum(len(output.token_ids) for output in result.outputs)
    prompt_ids = result.encoder_prompt_token_ids if isinstance(result, Seq2SeqOutput) else result.prompt_token_ids
    usage = {"prompt_tokens": len(prompt_ids), "completion_tokens": tokens}
    scores = {} if result.prompt_logprobs is None else {"prompt_logprobs": for_prompt(result.prompt_logprobs)}
    if row.openai:
        is_chat = row.fields["url"] == CHAT_URL
        choices = [
            _chat_choice(output, params, logprobs, notes)
            if is_chat
            else _text_choice(output, params, logprobs, notes) | scores
            for output in result.outputs
        ]
        body = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{row.number}",
            "object": "chat.completion" if is_chat else "text_completion",
            **stamp._asdict(),
            "choices": choices,
            "usage": {**usage, "total_tokens": sum(usage.values())},
        }
        return response(row, body | scores if is_chat else body, tokens, notes.truncated)
    first = result.outputs[0]
    added = {"generated_text": first.text, **_thoughts_and_calls(first, notes)}
    added |= {"finish_reason": _finish_reason(first, notes), **usage, **scores}
    if len(result.outputs) > 1 or params.logprobs is not None or notes.gave_ids:
        added["outputs"] = [_sample(output, notes) for output in result.outputs]
    if notes.truncated:
        added["truncated"] = True
    return extended_row(row, added, COLUMNS, tokens)


def _thoughts_and_calls(output: CompletionOutput, notes: Notes) -> dict[str, Any]:
    """`reasoning` and `tool_calls`, each only if there is any."""
    fields: dict[str, Any] = {}
    if output.reasoning is not None and not notes.hides_reasoning:
        fields["reasoning"] = output.reasoning
    if output.tool_calls:
        fields["tool_calls"] = output.tool_calls
    return fields


def _finish_reason(output: CompletionOutput, notes: Notes) -> str | None:
    """As at OpenAI, a call of the tool that the request named ends with "stop"."""
    chose_to_call = output.tool_calls and output.finish_reason == "stop" and not notes.names_tool
    return "tool_calls" if chose_to_call else output.finish_reason


def _sample(output: CompletionOutput, notes: Notes) -> dict[str, Any]:
    fields = {name: value for name, value in dataclasses.asdict(output).items() if name not in YIELDING}
    return fields | _thoughts_and_calls(output, notes) | {"finish_reason": _finish_reason(output, notes)}


def _chat_choice(
    output: CompletionOutput, params: SamplingParams, logprobs: LogprobWriter, notes: Notes
) -> dict[str, Any]:
    content = None if output.tool_calls and not output.text else output.text
    return {
        "index": output.index,
        "message": {"role": "assistant", "content": content, "refusal": None, **_thoughts_and_calls(output, notes)},
        "logprobs": logprobs.for_chat(output, params),
        "finish_reason": _finish_reason(output, notes),
    }


def _text_choice(
    output: CompletionOutput, params: SamplingParams, logprobs: LogprobWriter, notes: Notes
) -> dict[str, Any]:
    return {
        "index": output.index,
        "text": output.text,
        **_thoughts_and_calls(output, notes),
        "logprobs": logprobs.for_completion(output, params),
        "finish_reason": output.finish_reason,
    }
