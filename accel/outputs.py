"""The results of a request, where a vLLM script imports them from."""

from accel.api.outputs import CompletionOutput, RequestOutput
from accel.api.pooling.params import PoolingRequestOutput

__all__ = ["CompletionOutput", "PoolingRequestOutput", "RequestOutput"]
