"""Downloads a snapshot from the Hugging Face hub, with timeouts and retries. A cached snapshot needs no network."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from http import HTTPStatus
from pathlib import Path
from typing import Any

from zsvc.errors import ZsvcError

logger = logging.getLogger(__name__)

RESPONSE_TIMEOUT_S = 30.0
RATE_LIMIT_TIMEOUT_S = 330.0  # the hub counts requests in windows of 5 minutes

type DownloadScope = Callable[[], AbstractContextManager[Any]]
# Each download runs inside the context manager that this creates, so that a worker can report its state.
download_scope: ContextVar[DownloadScope] = ContextVar("download_scope", default=nullcontext)


def fetch_snapshot(repository: str, revision: str, patterns: Sequence[str]) -> Path:
    """The cache directory, named after its commit, with the files of `repository` that match `patterns`."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download

    cached_directory = None
    try:
        cached_directory = Path(
            snapshot_download(repository, revision=revision, allow_patterns=list(patterns), local_files_only=True)
        )
        get_cached_repo_tree(repository, revision=revision)  # without this listing, completeness was not checked
        return cached_directory
    except Exception as error:
        logger.debug("%s@%s is not known to be completely cached: %s", repository, revision, error)
    try:
        with download_scope.get()():
            return _download_snapshot(repository, revision, patterns)
    except Exception as error:  # the hub's exception types, its HTTP client's and the file system's
        if cached_directory:
            return cached_directory
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise ZsvcError(
            f"The model {repository!r} is not a local directory, and its revision {revision!r} could not be fetched "
            f"from the Hugging Face hub ({type(error).__name__}: {cause}). Check its name, its revision and the "
            "network, or give a directory that holds it."
        ) from error


def _download_snapshot(repository: str, revision: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import HfApi, snapshot_download
    from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential
    from tqdm import tqdm

    class TerminalProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{"delay": 2, "disable": None, **options})

    progress_bar_class: Any = TerminalProgressBar

    def download() -> str:
        # This request fails after one timeout, where those of snapshot_download are each repeated five times.
        HfApi().model_info(repository, revision=revision, timeout=RESPONSE_TIMEOUT_S)
        logger.info("Downloading %s from the Hugging Face hub.", repository)
        with _limit_request_timeouts():
            return snapshot_download(
                repository, revision=revision, allow_patterns=list(patterns), tqdm_class=progress_bar_class
            )

    # The hub's client retries a 429 for files and listings, but not for a repository's metadata.
    retrying = Retrying(
        retry=retry_if_exception(_is_rate_limit_error),
        wait=wait_exponential(max=30),
        stop=stop_after_delay(RATE_LIMIT_TIMEOUT_S),
        before_sleep=lambda _: logger.info("The Hugging Face hub is limiting requests (429); retrying."),
        reraise=True,
    )
    return Path(retrying(download))


def _is_rate_limit_error(error: BaseException) -> bool:
    response = getattr(error, "response", None)
    if getattr(response, "status_code", None) == HTTPStatus.TOO_MANY_REQUESTS:
        return True
    return error.__cause__ is not None and _is_rate_limit_error(error.__cause__)


@contextmanager
def _limit_request_timeouts() -> Iterator[None]:
    """Bound each wait for data. snapshot_download has no parameter for this, and lists files with no timeout."""
    from huggingface_hub import constants, get_session

    timeout_s = max(RESPONSE_TIMEOUT_S, constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def set_timeout(request: Any) -> None:
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), timeout_s)

    request_hooks = get_session().event_hooks["request"]
    request_hooks.append(set_timeout)
    try:
        yield
    finally:
        request_hooks.remove(set_timeout)
