"""Where a vLLM script imports `LoRARequest` from."""
