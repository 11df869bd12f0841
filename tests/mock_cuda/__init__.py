"""A mock CUDA driver, on which JAX's real CUDA runtime runs accel's GPU path on a CPU. See docs/mock-gpu.md.

`environment` and `unavailable` are for starting a process on the mock; the rest are for use inside one.
"""

from tests.mock_cuda.driver import Counts, active, counts, mark, problems, set_skip_over
from tests.mock_cuda.process import environment, unavailable

__all__ = ["Counts", "active", "counts", "environment", "mark", "problems", "set_skip_over", "unavailable"]
