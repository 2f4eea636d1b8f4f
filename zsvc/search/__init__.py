"""Embeddings to sentences."""
