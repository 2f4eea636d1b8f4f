"""Noun-pair splits."""
