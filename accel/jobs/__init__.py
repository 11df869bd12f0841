"""Batch jobs: a file of requests to a file of results, resumably, on one GPU or many."""

from accel.jobs.ray_data import generate_dataset

__all__ = ["generate_dataset"]
