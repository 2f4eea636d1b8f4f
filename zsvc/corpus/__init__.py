"""Inputs: directories, manifests, shards and published datasets, and their references."""

from zsvc.corpus.captions import load_caption_text, load_captions
from zsvc.corpus.corpus import SOURCES, Corpus
from zsvc.corpus.datasets import load_references
from zsvc.corpus.ids import UniqueIds, parse_coco_id
from zsvc.corpus.references import References, get_source_video
from zsvc.corpus.shard_item import ShardItem, join_uris, split_uris
from zsvc.corpus.shards import get_shard_url, read_shard, resolve_media
from zsvc.corpus.sources import open_corpus

__all__ = [
    "SOURCES",
    "Corpus",
    "References",
    "ShardItem",
    "UniqueIds",
    "get_shard_url",
    "get_source_video",
    "join_uris",
    "load_caption_text",
    "load_captions",
    "load_references",
    "open_corpus",
    "parse_coco_id",
    "read_shard",
    "resolve_media",
    "split_uris",
]
