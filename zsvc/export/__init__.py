"""Writes a run's captions, metadata and clips as a dataset."""
