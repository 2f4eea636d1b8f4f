"""The published method's constraints on the next token, as tensor operations of fixed shape."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

REPETITION_WINDOW = 16  # tokens
MIN_CONTEXT_LENGTH = 10  # tokens before a full stop, including the start token and the prompt
STOP_BONUS = 2.0
ALWAYS_OFFER_STOP_FROM = 10  # generated tokens


class TokenRules:
    def __init__(self, token_texts: Sequence[str], capital_penalty: float, device: torch.device) -> None:
        def match_tokens(pattern: str) -> Tensor:
            return torch.tensor([bool(match) for match in map(re.compile(pattern).fullmatch, token_texts)])

        self.stop_token = token_texts.index(".")
        self.is_allowed = match_tokens(r"[A-Za-z ,']+")
        self.is_allowed[self.stop_token] = True
        # Row 0 applies to the first generated token, and row 1 to the later ones.
        is_unpenalized = torch.stack([match_tokens(r"[A-Za-z]+"), match_tokens(r"[a-z ,']+")])
        logit_bias = torch.where(is_unpenalized, 0.0, -capital_penalty).masked_fill(~self.is_allowed, -torch.inf)
        logit_bias[:, self.stop_token] += STOP_BONUS
        self._logit_bias = logit_bias.to(device)
        # Tokens that differ only in case and spaces have the same form.
        form_ids: dict[str, int] = {}
        token_forms = [form_ids.setdefault(text.upper().replace(" ", ""), len(form_ids)) for text in token_texts]
        self._token_forms = torch.tensor(token_forms, device=device)

    def select_options(
        self, logits: Tensor, tokens: Tensor, lengths: Tensor, generated_counts: Tensor, option_count: int
    ) -> tuple[Tensor, Tensor]:
        """Each row's best `option_count` tokens after the rules, and their logits.

        `logits` [rows, vocabulary] are raw. `tokens` [rows, padded length] are the contexts, of `lengths` [rows].
        """
        logits = self._penalize_repetitions(logits, tokens, lengths)
        logits += self._logit_bias[generated_counts.clamp_max(1)]
        trigram_bias = torch.where(_find_repeated_trigram_ends(tokens, lengths), -torch.inf, 0.0)
        logits.scatter_add_(1, tokens, trigram_bias)
        logits[:, self.stop_token].masked_fill_(lengths < MIN_CONTEXT_LENGTH, -torch.inf)

        options = logits.topk(min(option_count, logits.shape[1])).indices
        needs_stop = (generated_counts >= ALWAYS_OFFER_STOP_FROM) & (options != self.stop_token).all(dim=1)
        options[:, -1].masked_fill_(needs_stop, self.stop_token)
        return options, logits.gather(1, options)

    def _penalize_repetitions(self, logits: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Double the negative logits and halve the positive logits of tokens whose form occurred recently."""
        recent_columns = lengths[:, None] - 1 - torch.arange(REPETITION_WINDOW, device=tokens.device)
        recent_forms = self._token_forms[tokens.gather(1, recent_columns.clamp_min(0))]
        is_recent_form = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, recent_forms, True)
        is_repeated = is_recent_form.index_select(1, self._token_forms)
        return torch.where(is_repeated, torch.minimum(logits * 2, logits / 2), logits)


def _find_repeated_trigram_ends(tokens: Tensor, lengths: Tensor) -> Tensor:
    """[rows, padded length]: true for each context token that follows a copy of the context's last two tokens."""
    shifted = functional.pad(tokens, (2, 0), value=-1)  # column i holds the token at i − 2
    second_last = shifted.gather(1, lengths[:, None])
    last = shifted.gather(1, lengths[:, None] + 1)
    in_context = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
    return (shifted[:, :-2] == second_last) & (shifted[:, 1:-1] == last) & in_context
