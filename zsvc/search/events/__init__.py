"""The presets `default` and `fast`: captions from an inventory of events, extended by pseudo-tokens."""
