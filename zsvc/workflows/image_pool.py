"""Builds the image-set study's sets from a corpus of images with references. It runs on the driver."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from zsvc.corpus import load_references, open_corpus
from zsvc.corpus.ids import VIDEO_EXTENSIONS, get_extension
from zsvc.errors import ItemError, ZsvcError
from zsvc.evaluation.metrics.models import MetricModelSpec
from zsvc.media import DecoderProcess
from zsvc.runtime.progress import Progress
from zsvc.settings import Settings
from zsvc.store import files
from zsvc.studies.image_sets import SET_SIZES, compute_affinity, compute_homogeneity, sample_sets

logger = logging.getLogger(__name__)

SETS = pa.schema(
    [("id", pa.string()), ("uris", pa.list_(pa.string())), ("size", pa.int32()), ("homogeneity", pa.float64())]
)


class _EmbeddedImage(NamedTuple):
    uri: str
    embedding: np.ndarray  # [width]
    reference_embeddings: np.ndarray  # [references, width]


def build_sets(
    input_url: str,
    references_url: str | None,
    settings: Settings,
    clip_spec: MetricModelSpec,
    set_count: int,
    pool_size: int,
) -> pa.Table:
    """`set_count` sets of every size, drawn from `pool_size` of the images. The table is also a manifest."""
    generator = np.random.default_rng(abs(settings.seed))
    required_count = max(set_count, max(SET_SIZES) + 1)
    references_by_uri = _list_images(input_url, references_url, settings)
    description = "single images with references (videos and shards do not count)"
    _check_image_count(len(references_by_uri), required_count, description)
    shuffled = {uri: references_by_uri[uri] for uri in generator.permutation(sorted(references_by_uri)).tolist()}

    images: list[_EmbeddedImage] = []
    with DecoderProcess(settings) as decoder, Progress("Embedded") as progress:
        for image in islice(_embed_images(shuffled, decoder, clip_spec, settings), pool_size):
            images.append(image)
            progress.update(len(images), min(pool_size, len(shuffled)))
    _check_image_count(len(images), required_count, "images that can be read")

    image_embeddings = np.stack([image.embedding for image in images])
    affinity = compute_affinity(image_embeddings, [image.reference_embeddings for image in images])
    rows = [
        {
            "id": f"{set_size}-{number:05}",
            "uris": [images[index].uri for index in members],
            "size": set_size,
            "homogeneity": compute_homogeneity(affinity, members),
        }
        for set_size in SET_SIZES
        for number, members in enumerate(sample_sets(affinity, set_size, set_count, generator))
    ]
    return pa.Table.from_pylist(rows, SETS)


def _check_image_count(image_count: int, required_count: int, description: str) -> None:
    if image_count < required_count:
        raise ZsvcError(
            f"The input has {image_count:,} {description}, and the study needs {required_count:,}. "
            "Add images, or lower --sets."
        )


def _list_images(input_url: str, references_url: str | None, settings: Settings) -> dict[str, list[str]]:
    """The references of every image that has any, by its URL."""
    references_by_uri = {}
    with files.translate_errors("read", input_url):
        corpus = open_corpus(input_url, settings)
        references = (
            corpus.pair_references(load_references(references_url)) if references_url else corpus.load_references()
        )
        if not references:
            raise ZsvcError("Homogeneity is measured with the images' reference captions. Give them with --references.")
        for source in (source for batch in corpus.batches() for source in batch.to_pylist()):
            if source["error"] or source["is_shard"] or len(source["uris"]) != 1:
                continue
            (uri,) = source["uris"]
            if files.redact(uri) != uri:
                raise ZsvcError(
                    f"The URL of {files.redact(source['id'])!r} holds credentials, which the study would write into "
                    "its list of sets. Give URLs without them, with credentials in the environment, or a local copy."
                )
            if get_extension(uri) not in VIDEO_EXTENSIONS and (texts := references.get(source["id"])):
                references_by_uri[uri] = texts
    return references_by_uri


def _embed_images(
    references_by_uri: dict[str, list[str]], decoder: DecoderProcess, clip_spec: MetricModelSpec, settings: Settings
) -> Iterator[_EmbeddedImage]:
    from zsvc.evaluation.metrics.clip import PREFIX
    from zsvc.models.encoders import load_encoder
    from zsvc.models.transfer import choose_device

    encoder = load_encoder(clip_spec.model, choose_device("cpu" if settings.device == "cpu" else "auto"), "float32")
    for uri, references in references_by_uri.items():
        try:
            segment, *_ = decoder.decode([uri], clip_spec.size)
            if segment.is_video:
                raise ItemError("decode", "it is not a still image")
        except ItemError as error:
            logger.warning("Left out %r: %s", uri, error)
            continue
        embedding = encoder.embed_frames(segment.frames)[0].cpu().numpy()
        reference_embeddings = encoder.embed_texts([PREFIX + text for text in references]).cpu().numpy()
        yield _EmbeddedImage(uri, embedding, reference_embeddings)
