"""BERT pseudo-perplexity, after Salazar et al., "Masked Language Model Scoring"."""

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer, BertForMaskedLM

from zsvc.evaluation.metrics import Columns
from zsvc.evaluation.metrics.models import Example

BATCH_SIZE = 64


class PseudoPerplexity:
    def __init__(self, model: str, device: str = "cpu") -> None:
        self.device = device
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = BertForMaskedLM.from_pretrained(model, dtype=torch.float32).to(device).eval()

    @torch.inference_mode()
    def _compute_loss(self, caption: str) -> tuple[float, int]:
        """The summed loss of every word piece when it alone is masked, and the number of pieces."""
        token_limit = self.model.config.max_position_embeddings
        tokens = torch.tensor(
            self.tokenizer(caption, truncation=True, max_length=token_limit).input_ids, device=self.device
        )
        total_loss = 0.0
        for start in range(1, len(tokens) - 1, BATCH_SIZE):
            positions = torch.arange(start, min(start + BATCH_SIZE, len(tokens) - 1), device=self.device)
            rows = torch.arange(len(positions), device=self.device)
            masked = tokens.repeat(len(positions), 1)
            masked[rows, positions] = self.tokenizer.mask_token_id
            logits = self.model.cls(self.model.bert(masked).last_hidden_state[rows, positions])
            total_loss += float(cross_entropy(logits, tokens[positions], reduction="sum"))
        return total_loss, len(tokens) - 2

    def score(self, examples: list[Example]) -> Columns:
        losses = [self._compute_loss(example.caption) for example in examples]
        perplexity = np.exp([loss / piece_count if piece_count else np.nan for loss, piece_count in losses])
        names = ("perplexity", "perplexity_pooled", "perplexity_median")
        return {**dict.fromkeys(names, perplexity), "perplexity_counts": np.array(losses)}
