"""`accel doctor`: checks this machine's device, the kernels and a small model. See docs/gpu.md.

`runner` starts a `worker` process for each of `checks`, and never imports JAX, so that it holds no GPU.
"""
