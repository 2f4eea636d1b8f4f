"""Checks that the driver can read the input's media, before any worker starts."""

from zsvc.runtime.completion_index import CompletionIndex
from zsvc.store import files

URI_SAMPLE_SIZE = 8


def find_probe_uri(index: CompletionIndex) -> str | None:
    """An input file that this process can read. Raises if its store denies access to all that were sampled.

    A manifest may be readable while the files that it names are not.
    """
    uris = index.sample_uris(URI_SAMPLE_SIZE)
    access_errors = []
    for uri in uris:
        if uri.startswith("http"):  # each may have its own server and signature
            return None
        try:
            files.get_info(uri)
            return uri
        except Exception as error:
            if files.is_permission_error(error) or isinstance(error, files.StoreUnavailableError):
                access_errors.append(error)
    if access_errors and len(access_errors) == len(uris):
        with files.translate_errors("read", uris[0]):
            raise access_errors[0]
    return None


def has_remote_media(index: CompletionIndex) -> bool:
    return not all(map(files.is_local, index.sample_uris(URI_SAMPLE_SIZE)))
