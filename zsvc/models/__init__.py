"""Frozen networks, and the fast ways to run them."""
