"""The mark for tests that compile for a GPU on a machine that has none."""

import pytest

from accel.bench.offline import can_compile

needs_cuda_plugin = pytest.mark.skipif(
    not can_compile(), reason="compiling for a GPU needs triton and JAX's CUDA plugin"
)
