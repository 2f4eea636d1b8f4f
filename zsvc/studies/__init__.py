"""The nightly history and the image-set study."""
