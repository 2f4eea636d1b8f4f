"""Servers, models and reference implementations that both the tests and the benchmarks use."""
