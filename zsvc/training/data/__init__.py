"""Training examples and their preparation."""
