"""Triton kernels for language-model inference, as JAX functions."""

from accel_kernels.logprobs import TokenLogprobs, token_logprobs
from accel_kernels.pointwise import add_rms_norm, gated_activation
from accel_kernels.quantized import matmul_nbits
from accel_kernels.sampling import sample

__all__ = [
    "TokenLogprobs",
    "add_rms_norm",
    "gated_activation",
    "matmul_nbits",
    "sample",
    "token_logprobs",
]
