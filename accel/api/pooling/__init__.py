"""Embeddings, labels and scores from an encoder alone."""
