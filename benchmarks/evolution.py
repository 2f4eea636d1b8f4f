"""What generation and evolution add when the inventory lacks an item's subject or object.

python -m benchmarks.evolution DATA CACHE SAMPLE...

An item's noun is the word prior's noun that most of its references use, if at least 40% do. Every inventory sentence
with that noun is hidden from that item. Items without such a noun are left out.
"""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from benchmarks.quality import DIGITS, format_difference
from benchmarks.samples import SAMPLES, Sample
from zsvc import load_settings
from zsvc.evaluation.metrics.supported import get_stems
from zsvc.models.encoders import load_encoder
from zsvc.models.language import LanguageModel
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.events.method import EventMethod
from zsvc.search.events.word_prior import list_noun_phrases
from zsvc.text import split_words

MIN_REFERENCE_FRACTION = 0.4


class AblatedMethod(EventMethod):
    def __init__(self, settings, encoder, model, hidden_nouns):
        super().__init__(settings, encoder, load_topics(), load_nouns(), model)
        self._hidden_nouns = hidden_nouns

    def find_excluded_sentences(self, items):
        table = self.index.table
        forms = [
            [word for word in table.words if get_stems(word) & get_stems(self._hidden_nouns[item.id])] for item in items
        ]
        return torch.stack([torch.tensor(table.make_mask(words))[self.index.words].any(dim=1) for words in forms])


def find_main_noun(references):
    nouns = {phrase.split()[-1] for phrase in list_noun_phrases(load_nouns())}
    counts = Counter()
    for reference in references:
        counts.update(
            sorted(nouns & {form for word in split_words(reference) for form in (*get_stems(word), f"{word}s")})
        )
    return next(
        (noun for noun, count in counts.most_common(1) if count >= MIN_REFERENCE_FRACTION * len(references)), None
    )


def caption_items(method, items):
    choices = dict(zip(items, method.start_retrieval(items)(), strict=True))
    for deferred in batched([item for item, choice in choices.items() if choice is None], 8, strict=False):
        choices.update(zip(deferred, method.caption_by_generation(deferred), strict=True))
    return [choice.caption for choice in choices.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("samples", nargs="+", choices=SAMPLES)
    arguments = parser.parse_args()
    settings = load_settings()
    encoder = load_encoder(settings.clip_model, precision="auto")
    model = LanguageModel.load(settings.language_model, precision="auto")
    hidden_nouns = {}
    methods = {
        "default": AblatedMethod(settings, encoder, model, hidden_nouns),
        "without evolution": AblatedMethod(replace(settings, learning_rate=0), encoder, model, hidden_nouns),
        "retrieval alone": AblatedMethod(settings, encoder, None, hidden_nouns),
    }
    scores = defaultdict(lambda: defaultdict(list))
    for name in arguments.samples:
        sample = Sample(name, arguments.data, arguments.cache)
        pairs = [pair for pair in zip(sample.list_items(), sample.references, strict=True) if find_main_noun(pair[1])]
        hidden_nouns.update((item.id, find_main_noun(references)) for item, references in pairs)
        items, references = map(list, zip(*pairs, strict=True))
        for variant, method in methods.items():
            for metric, values in sample.score_texts(caption_items(method, items), references).items():
                scores[variant][metric].extend(values)
    print(f"{len(hidden_nouns)} items. In brackets: the default's paired gain over the variant.")
    for variant, metrics in scores.items():
        figures = [
            f"{metric} {np.mean(values):.{DIGITS[metric] + 1}f} "
            f"[{format_difference(np.array(values), np.array(scores['default'][metric]), DIGITS[metric] + 1)}]"
            for metric, values in metrics.items()
        ]
        print(f"{variant}: {'; '.join(figures)}")


if __name__ == "__main__":
    main()
