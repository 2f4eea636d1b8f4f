"""Retries requests to a store that throttles, stalls or disconnects."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from zsvc.errors import ZsvcError
from zsvc.settings.job import JobSettings
from zsvc.store.urls import is_local, redact

FIRST_CONTACT_TIMEOUT_S = 10.0  # a store that has never responded is more likely mistyped than down
OUTAGE_GAP_S = 120.0  # failures further apart than this belong to separate outages

# Matched by name, so that a local job imports no storage client.
_TRANSIENT_ERROR_NAMES = {
    *("TimeoutError", "ConnectionError", "HTTPClientError", "IncompleteRead", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "ResponseParserError"),
    *("ServiceRequestError", "ServiceResponseError", "TransportError", "ChecksumError"),  # Azure and GCS
}


class StoreUnavailableError(ZsvcError, OSError):
    """A store did not respond within the retry timeout."""


@dataclass
class RetryPolicy:
    """One job's retry timeout, and what that job has observed of each store."""

    timeout_s: float = JobSettings.store_patience_s
    is_worker: bool = False  # a worker may start during an outage of a store that its driver has already reached
    reached_stores: set[str] = field(default_factory=set)
    outages: dict[str, tuple[float, float]] = field(default_factory=dict)  # store -> first and latest failure time

    def get_timeout_s(self, store: str) -> float:
        is_known = store in self.reached_stores or (self.is_worker and not store.startswith("http"))
        return self.timeout_s if is_known else min(self.timeout_s, FIRST_CONTACT_TIMEOUT_S)

    def record_failure(self, store: str) -> float:
        """Return the duration of the store's current outage, in seconds."""
        now = time.monotonic()
        first, latest = self.outages.get(store, (now, now))
        if now - latest >= OUTAGE_GAP_S:
            first = now
        self.outages[store] = (first, now)
        return now - first


_policy: ContextVar[RetryPolicy] = ContextVar("retry_policy")


def get_retry_policy() -> RetryPolicy:
    """The policy of the enclosing `use_retry_policy` block, or else this context's default one."""
    policy = _policy.get(None)
    if policy is None:
        policy = RetryPolicy()
        _policy.set(policy)
    return policy


def set_thread_retry_policy(policy: RetryPolicy) -> None:
    """Apply `policy` to the calling thread until it ends. For the initializer of a thread that a job owns."""
    _policy.set(policy)


@contextmanager
def use_retry_policy(policy: RetryPolicy) -> Iterator[None]:
    """Apply `policy` to the store requests in the block. Other threads, and so other jobs, are not affected."""
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def get_http_status(error: BaseException) -> int | None:
    """The status of the response that raised `error`. Each storage client has its own attribute for it."""
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    for attribute in ("status", "status_code", "code"):  # aiohttp, Azure, GCS
        if isinstance(status := getattr(error, attribute, None), int):
            return status
    return None


def is_transient_error(error: BaseException | None) -> bool:
    """Whether a retry may succeed. fsspec wraps its clients' errors, so the causes are examined too."""
    while error is not None and not isinstance(error, ZsvcError):
        status = get_http_status(error)
        if status is not None and (status in (408, 429) or status >= 500):
            return True
        if any(error_type.__name__ in _TRANSIENT_ERROR_NAMES for error_type in type(error).__mro__):
            return True
        error = error.__cause__
    return False


def call_with_retry[T](url: str, call: Callable[[], T]) -> T:
    """Return the result of `call`, which may run several times. The timeout is per store, not per request."""
    if is_local(url):
        return call()
    policy = get_retry_policy()
    store = "/".join(redact(url).split("/")[:3])
    timeout_s = policy.get_timeout_s(store)

    def has_timed_out(_: RetryCallState) -> bool:
        return policy.record_failure(store) >= timeout_s

    retrying = Retrying(
        retry=retry_if_exception(is_transient_error),
        wait=wait_random_exponential(0.25, 10),
        stop=has_timed_out,
        reraise=True,
    )
    try:
        result = retrying(call)
    except Exception as error:
        if not is_transient_error(error):
            raise
        cause = str(error.__cause__ or error) or type(error).__name__
        remedy = "Check the network and the store's address."
        message = f"{url} could not be reached for {timeout_s:.0f} s ({cause}). {remedy}"
        raise StoreUnavailableError(redact(message)) from None
    policy.reached_stores.add(store)
    policy.outages.pop(store, None)
    return result
