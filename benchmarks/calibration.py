"""Fits the coefficients in zsvc/search/events/claims.py on the tuning samples, and prints them.

python -m benchmarks.calibration DATA CACHE

The confidence is fitted for the word coefficients that are in the source, so run it again after changing those.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_expit

from benchmarks.samples import Sample
from zsvc import load_settings
from zsvc.evaluation.metrics.supported import is_supported
from zsvc.models.encoders import load_encoder
from zsvc.search.events.claims import compute_word_features
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.events.method import EventMethod
from zsvc.search.events.ranking import gather_evidence

SAMPLES_BY_MEDIUM = {"VIDEO": ["msrvtt-tune"], "IMAGE": ["coco-tune", "flickr8k-tune"]}
WORD_CANDIDATE_COUNT = 12  # the words of this many of each item's best sentences are labelled
CONFIDENCE_CANDIDATE_COUNT = 2


def fit_logistic(features, labels):
    features = np.array(features, float)
    signs = 2 * np.array(labels, float) - 1

    def compute_loss(coefficients):
        return -log_expit(signs * (features @ coefficients)).sum() + coefficients @ coefficients / 2

    return tuple(minimize(compute_loss, np.zeros(features.shape[1])).x.round(2).tolist())


def label_candidates(method, items, references):
    """Pairs of features and whether the references support them: for words, and for sentences."""
    index = method.index
    extras = [[]] * len(items)
    neighbours = method.find_neighbours(items, extras)
    word_features = compute_word_features(index, neighbours.queries, gather_evidence(index, neighbours))
    ranking = method.rank(items, extras)
    word_pairs = []
    sentence_pairs = []
    for row, texts in enumerate(references):
        columns = ranking.utility[row].topk(WORD_CANDIDATE_COUNT).indices
        words = ranking.words[row, columns].unique()
        for word in words[index.is_content[words]].tolist():
            if is_supported(index.table.words[word], [index.table.words[word]]):  # the metric counts it
                word_pairs.append((word_features[row, word].tolist(), is_supported(index.table.words[word], texts)))
        for column in columns[:CONFIDENCE_CANDIDATE_COUNT]:
            features = [float(ranking.claim_log_probs[row, column]), 1.0]
            sentence_pairs.append((features, is_supported(index.texts[ranking.pool[row, column]], texts)))
    return word_pairs, sentence_pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    arguments = parser.parse_args()
    settings = load_settings()
    method = EventMethod(settings, load_encoder(settings.clip_model, precision="auto"), load_topics(), load_nouns())
    for medium, names in SAMPLES_BY_MEDIUM.items():
        samples = [Sample(name, arguments.data, arguments.cache) for name in names]
        items = [item for sample in samples for item in sample.list_items()]
        references = [texts for sample in samples for texts in sample.references]
        with torch.no_grad():
            coefficients = [
                fit_logistic(*zip(*pairs, strict=True)) for pairs in label_candidates(method, items, references)
            ]
        print(medium, *coefficients)


if __name__ == "__main__":
    main()
