"""Stored caption banks."""
