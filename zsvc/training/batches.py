"""The order in which training visits its examples."""

import math
from functools import lru_cache

import numpy as np

from zsvc.settings.training import TrainingSettings

MICRO_BATCHES_PER_BUCKET = 64


class BatchSampler:
    """Shuffles the examples in each epoch. A micro-batch has examples of similar length, to reduce padding."""

    def __init__(self, lengths: np.ndarray, settings: TrainingSettings) -> None:
        self.steps_per_epoch = math.ceil(len(lengths) / settings.batch_size)
        self._lengths = lengths
        self._settings = settings
        self._get_epoch = lru_cache(1)(self._shuffle_epoch)

    def get_micro_batches(self, step: int) -> list[np.ndarray]:
        """The example indices of each micro-batch of `step`, which counts from 0 across epochs."""
        epoch, index = divmod(step, self.steps_per_epoch)
        count = self._settings.batch_size // self._settings.micro_batch
        return self._get_epoch(epoch)[index * count : (index + 1) * count]

    def _shuffle_epoch(self, epoch: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self._settings.seed, epoch])
        size = self._settings.micro_batch
        micro_batches = []
        for bucket in _split_array(rng.permutation(len(self._lengths)), size * MICRO_BATCHES_PER_BUCKET):
            sorted_bucket = bucket[self._lengths[bucket].argsort(kind="stable")]
            micro_batches += _split_array(sorted_bucket, size)
        return [micro_batches[index] for index in rng.permutation(len(micro_batches))]


def _split_array(values: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(values, range(size, len(values), size))
