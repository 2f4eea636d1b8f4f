"""The published method's token step, unoptimized: one item, stock models in float32, and texts padded to 77 tokens."""

import torch
from torch.nn.functional import normalize
from transformers import DynamicCache


class ReferenceStep:
    def __init__(self, language_model, embed_texts, tokenizer, candidate_count, text_batch_size):
        self.language_model = language_model
        self.embed_texts = embed_texts
        self.tokenizer = tokenizer
        self.candidate_count = candidate_count
        self.text_batch_size = text_batch_size
        start_tokens = torch.tensor([[tokenizer.eos_token_id] * 5], device=language_model.device)
        cache = language_model(start_tokens, use_cache=True).past_key_values
        self.initial_states = torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])
        self.offset = torch.zeros_like(self.initial_states, requires_grad=True)
        self.optimizer = torch.optim.AdamW([self.offset], lr=0.006, weight_decay=0.0018)

    def __call__(self, context, keyframes):
        tokens = torch.tensor([context], device=self.language_model.device)
        with torch.no_grad():
            unconditioned_probs = self.language_model(tokens).logits[0, -1].softmax(dim=0)
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(self.initial_states + self.offset):
            cache.update(keys, values, layer)
        log_probs = self.language_model(tokens, cache).logits[0, -1].log_softmax(dim=0)
        candidates = log_probs.topk(self.candidate_count).indices
        with torch.no_grad():
            texts = [self.tokenizer.decode([*context[1:], token]) for token in candidates.tolist()]
            size = self.text_batch_size
            embeddings = torch.cat(
                [self.embed_texts(texts[start : start + size]) for start in range(0, len(texts), size)]
            )
            target = (100 * normalize(embeddings) @ keyframes.T).softmax(dim=0).mean(dim=1)
        self.optimizer.zero_grad()
        loss = -(target * log_probs[candidates]).sum() - 0.8 * (unconditioned_probs * log_probs).sum()
        loss.backward()
        self.optimizer.step()
        return int(candidates[0])
