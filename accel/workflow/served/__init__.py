"""A generation loop cut at its model call, so that an engine can run each row's copy of it around a shared pass."""

from accel.workflow.served.builtin import builtin_manifest
from accel.workflow.served.cut import cut_loop
from accel.workflow.served.encoder import EncoderCall, without_speech_rules
from accel.workflow.served.errors import NotServable
from accel.workflow.served.rows import MAX_STOP_IDS, RowProgram, RowState, compile_rows
from accel.workflow.served.words import Layout

__all__ = [
    "MAX_STOP_IDS",
    "EncoderCall",
    "Layout",
    "NotServable",
    "RowProgram",
    "RowState",
    "builtin_manifest",
    "compile_rows",
    "cut_loop",
    "without_speech_rules",
]
