"""The supervised cycle captioner and language-model tuning."""
