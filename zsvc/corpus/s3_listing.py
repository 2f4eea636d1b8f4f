"""Lists S3 one page at a time: fsspec's listings hold a whole directory in memory."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from zsvc.corpus.corpus import SourceRow
from zsvc.errors import ZsvcError
from zsvc.store.files import resolve_filesystem, translate_errors
from zsvc.store.fingerprint import make_fingerprint
from zsvc.store.retry import call_with_retry
from zsvc.text import find_common_prefix

PAGE_KEYS = 1000
MIN_REQUESTED_KEYS_PER_PAGE = 100  # for fewer, a request for each key is faster
FINGERPRINT_BATCH_SIZE = 10_000  # sources in a call of `add_listed_fingerprints`
_OBJECT_URL = re.compile(r"(s3a?://[^/]+/)(.+)")


def walk_s3(directory: str, *, is_recursive: bool) -> Iterator[tuple[str, str | None]]:
    """Each object's key relative to `directory`, and its fingerprint."""
    prefix = f"{resolve_filesystem(directory)[1].rstrip('/')}/".partition("/")[2]
    request = {"Prefix": prefix} if is_recursive else {"Prefix": prefix, "Delimiter": "/"}
    while True:
        page = _request_page(directory, **request)
        for key, fingerprint in _get_fingerprints(page).items():
            yield key.removeprefix(prefix), fingerprint
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


def add_listed_fingerprints(sources: Iterable[SourceRow]) -> None:
    """Set `fingerprint` on a manifest's sources, where listing their keys is faster than a request for each.

    It stays None for other stores, for keys that are far apart, and for a bucket that cannot be listed.
    """
    sources_by_bucket_url: dict[str, dict[str, list[SourceRow]]] = defaultdict(lambda: defaultdict(list))
    for source in sources:
        if source.fingerprint is None and len(source.uris) == 1 and (match := _OBJECT_URL.fullmatch(source.uris[0])):
            sources_by_bucket_url[match[1]][match[2]].append(source)
    for bucket_url, sources_by_key in sources_by_bucket_url.items():
        with suppress(ZsvcError), translate_errors("list", bucket_url):
            for key, fingerprint in _list_key_ranges(bucket_url, sorted(sources_by_key)):
                for source in sources_by_key.get(key, ()):
                    source.fingerprint = fingerprint


def _list_key_ranges(bucket_url: str, keys: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each page starts at the first of the sorted `keys` that no page has reached. One with few of them is the last."""
    prefix = find_common_prefix(keys[0], keys[-1])  # a policy may allow only listings below a prefix
    start_after = keys[0][:-1]
    index = 0
    while len(keys) - index >= MIN_REQUESTED_KEYS_PER_PAGE:
        page = _request_page(bucket_url, Prefix=prefix, StartAfter=max(start_after, keys[index][:-1]))
        fingerprints = _get_fingerprints(page)
        yield from fingerprints.items()
        if not (fingerprints and page.get("IsTruncated")):
            return
        start_after = max(fingerprints)
        next_index = bisect_right(keys, start_after)
        if next_index - index < MIN_REQUESTED_KEYS_PER_PAGE:
            return
        index = next_index


def _request_page(url: str, **parameters: str) -> dict[str, Any]:
    filesystem, path = resolve_filesystem(url)
    request = {"Bucket": path.partition("/")[0], "MaxKeys": PAGE_KEYS, **parameters}
    return call_with_retry(url, lambda: filesystem.call_s3("list_objects_v2", **request))


def _get_fingerprints(page: dict[str, Any]) -> dict[str, str | None]:
    return {entry["Key"]: make_fingerprint({**entry, "size": entry["Size"]}) for entry in page.get("Contents", ())}
