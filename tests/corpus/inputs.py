"""Small inputs. Listing and packing never decode, so a file's bytes are its name."""

import io
import json
import tarfile

from zsvc import load_settings
from zsvc.corpus import open_corpus, read_shard


def create_files(directory, *names):
    for name in names:
        write_file(directory / name, name)
    return directory


def write_file(path, contents):
    """`contents` is bytes, text, or a value to write as JSON."""
    if not isinstance(contents, str | bytes):
        contents = json.dumps(contents)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def open_input(url, **settings):
    return open_corpus(str(url), load_settings(**settings))


def list_sources(url, **settings):
    return [row for batch in open_input(url, **settings).batches() for row in batch.to_pylist()]


def list_ids(url, **settings):
    return [row["id"] for row in list_sources(url, **settings)]


def list_spans(url, **settings):
    """(id, file name, start_s, end_s, references) of each source."""
    corpus = open_input(url, **settings)
    references = corpus.load_references()
    return [
        (
            row["id"],
            row["uris"][0].rpartition("/")[2],
            row["start_s"],
            row["end_s"],
            references and references.get(row["id"]),
        )
        for batch in corpus.batches()
        for row in batch.to_pylist()
    ]


def list_metadata(url, **settings):
    return [json.loads(row["metadata"] or "null") for row in list_sources(url, **settings)]


def list_shard_items(url, **settings):
    return [item for row in list_sources(url, **settings) for item in read_shard(row["uris"][0])]


def make_tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
