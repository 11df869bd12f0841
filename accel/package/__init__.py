"""Find, read and validate a model package."""
