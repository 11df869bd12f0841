"""Batch jobs: a file of requests to a file of results, resumably, on one GPU or many."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel.jobs.ray_data import generate_dataset

__all__ = ["generate_dataset"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `accel --help` does not wait for JAX."""
    if name != "generate_dataset":
        raise AttributeError(f"module 'accel.jobs' has no attribute {name!r}")
    from accel.jobs.ray_data import generate_dataset

    return generate_dataset
