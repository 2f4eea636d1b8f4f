"""Extracts and reads visual features."""
