"""Expands and checks the event inventory, and updates the embeddings that ship with it.

python -m tools.inventory list                      every sentence, under its topic
python -m tools.inventory check                     exits 1 if a sentence is malformed or has no shipped embedding
python -m tools.inventory embed [--all]             embeds the texts that are new, or all of them, in int8 on a CPU
                                [--mean-videos DIRECTORY] [--mean-images DIRECTORY]   measures a mean frame again
"""

import argparse
import itertools
import sys
from pathlib import Path

import torch
from torch.nn.functional import normalize

from zsvc.search.events.embeddings import SHIPPED_PATH, InventoryEmbeddings, load_shipped_embeddings
from zsvc.search.events.index import list_embedded_texts
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.events.lexicon import correct_articles, list_offensive_words, load_dictionary
from zsvc.search.events.word_lists import FINAL_FUNCTION_WORDS, FUNCTION_WORDS
from zsvc.search.events.word_prior import list_noun_phrases
from zsvc.search.events.word_table import MAX_WORDS


def list_shipped_texts():
    return list(dict.fromkeys([*list_embedded_texts(load_topics()), *list_noun_phrases(load_nouns())]))


def find_sentence_faults(text):
    words = text.split()
    checks = {
        "has a character other than a to z": not all(
            word.isascii() and word.isalpha() and word.islower() for word in words
        ),
        f"has more than {MAX_WORDS} words": len(words) > MAX_WORDS,
        "has the wrong article": correct_articles(text) != text,
        "repeats a word": any(word == next_word for word, next_word in itertools.pairwise(words)),
        "is unfinished": words[-1] in FUNCTION_WORDS - FINAL_FUNCTION_WORDS - {"down", "off", "out", "over", "up"},
        "has an offensive word": not list_offensive_words().isdisjoint(words),
    }
    return [fault for fault, has_fault in checks.items() if has_fault]


def find_faults():
    topics = load_topics()
    texts = {event.text for topic in topics for event in topic.events} | set(list_noun_phrases(load_nouns()))
    faults = [f"{text!r} {fault}" for text in sorted(texts) for fault in find_sentence_faults(text)]
    faults += [f"the topic {topic.name!r} has no summary" for topic in topics if not topic.summaries]
    shipped_texts = list_shipped_texts()
    rows = load_shipped_embeddings().find_rows(shipped_texts)
    return faults + [f"{text!r} is not embedded" for text, row in zip(shipped_texts, rows, strict=True) if row is None]


def measure_mean_frame(directory, encoder, settings):
    from zsvc.media import decode

    segments = (
        next(decode([str(path)], settings, encoder.image_size, crop=False)) for path in sorted(directory.iterdir())
    )
    return normalize(torch.stack([encoder.embed_frames(segment.frames).mean(dim=0) for segment in segments])).mean(
        dim=0
    )


def update_embeddings(arguments):
    from zsvc import load_settings
    from zsvc.models.encoders import load_encoder

    settings = load_settings()
    encoder = load_encoder(settings.clip_model, precision="int8")
    revision = encoder.identity.partition(" ")[0]
    shipped = load_shipped_embeddings()
    texts = list_shipped_texts()
    rows = [None] * len(texts) if arguments.all or revision != shipped.revision else shipped.find_rows(texts)
    vectors = shipped.vectors[[row or 0 for row in rows]].float()
    missing = [index for index, row in enumerate(rows) if row is None]
    vectors[missing] = encoder.embed_texts([texts[index] for index in missing])
    mean_frames = shipped.mean_frames.clone()
    for row, directory in enumerate((arguments.mean_images, arguments.mean_videos)):
        if directory:
            mean_frames[row] = measure_mean_frame(directory, encoder, settings)
    InventoryEmbeddings.from_vectors(revision, texts, vectors, mean_frames).write(SHIPPED_PATH)
    print(f"Embedded {len(missing):,} of {len(texts):,} texts.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["list", "check", "embed"])
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--mean-videos", type=Path)
    parser.add_argument("--mean-images", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "list":
        for topic in load_topics():
            print(f"# {topic.name}", *dict.fromkeys(event.text for event in topic.events), sep="\n")
    elif arguments.command == "embed":
        update_embeddings(arguments)
    else:
        texts = {event.text for topic in load_topics() for event in topic.events}
        unknown_words = {word for text in texts for word in text.split()} - load_dictionary().keys() - FUNCTION_WORDS
        print(f"{len(texts):,} sentences. Words outside the dictionary: {' '.join(sorted(unknown_words))}")
        sys.exit("\n".join(find_faults()) or None)


if __name__ == "__main__":
    main()
