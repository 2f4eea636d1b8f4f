"""Metrics, comparisons and the nightly history."""
