"""Abstract runs of a decoder graph, which find its attention and show that tokens meet nowhere else."""
