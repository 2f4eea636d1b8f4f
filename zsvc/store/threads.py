"""Threads for store requests. They use the retry policy of the thread that created them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from zsvc.store.retry import get_retry_policy, set_thread_retry_policy


def create_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, initializer=set_thread_retry_policy, initargs=(get_retry_policy(),))


def map_concurrently[A, B](function: Callable[[A], B], items: Iterable[A], workers: int = 4) -> Iterator[B]:
    """`map` on threads, at most `workers` results ahead of its consumer."""
    with create_thread_pool(workers) as pool:
        yield from pool.map(function, items, buffersize=workers)


def call_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a daemon thread. Unlike a pool's thread, it does not delay the exit of the process."""
    future: Future[T] = Future()
    policy = get_retry_policy()

    def call() -> None:
        set_thread_retry_policy(policy)
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
