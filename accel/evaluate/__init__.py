"""Perplexity, and the comparison of two models. `accel.evaluate.harness` is the lm-evaluation-harness backend."""

from accel.evaluate.comparison import Comparison, compare
from accel.evaluate.documents import Perplexity, perplexity

__all__ = ["Comparison", "Perplexity", "compare", "perplexity"]
