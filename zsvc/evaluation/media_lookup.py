"""Locates the media of a file's captions, or of a run whose media has moved."""

from dataclasses import replace

import pyarrow as pa

from zsvc.corpus import References, join_uris, open_corpus, read_shard
from zsvc.corpus.ids import format_names
from zsvc.errors import ZsvcError
from zsvc.evaluation.dataset import ROWS, EvaluationDataset
from zsvc.settings import Settings
from zsvc.store import files


def attach_media(dataset: EvaluationDataset, media_url: str | None, settings: Settings) -> EvaluationDataset:
    """Set every row's `uri` from the corpus at `media_url`, by id or stem.

    Without `media_url`, a run is unchanged, and a file's rows keep their own paths or are looked up in its directory.
    """
    if media_url is None and dataset.run:
        return dataset
    directory = files.make_absolute(dataset.url).rpartition("/")[0]
    if media_url is None and (uris := _resolve_own_paths(dataset, directory)):
        return replace(dataset, rows=dataset.rows.set_column(ROWS.get_field_index("uri"), "uri", pa.array(uris)))
    try:
        locations = _list_locations(media_url or directory, settings)
    except ZsvcError:
        if media_url:
            raise
        locations = References({})

    rows = dataset.rows.to_pylist()
    id_keys = locations.match_keys(dataset.ids)
    uri_keys = locations.match_keys([row["uri"] or row["id"] for row in rows])
    for row, id_key, uri_key in zip(rows, id_keys, uri_keys, strict=True):
        location = locations.listed.get(id_key or uri_key or "")
        row["uri"], start_s, end_s = location or (None, None, None)
        if location and row["start_s"] is None:
            row.update(start_s=start_s, end_s=end_s)
    if not any(row["uri"] for row in rows):
        raise ZsvcError(
            f"None of the media for {format_names(dataset.ids, 3)} is in "
            f"{files.redact(media_url or directory)}. Give its location with --media."
        )
    return replace(dataset, rows=pa.Table.from_pylist(rows, ROWS))


def _resolve_own_paths(dataset: EvaluationDataset, directory: str) -> list[str] | None:
    """The rows' URIs, with relative paths under `directory`. None if a row has no path, or no path exists."""
    if dataset.rows["uri"].null_count:
        return None
    path_lists = [
        [path if "://" in path or path.startswith("/") else files.join(directory, path) for path in uri.split("|")]
        for uri in dataset.rows["uri"].to_pylist()
    ]
    if not any("://" in paths[0] or files.exists(paths[0]) for paths in path_lists):
        return None
    return [_join_paths(paths) for paths in path_lists]


def _join_paths(paths: list[str]) -> str:
    """Unlike a run's `uri`, the result is never stored, so a signed URL keeps its signature."""
    return paths[0] if len(paths) == 1 else join_uris(paths)


def _list_locations(url: str, settings: Settings) -> References:
    """id -> [uri, start_s, end_s], with the id matching of `References`."""
    locations: dict[str, list] = {}
    for batch in open_corpus(url, settings).batches():
        for source in batch.to_pylist():
            if source["is_shard"]:
                locations |= {item.id: [item.uri, item.start_s, item.end_s] for item in read_shard(source["uris"][0])}
            elif not source["error"]:
                locations[source["id"]] = [_join_paths(source["uris"]), source["start_s"], source["end_s"]]
    return References(locations)
