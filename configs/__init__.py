"""Model shapes and benchmark workloads."""
