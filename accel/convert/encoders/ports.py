"""The files, inputs and outputs by which the runtime knows the graphs of a model with an encoder."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from accel.convert.builder import Built, GraphBuilder, integer_port
from accel.convert.encoders.stack import MEMORY, Stack

ENCODER, VISION_ENCODER, EMBEDDING = "encoder_model.onnx", "vision_encoder.onnx", "embed_tokens.onnx"
MEMORY_MASK = "encoder_attention_mask"


def text_ports(*further: str) -> list[onnx.ValueInfoProto]:
    return [integer_port(name) for name in ("input_ids", "attention_mask", *further)]


def finish_encoder(
    b: GraphBuilder, stack: Stack, x: str, inputs: Sequence[onnx.ValueInfoProto], rows: int | str = "sequence"
) -> Built:
    output = b.node("Identity", [x], "last_hidden_state")
    return b.finish("encoder", inputs, [b.float_port(output, "batch", rows, stack.hidden)])


def finish_decoder(
    b: GraphBuilder, stack: Stack, vocabulary: int, has_positions: bool, memory_rows: int | None = None
) -> Built:
    """A decoder that has made `logits`. Its memory has a mask unless the number of its rows is fixed."""
    inputs = [integer_port("input_ids"), *([integer_port("position_ids")] if has_positions else [])]
    inputs.append(b.float_port(MEMORY, "batch", memory_rows or "encoder_sequence", stack.hidden))
    if memory_rows is None:
        inputs.append(integer_port(MEMORY_MASK, "encoder_sequence"))
    outputs = [b.float_port("logits", "batch", "sequence", vocabulary)]
    for port in (port for layer in range(stack.depth) for port in stack.cache_ports(layer)):
        inputs.append(b.float_port(port.past, "batch", stack.heads, "past_sequence", stack.head_size))
        outputs.append(b.float_port(port.present, "batch", stack.heads, "total_sequence", stack.head_size))
    return b.finish("decoder", inputs, outputs)
