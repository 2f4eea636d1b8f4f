"""The word table as the language model sees it. Generation chooses whole words, so pieces spell nothing else."""

import torch
from torch import Tensor

from zsvc.models.language import LanguageModel
from zsvc.search.events.word_lists import FUNCTION_WORDS
from zsvc.search.events.word_table import PADDING, WordTable

STOP = PADDING  # the full stop takes the table's empty entry
MULTI_TOKEN_PENALTY = -1.0  # only a word's first token is scored, and it may begin other words
FALSE_START_PENALTY = -7.0  # " at" is nearly always a word of its own, not the start of "atrium"


class WordVocabulary:
    def __init__(
        self,
        table: WordTable,
        model: LanguageModel,
    ) -> None:
        device = model.device
        pieces = [word if word == "," else f" {word}" for word in table.words]
        pieces[STOP] = "."
        # Encoded after a word, since some tokenizers treat the start of a text differently.
        self.tokens = [tokens[1:] for tokens in model.encode_batch([f"a{piece}" for piece in pieces])]
        first_tokens = torch.tensor([tokens[0] for tokens in self.tokens], device=device)
        distinct_tokens, self._columns = first_tokens.unique(return_inverse=True)
        self._head = model.build_head(distinct_tokens)

        whole_tokens = {self.tokens[table.indices[word]][0] for word in FUNCTION_WORDS | {"man"}}
        penalties = [
            (FALSE_START_PENALTY if tokens[0] in whole_tokens else MULTI_TOKEN_PENALTY) if len(tokens) > 1 else 0.0
            for tokens in self.tokens
        ]
        self._penalties = torch.tensor(penalties, device=device)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """hidden [..., width] -> [..., words]."""
        logits = self._head(hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])
        return logits.index_select(-1, self._columns) + self._penalties
