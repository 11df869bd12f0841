"""Triton kernels for language-model inference, as JAX functions."""

from accel_kernels.append import rope_append
from accel_kernels.attention import latent_attention, paged_attention
from accel_kernels.backend import Backend, compile_for
from accel_kernels.cascade import share_prefixes
from accel_kernels.grouped import Routes, grouped_matmul, route
from accel_kernels.int4 import Int4Layout, matmul_int4, repack_int4
from accel_kernels.logprobs import TokenLogprobs, token_logprobs
from accel_kernels.low_rank import add_low_rank
from accel_kernels.packed import packed_attention
from accel_kernels.pointwise import add_layer_norm, add_rms_norm, gated_activation
from accel_kernels.pool import KVPool, make_pool
from accel_kernels.processors import Constraints, Processors, TopLogprobs, process_logits, top_logprobs
from accel_kernels.quantized import matmul_nbits
from accel_kernels.ragged import RaggedBatch, cross_batch, ragged_batch
from accel_kernels.recurrent import StateBatch, causal_conv, linear_attention, state_batch
from accel_kernels.sampling import sample

__all__ = [
    "Backend",
    "Constraints",
    "Int4Layout",
    "KVPool",
    "Processors",
    "RaggedBatch",
    "Routes",
    "StateBatch",
    "TokenLogprobs",
    "TopLogprobs",
    "add_layer_norm",
    "add_low_rank",
    "add_rms_norm",
    "causal_conv",
    "compile_for",
    "cross_batch",
    "gated_activation",
    "grouped_matmul",
    "latent_attention",
    "linear_attention",
    "make_pool",
    "matmul_int4",
    "matmul_nbits",
    "packed_attention",
    "paged_attention",
    "process_logits",
    "ragged_batch",
    "repack_int4",
    "rope_append",
    "route",
    "sample",
    "share_prefixes",
    "state_batch",
    "token_logprobs",
    "top_logprobs",
]
