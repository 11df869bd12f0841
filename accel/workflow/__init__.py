"""Manifest steps as JAX functions."""
