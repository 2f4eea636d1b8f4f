"""The method `vlm`: a frozen vision-language model generates, and the image-text encoder checks its sentences."""
