"""Batch inference for ONNX language models on JAX and Triton."""
