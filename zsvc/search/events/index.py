"""The event inventory as tensors on a device, and retrieval from it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from zsvc.models.encoder import ImageTextEncoder
from zsvc.search.events.consensus import Consensus
from zsvc.search.events.embeddings import load_text_embeddings
from zsvc.search.events.inventory import ALL_SUBJECTS, Event, Topic, add_subject, generalize_subject
from zsvc.search.events.word_lists import FUNCTION_WORDS
from zsvc.search.events.word_table import PADDING, WordTable

NEIGHBOUR_COUNT = 256
INVERSE_TEMPERATURE = 75.0  # of the softmax over cosines that weights the neighbours
# An event must not gain weight merely from having many subjects, or a large topic. These powers divide it out.
SUBJECT_COUNT_EXPONENT = 0.8
TOPIC_SIZE_EXPONENT = 0.4
WRONG_MEDIUM_PENALTY = 0.01  # in cosine, for a photo topic in a video or the reverse
# A neighbour's vote is divided among itself, its general form, its general subject and its topic's summaries.
OWN_VOTE = 0.48
GENERAL_VOTE = 0.2
SUBJECT_VOTE = 0.02
SUMMARY_VOTE = 0.3
# A subject's offset is the mean embedding of these sentences with that subject.
SUBJECT_PROBES = (
    *("is talking", "is cooking food", "is walking down a street", "is singing on a stage", "is sitting at a table"),
    *("is playing with a ball", "is using a tool", "is riding a bike", "is dancing", "is holding a phone"),
    *("is standing in a room", "is swimming"),
)


def list_embedded_texts(topics: Sequence[Topic]) -> list[str]:
    """The subjects' probes, then the distinct anchors."""
    probes = [add_subject(subject, probe) for subject in ALL_SUBJECTS for probe in SUBJECT_PROBES]
    return [*probes, *dict.fromkeys(event.anchor for topic in topics for event in topic.events)]


class EventIndex:
    def __init__(
        self,
        topics: Sequence[Topic],
        encoder: ImageTextEncoder,
        extra_words: Iterable[str],
        blocked_words: Collection[str],
    ) -> None:
        """`extra_words` join the word table. A sentence with one of `blocked_words` is never retrieved."""
        device = encoder.device
        events: dict[str, Event] = {}
        topic_of_text: dict[str, int] = {}
        for topic_index, topic in enumerate(topics):
            for event in topic.events:
                topic_of_text.setdefault(event.text, topic_index)
                if event.text not in events or event.text == event.anchor:
                    events[event.text] = event
        self.texts = list(events)
        sentences = [text.split() for text in self.texts]
        self.table = WordTable([*FUNCTION_WORDS, *extra_words, *(word for words in sentences for word in words)])
        self.is_content = torch.tensor(~self.table.make_mask(["", *FUNCTION_WORDS]), device=device)
        words = torch.tensor(self.table.encode(sentences))
        topic_indices = torch.tensor([topic_of_text[text] for text in self.texts])
        vectors = _compose_vectors(list(events.values()), topics, encoder)
        relatives, relative_votes = _find_relatives(events, [topics[topic_of_text[text]] for text in self.texts])

        self.words = words.to(device)  # [sentences, MAX_WORDS]
        self.vectors = vectors.to(device)  # [sentences, width]
        self.relatives = relatives.to(device)  # [sentences, relatives]; the first is the sentence itself
        self.relative_votes = relative_votes.to(device)
        self.consensus = Consensus(words, topic_indices, device)
        self.implied_words = compact_words(self.words[self.relatives].flatten(1), self.is_content)
        self.implied_words = self.implied_words[:, : int((self.implied_words != PADDING).sum(dim=1).max())]

        # For each word: the direction of the sentences that contain it, and how general it is.
        rows, columns = words.nonzero(as_tuple=True)
        word_indices = words[rows, columns]
        incidence = torch.sparse_coo_tensor(
            torch.stack([word_indices, rows]),
            torch.ones(len(rows)),
            (len(self.table), len(words)),
            check_invariants=True,
        )
        self.word_vectors = normalize(incidence @ (vectors - vectors.mean(dim=0))).to(device)
        pairs = (word_indices * len(topics) + topic_indices[rows]).unique()
        self.topic_counts = (pairs // len(topics)).bincount(minlength=len(self.table)).to(device)
        summaries = [event.text for topic in topics for variants in topic.summaries for event in variants]
        self.is_in_summary = torch.tensor(self.table.make_mask(" ".join(summaries).split()), device=device)
        self.is_in_subject = torch.tensor(self.table.make_mask(" ".join(ALL_SUBJECTS).split()), device=device)

        self.is_blocked = torch.tensor(self.table.make_mask(blocked_words), device=device)  # [words]
        media = np.array([topics[index].medium for index in topic_indices.tolist()])
        is_wrong_medium = torch.tensor(np.stack([media == "video", media == "photo"]), device=device)
        prior = _compute_log_prior(list(events.values()), topic_indices).to(device) / INVERSE_TEMPERATURE
        self._score_bias = prior - WRONG_MEDIUM_PENALTY * is_wrong_medium  # [2, sentences]: images, then videos

    def retrieve(self, queries: Tensor, is_video: Tensor, is_excluded: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and the indices [items, neighbours] of the nearest sentences, less those in `is_excluded`."""
        scores = queries @ self.vectors.T + self._score_bias[is_video.long()]
        return scores.masked_fill(is_excluded, -1e3).topk(min(NEIGHBOUR_COUNT, len(self.texts)))


def compact_words(words: Tensor, is_content: Tensor) -> Tensor:
    """Each sentence's distinct content words, moved to the left. The shape [..., length] is kept."""
    words = (words * is_content[words]).sort(dim=-1, descending=True).values
    is_repeat = torch.nn.functional.pad(words[..., 1:] == words[..., :-1], (1, 0))
    return words.masked_fill(is_repeat, PADDING).sort(dim=-1, descending=True).values


def _compute_log_prior(events: Sequence[Event], topic_indices: Tensor) -> Tensor:
    """[sentences], with a mean of zero."""
    counts_by_anchor = Counter(event.anchor for event in events)
    subject_counts = torch.tensor([float(counts_by_anchor[event.anchor]) for event in events])
    topic_sizes = topic_indices.bincount(1 / subject_counts)[topic_indices]
    log_prior = -SUBJECT_COUNT_EXPONENT * subject_counts.log() - TOPIC_SIZE_EXPONENT * topic_sizes.log()
    return log_prior - log_prior.mean()


def _compose_vectors(events: Sequence[Event], topics: Sequence[Topic], encoder: ImageTextEncoder) -> Tensor:
    """Each event's anchor, moved from the anchor's subject to its own."""
    texts = list_embedded_texts(topics)
    vectors = load_text_embeddings(encoder, texts)
    probe_count = len(ALL_SUBJECTS) * len(SUBJECT_PROBES)
    subject_vectors = vectors[:probe_count].unflatten(0, (len(ALL_SUBJECTS), -1)).mean(dim=1)
    text_rows = {text: row for row, text in enumerate(texts)}
    subject_rows = {"": 0} | {subject: row for row, subject in enumerate(ALL_SUBJECTS)}
    composed = vectors[[text_rows[event.anchor] for event in events]]
    composed += subject_vectors[[subject_rows[event.subject] for event in events]]
    composed -= subject_vectors[[subject_rows[event.anchor_subject] for event in events]]
    return normalize(composed)


def _find_relatives(events: dict[str, Event], topics: Sequence[Topic]) -> tuple[Tensor, Tensor]:
    """The sentences that each event implies, and their fractions of its vote. `topics` has each event's topic."""
    rows = {text: row for row, text in enumerate(events)}
    summary_count = max(len(topic.summaries) for topic in topics)
    relatives = np.repeat(np.arange(len(events))[:, None], 3 + summary_count, axis=1)
    votes = np.zeros(relatives.shape, np.float32)
    votes[:, :3] = OWN_VOTE, GENERAL_VOTE, SUBJECT_VOTE
    summary_rows: dict[tuple[str, str], list[int]] = {}
    for row, (event, topic) in enumerate(zip(events.values(), topics, strict=True)):
        key = topic.name, event.subject
        if key not in summary_rows:
            summary_rows[key] = [rows[text] for text in topic.list_summaries(event.subject)]
        summaries = summary_rows[key]
        implied = [rows.get(event.general_text, row), rows.get(generalize_subject(event), row), *summaries]
        relatives[row, 1 : 1 + len(implied)] = implied
        votes[row, 3 : 3 + len(summaries)] = SUMMARY_VOTE / len(summaries)
    return torch.tensor(relatives), torch.tensor(votes)
