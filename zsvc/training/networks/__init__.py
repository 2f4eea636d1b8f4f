"""The captioner, the generator and their layers."""
