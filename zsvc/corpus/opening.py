"""Opens a file at any URL, decompressed or from a zip archive, as bytes or as text."""

import bz2
import gzip
import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import pyarrow as pa

from zsvc.corpus.ids import get_extension, is_hidden
from zsvc.errors import ZsvcError
from zsvc.store.files import join, make_absolute, open_read, redact, translate_errors
from zsvc.text import ENCODING_SAMPLE_BYTES, NOT_TEXT_MESSAGE, detect_encoding

logger = logging.getLogger(__name__)

CORRUPTION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile)
_ZIP_MEMBER = re.compile(r"zip://(.*?)::(.*)")  # fsspec's syntax for a member of an archive


def _open_only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not is_hidden(name) and not name.endswith("/")]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files; name one as zip://NAME::ARCHIVE")
    return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "tgz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda file: io.BufferedReader(pa.CompressedInputStream(file, "zstd")),
    "zip": _open_only_member,
}


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _get_path(url: str) -> str:
    return url.partition("?")[0] if is_web(url) else url.rstrip("/")


def split_zip_url(url: str) -> tuple[str, str] | None:
    """The member and the archive of `zip://MEMBER::ARCHIVE`."""
    match = _ZIP_MEMBER.fullmatch(url)
    return (match[1], match[2]) if match else None


def get_outer_url(url: str) -> str:
    """The archive that contains a zip member; any other URL unchanged."""
    zip_parts = split_zip_url(url)
    return zip_parts[1] if zip_parts else url


def get_file_name(url: str) -> str:
    zip_parts = split_zip_url(url)
    path = zip_parts[0] if zip_parts else _get_path(url)
    return path.rpartition("/")[2]


def get_parent(url: str) -> str:
    if zip_parts := split_zip_url(url):
        member, archive = zip_parts
        return f"zip://{member.rpartition('/')[0]}::{archive}"
    parent, slash, _ = _get_path(url).rpartition("/")
    return parent or slash or "."


def join_path(directory: str, path: str) -> str:
    """`join`, also for a directory inside a zip archive."""
    if zip_parts := split_zip_url(directory):
        member, archive = zip_parts
        return f"zip://{join(member, path).lstrip('/')}::{archive}"
    return join(directory, path)


def make_absolute_file_url(url: str) -> str:
    """Unlike `make_absolute`, it keeps the name of a file that is a symbolic link."""
    if zip_parts := split_zip_url(url):
        member, archive = zip_parts
        return f"zip://{member}::{make_absolute_file_url(archive)}"
    return url if is_web(url) else join(make_absolute(get_parent(url)), get_file_name(url))


def is_compressed(url: str) -> bool:
    return get_extension(get_file_name(url)) in DECOMPRESSORS


def get_uncompressed_name(url: str) -> str:
    """The file's name in lower case, without a compression extension."""
    name = get_file_name(url).lower()
    if name.endswith(".tgz"):
        return name.removesuffix(".tgz") + ".tar"
    return name.rpartition(".")[0] if is_compressed(url) else name


def get_file_type(url: str) -> str:
    return get_extension(get_uncompressed_name(url))


@contextmanager
def open_file(url: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        file = stack.enter_context(open_read(get_outer_url(url)))
        if zip_parts := split_zip_url(url):
            try:
                file = stack.enter_context(zipfile.ZipFile(file).open(zip_parts[0]))
            except KeyError:
                raise FileNotFoundError(url) from None
        if decompress := DECOMPRESSORS.get(get_extension(get_file_name(url))):
            file = stack.enter_context(decompress(file))
        yield file


@contextmanager
def open_text(url: str, newline: str | None = None) -> Iterator[IO[str]]:
    with open_file(url) as file:
        encoding = detect_encoding(file.read(ENCODING_SAMPLE_BYTES))
    logger.debug("Decoding %s as %s", redact(url), encoding)
    with open_file(url) as file:  # a decompressor cannot always rewind
        yield io.TextIOWrapper(file, encoding, newline=newline)


@contextmanager
def translate_read_errors(url: str) -> Iterator[None]:
    """A ValueError raised inside describes the file's contents, and reaches the user with the file's name."""
    with translate_errors("read", url):
        try:
            yield
        except UnicodeDecodeError:
            raise ZsvcError(f"cannot read {redact(url)}: {NOT_TEXT_MESSAGE}") from None
        except CORRUPTION_ERRORS as error:
            raise ZsvcError(f"cannot read {redact(url)}: it is corrupt or truncated ({error})") from None
        except (ValueError, pa.ArrowNotImplementedError) as error:
            raise ZsvcError(redact(f"cannot read {url}: {error}")) from None
